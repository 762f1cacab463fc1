"""Compares log-probabilities position by position, against limits drawn from measured noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from vhil.checks.record import Record
from vhil.core.errors import Mismatch
from vhil.core.generation import Expectation, Generation
from vhil.core.records import ErrorCurve

# In root-mean-square rounding errors of the reference; docs/comparisons.md has the measurements.
# float32 has more, since there the reference is as noisy as the engine, and a kernel's
# approximate exponential is no longer lost in the rounding.
NOISE_MULTIPLE = {"float32": 50, "bfloat16": 12, "float16": 12}
TIE_SHIFT_MULTIPLE = 2
LEAST_JUDGED_SHARE = 0.25


class Reference(Protocol):
    record: Record
    dtype: str

    def expect(self, generations: Sequence[Generation]) -> list[Expectation]: ...


class OutputMismatch(Mismatch):
    """Says against what and on which prompt, so that the modules can be compared next."""

    reference: Reference
    generation: Generation


@dataclass(frozen=True)
class _Comparison:
    generation: Generation
    expected: NDArray[np.float64]
    limits: NDArray[np.float64]
    """By position; NaN where a router near-tie leaves nothing to judge."""

    @property
    def errors(self) -> NDArray[np.float64]:
        errors: NDArray[np.float64] = np.abs(self.generation.logprobs - self.expected).max(axis=1)
        return errors


def assert_matches(
    generations: Sequence[Generation],
    reference: Reference,
    *,
    label: str = "the engine",
    baseline: Sequence[Generation] | None = None,
) -> None:
    """With `baseline`, they must also match that earlier output, for as long as tokens agree."""
    __tracebackhide__ = True
    _check_complete(generations, reference, label)
    expectations = reference.expect(generations)
    limits = _limits(expectations, reference.dtype)
    triples = list(zip(generations, expectations, limits, strict=True))
    comparisons = [_Comparison(got, want.logprobs, limit) for got, want, limit in triples]
    _judge(comparisons, reference, "logprob_error", label, "the reference")
    _check_enough_judged(limits, reference.record, label)
    for got, want, limit in triples:
        shortfall = want.best - want.logprobs[:, 0]
        if (wrong := np.flatnonzero(shortfall > 2 * limit)).size:
            raise _mismatch(
                f"{label} did not pick the likeliest token at position {wrong[0]}: "
                f"{got.tokens[wrong[0]]} is {shortfall[wrong[0]]:.4g} behind",
                got,
                reference,
            )
    if baseline is not None:
        paired = zip(generations, baseline, limits, strict=True)
        comparisons = [_against(got, earlier, limit) for got, earlier, limit in paired]
        _judge(comparisons, reference, "baseline_error", label, "its baseline")


def assert_differs(generations: Sequence[Generation], reference: Reference) -> None:
    """They are clearly not this model's, which shows that a match with another means something."""
    __tracebackhide__ = True
    _check_complete(generations, reference, "the engine")
    expectations = reference.expect(generations)
    triples = zip(generations, expectations, _limits(expectations, reference.dtype), strict=True)
    if not any((_Comparison(g, e.logprobs, limit).errors > limit).any() for g, e, limit in triples):
        raise Mismatch("the engine still matches the weights that it should have left behind")


def _check_complete(generations: Sequence[Generation], reference: Reference, label: str) -> None:
    __tracebackhide__ = True
    if not generations:
        raise Mismatch(f"{label} gave no output")
    for generation in generations:
        length = min(len(generation.tokens), len(generation.logprobs))
        if length == 0 or length != generation.asked:
            raise Mismatch(
                f"{label} gave {length} tokens where {generation.asked} were asked for\n"
                + _describe(generation)
            )
        if (broken := np.flatnonzero(~np.isfinite(generation.logprobs).all(axis=1))).size:
            message = f"{label} gave a log-probability that is not finite at position {broken[0]}"
            raise _mismatch(message, generation, reference)


def _limits(expectations: Sequence[Expectation], dtype: str) -> list[NDArray[np.float64]]:
    rounding = np.concatenate([expectation.rounding.ravel() for expectation in expectations])
    noise = float(np.sqrt(np.mean(rounding**2)))
    return [limits_for(noise, each.tie_shift, dtype) for each in expectations]


def limits_for(noise: float, tie_shift: NDArray[np.float64], dtype: str) -> NDArray[np.float64]:
    limit = NOISE_MULTIPLE[dtype] * noise
    return np.where(tie_shift <= limit, limit + TIE_SHIFT_MULTIPLE * tie_shift, np.nan)


def _check_enough_judged(limits: Sequence[NDArray[np.float64]], record: Record, label: str) -> None:
    __tracebackhide__ = True
    judged = np.isfinite(np.concatenate(limits))
    record.evidence(
        positions=record.facts.get("positions", 0) + judged.size,
        positions_judged=record.facts.get("positions_judged", 0) + int(judged.sum()),
    )
    if judged.mean() < LEAST_JUDGED_SHARE:
        raise AssertionError(
            f"too few positions are left to judge {label}: router near-ties took all but "
            f"{judged.sum()} of {judged.size}. Use a model with fewer MoE layers."
        )


def _against(got: Generation, earlier: Generation, limits: NDArray[np.float64]) -> _Comparison:
    expected, limits = got.logprobs.copy(), limits.copy()
    for position, ids in enumerate(got.top_ids):
        if position >= len(earlier.tokens) or got.tokens[:position] != earlier.tokens[:position]:
            limits[position:] = np.nan
            break
        theirs = dict(zip(earlier.top_ids[position], earlier.logprobs[position], strict=True))
        for column, token in enumerate(ids):
            expected[position, column] = theirs.get(token, expected[position, column])
    return _Comparison(got, expected, limits)


def _judge(
    comparisons: Sequence[_Comparison], reference: Reference, name: str, label: str, other: str
) -> None:
    __tracebackhide__ = True
    record = reference.record
    errors = np.concatenate([comparison.errors for comparison in comparisons])
    limits = np.concatenate([comparison.limits for comparison in comparisons])
    if np.isfinite(limits).any():
        worst = np.nanargmax(errors / limits)
        record.measure(name, errors[worst], limit=float(limits[worst]))
    for comparison in comparisons:
        if not (bad := np.flatnonzero(comparison.errors > comparison.limits)).size:
            continue
        got, position = comparison.generation, bad[0]
        column = np.abs(got.logprobs - comparison.expected)[position].argmax()
        record.curve = ErrorCurve(
            label=f"{label} against {other}",
            errors=comparison.errors.tolist(),
            limits=[float(limit) if np.isfinite(limit) else None for limit in comparison.limits],
        )
        raise _mismatch(
            f"{label} differs from {other} at position {position}: token "
            f"{got.top_ids[position, column]} has {got.logprobs[position, column]:.6f}, expected "
            f"{comparison.expected[position, column]:.6f} (limit {comparison.limits[position]:.2g})"
            f"\n{(errors > limits).sum()} of {np.isfinite(limits).sum()} judged positions are over"
            " their limit",
            got,
            reference,
        )


def _mismatch(message: str, got: Generation, reference: Reference) -> OutputMismatch:
    error = OutputMismatch(f"{message}\n{_describe(got)}")
    error.reference, error.generation = reference, got
    return error


def _describe(generation: Generation) -> str:
    prompt = generation.prompt
    shown = str(prompt) if len(prompt) <= 48 else f"{prompt[:24]} ... {prompt[-24:]}"
    rank = "" if generation.rank is None else f" on data-parallel rank {generation.rank}"
    return f"prompt of {len(prompt)} tokens{rank}: {shown}\noutput: {generation.tokens}"
