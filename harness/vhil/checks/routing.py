"""Judges an MoE router against its definition, worked in float64."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vhil.checks.record import Record
from vhil.core.device_worker import Routing
from vhil.core.errors import Mismatch

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]
Rounding = Callable[[Floats], Floats]

_SIGNIFICANT_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}
# Times the largest error of the definition itself, with every step rounded to the dtype.
# In float32, an accelerator's approximate exponential outweighs the rounding.
_NOISE_MULTIPLE = {"float32": 32, "float16": 4, "bfloat16": 4}
_PADDING_ID = -1


@dataclass(frozen=True)
class Routed:
    """One call of a router. `logits` and `bias` are as it received them, after any rounding."""

    label: str
    logits: Floats
    bias: Floats | None
    weights: Floats
    ids: Ids


def assert_routed(routing: Routing, dtype: str, calls: list[Routed], record: Record) -> None:
    """Any valid choice passes, so ties and near-ties need no exemption."""
    __tracebackhide__ = True
    if not calls:
        raise Mismatch("the router was not called")
    for call in calls:
        _check_ids(routing, call)
    scored = [(call, _scores(routing, call.logits, _exact)) for call in map(_finite_rows, calls)]
    noises = [_noise(routing, call, scores, _rounding(dtype)) for call, scores in scored]
    if routing.renormalize:
        # A lone weight divided by itself shows no rounding, but the total's reciprocal has some.
        noises.append([0, 2.0 ** -_SIGNIFICANT_BITS[dtype]])
    score_slack, weight_limit = _NOISE_MULTIPLE[dtype] * np.max(noises, axis=0)
    # Weights first: they are those of the experts chosen, so a known wrong choice hides nothing.
    for call, scores in scored:
        _check_weights(call, _weights(routing, call, scores, _exact), weight_limit, record)
    for call, scores in scored:
        _check_choice(routing, call, _choice_scores(call, scores, _exact), score_slack)


def _scores(routing: Routing, logits: Floats, rounded: Rounding) -> Floats:
    if routing.scoring == "sigmoid":
        return rounded(1 / (1 + np.exp(-logits)))
    peak = logits.max(axis=1, keepdims=True)
    log_total = rounded(peak + np.log(np.exp(logits - peak).sum(axis=1, keepdims=True)))
    return rounded(np.exp(rounded(logits - log_total)))


def _choice_scores(call: Routed, scores: Floats, rounded: Rounding) -> Floats:
    """The bias sways the choice, and is no part of the weights."""
    return scores if call.bias is None else rounded(scores + rounded(call.bias))


def _weights(routing: Routing, call: Routed, scores: Floats, rounded: Rounding) -> Floats:
    weights = np.take_along_axis(scores, call.ids, axis=1)
    if routing.renormalize:
        weights = rounded(weights / rounded(weights.sum(axis=1, keepdims=True)))
    return rounded(weights * routing.scale)


def _rounding(dtype: str) -> Rounding:
    def rounded(values: Floats) -> Floats:
        fraction, exponent = np.frexp(values)
        steps = 2.0 ** _SIGNIFICANT_BITS[dtype]
        result: Floats = np.ldexp(np.round(fraction * steps) / steps, exponent)
        return result

    return rounded


def _exact(values: Floats) -> Floats:
    return values


def _share_of_largest(errors: Floats, values: Floats) -> Floats:
    shares: Floats = np.abs(errors) / np.abs(values).max(axis=1, keepdims=True)
    return shares


def _noise(routing: Routing, call: Routed, scores: Floats, rounded: Rounding) -> list[float]:
    """Of the scores that choose, and of the weights."""
    coarse = _scores(routing, call.logits, rounded)
    pairs = [
        (_choice_scores(call, coarse, rounded), _choice_scores(call, scores, _exact)),
        (_weights(routing, call, coarse, rounded), _weights(routing, call, scores, _exact)),
    ]
    return [float(_share_of_largest(noisy - exact, exact).max(initial=0)) for noisy, exact in pairs]


def _finite_rows(call: Routed) -> Routed:
    rows = np.isfinite(call.logits).all(axis=1)
    return Routed(call.label, call.logits[rows], call.bias, call.weights[rows], call.ids[rows])


def _check_ids(routing: Routing, call: Routed) -> None:
    __tracebackhide__ = True
    shape = (len(call.logits), routing.top_k)
    if call.ids.shape != shape or call.weights.shape != shape:
        raise Mismatch(
            f"{call.label}: ids are {call.ids.shape} and weights {call.weights.shape}, not {shape}"
        )
    ordered = np.sort(call.ids, axis=1)
    padding = (ordered == _PADDING_ID) & ~np.isfinite(call.logits).all(axis=1, keepdims=True)
    outside = ((ordered < 0) | (ordered >= routing.experts)) & ~padding
    _refuse(call, outside.any(axis=1), "has an expert id out of range")
    repeated = (ordered[:, 1:] == ordered[:, :-1]) & ~padding[:, 1:]
    _refuse(call, repeated.any(axis=1), "has the same expert twice")


def _check_choice(routing: Routing, call: Routed, scores: Floats, relative_slack: float) -> None:
    __tracebackhide__ = True
    slack = relative_slack * np.abs(scores).max(axis=1, keepdims=True)
    chosen = np.zeros(scores.shape, dtype=bool)
    np.put_along_axis(chosen, call.ids, True, axis=1)
    eligible = np.ones(scores.shape, dtype=bool)
    if 0 < routing.top_groups < routing.groups:
        shape = (len(scores), routing.groups, routing.experts // routing.groups)
        counted = 1 if call.bias is None else 2
        group_scores = np.sort(scores.reshape(shape), axis=2)[..., -counted:].sum(axis=2)
        ranked = -np.sort(-group_scores, axis=1)
        last_in, first_out = np.hsplit(ranked[:, routing.top_groups - 1 :][:, :2], 2)
        used = chosen.reshape(shape).any(axis=2)
        outranked = (used & (group_scores < last_in - counted * slack)).any(axis=1)
        open_groups = used | (group_scores > first_out + counted * slack)
        too_many = open_groups.sum(axis=1) > routing.top_groups
        _refuse(call, outranked | too_many, "took an expert from outside the best groups")
        eligible = open_groups.repeat(shape[2], axis=1)
    worst_chosen = np.where(chosen, scores, np.inf).min(axis=1, keepdims=True)
    passed_over = eligible & ~chosen & (scores > worst_chosen + slack)
    _refuse(call, passed_over.any(axis=1), "passed over a better expert")


def _check_weights(call: Routed, expected: Floats, limit: float, record: Record) -> None:
    __tracebackhide__ = True
    errors = _share_of_largest(call.weights - expected, expected)
    record.measure("weight_error", errors.max(initial=0), limit=float(limit))
    if (wrong := np.flatnonzero(~(errors <= limit).all(axis=1))).size:
        row = wrong[0]
        raise Mismatch(
            f"{call.label}: row {row} has the wrong weights ({len(wrong)} of {len(errors)} rows do)"
            f"\nexperts:  {call.ids[row]}\nweights:  {call.weights[row]}\n"
            f"expected: {expected[row]} (limit {limit:.2g} of the largest)"
        )


def _refuse(call: Routed, wrong: NDArray[np.bool_], what: str) -> None:
    __tracebackhide__ = True
    if (rows := np.flatnonzero(wrong)).size:
        raise Mismatch(
            f"{call.label}: row {rows[0]} {what} ({len(rows)} of {len(wrong)} rows do)\n"
            f"experts: {call.ids[rows[0]]}\nlogits: {call.logits[rows[0]].round(3)}"
        )
