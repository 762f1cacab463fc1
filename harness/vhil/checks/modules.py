"""Holds each of an engine's modules to the reference's, and names the first that differs."""

from itertools import groupby
from typing import Protocol

from vhil.checks.record import Record
from vhil.core.errors import ModuleMismatch
from vhil.core.module_comparison import ModuleComparison, ModuleError, Recording
from vhil.core.records import ErrorCurve

_NOT_FINITE = 1e9


class ModuleReference(Protocol):
    record: Record

    def compare_modules(self, recording: Recording) -> ModuleComparison: ...


def assert_modules_match(
    recording: Recording, reference: ModuleReference, *, label: str = "the engine"
) -> None:
    __tracebackhide__ = True
    comparison, record = reference.compare_modules(recording), reference.record
    worst = max(comparison.errors, key=_share)
    record.measure("module_error", worst.error, limit=worst.limit)
    record.evidence(
        modules_compared=len({error.module for error in comparison.errors}),
        modules_not_matched=comparison.unmatched,
        module_nearest_its_limit=f"{worst.module} in {worst.phase}, by {worst.measure}",
    )
    if mismatch := first_mismatch(comparison, label):
        record.module_curve = curve_of(comparison, label)
        raise mismatch
    if comparison.unjudged:
        raise AssertionError(
            f"router near-ties left no position at which to judge {comparison.unjudged[0]}. "
            "Record more tokens."
        )


def first_mismatch(comparison: ModuleComparison, label: str) -> ModuleMismatch | None:
    if not (wrong := [error for error in comparison.errors if error.is_over]):
        return None
    # Of the measures that the first place breaks, the one that it breaks most.
    place = next(groupby(wrong, lambda error: (error.module, error.phase)))[1]
    first = max(place, key=_share)
    same = [error for error in wrong if error.module == first.module]
    phases = " and ".join(dict.fromkeys(error.phase for error in same))
    ranks = sorted({error.rank for error in same})
    where = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    others = dict.fromkeys(error.module for error in wrong if error.module != first.module)
    # The first line has every wrong module, so that a known issue for one excuses no other.
    rest = f"Also wrong: {', '.join(others)}" if others else "Every other module agrees"
    message = (
        f"{first.module} of {label} differs from the reference in {phases} on {where}: "
        f"{_describe(first)}. {rest}"
    )
    return ModuleMismatch(message, first.module, ranks[0] if len(ranks) == 1 else None, first.phase)


def curve_of(comparison: ModuleComparison, label: str) -> ErrorCurve:
    by_module: dict[str, list[ModuleError]] = {}
    for error in comparison.errors:
        by_module.setdefault(error.module, []).append(error)
    worst = [max(errors, key=_share) for errors in by_module.values()]
    return ErrorCurve(
        label=f"{label} against the reference, module by module",
        errors=[each.error for each in worst],
        limits=[each.limit for each in worst],
        modules=list(by_module),
    )


def _share(error: ModuleError) -> float:
    return error.error / error.limit


def _describe(error: ModuleError) -> str:
    if error.error > _NOT_FINITE:
        return "it has values that are not finite"
    what = {
        "error": "its output is off",
        "scale": "its scale is off",
        "offset": "its output is shifted",
        "position": f"position {error.position} is off",
    }[error.measure]
    return f"{what} by {100 * error.error:.3g}% (limit {100 * error.limit:.2g}%)"
