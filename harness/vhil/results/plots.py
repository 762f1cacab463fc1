"""The geometry of the page's plots; the template draws it as SVG."""

import math
import re
from dataclasses import dataclass

from vhil.core.records import ErrorCurve
from vhil.core.text import clip, count, quantity
from vhil.results.changes import Trend, differences, moment

Point = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 56.0, 704.0, 12.0, 160.0
_MOST_POINTS = 200
_MOST_DECADES = 12


@dataclass
class CurvePlot:
    within: list[Point]
    over: list[Point]
    not_finite: list[Point]
    limit_path: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    caption: str


@dataclass
class TrendPlot:
    points: list[tuple[float, float, str]]
    """Each with what hovering over it shows."""
    x_ticks: list[tuple[float, str, str]]
    """A date, and the commit or version that ran then."""
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str, str]]
    """Where each change began, its kind and its label."""


def curve_plot(curve: ErrorCurve) -> CurvePlot:
    """On a log scale, since an error and its limit can be decades apart."""
    size = len(curve.errors)
    errors = [_finite(error) for error in curve.errors]
    limits = [_finite(limit) for limit in curve.limits[:size]]
    limits += [None] * (size - len(limits))
    positive = [value for value in errors + limits if value and value > 0] or [1.0]
    top = math.floor(math.log10(max(positive))) + 1
    bottom = max(math.floor(math.log10(min(positive))), top - _MOST_DECADES)

    def x(position: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (position + 0.5) / max(size, 1), 1)

    def y(exponent: float) -> float:
        share = (max(exponent, bottom) - bottom) / (top - bottom)
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    def height(value: float) -> float:
        return y(math.log10(value)) if value > 0 else _BOTTOM

    def badness(position: int) -> tuple[bool, float]:
        error, limit = errors[position], limits[position]
        if error is None:
            return True, math.inf
        return limit is not None and error > limit, error

    plot = CurvePlot([], [], [], "", [], [], "")
    # A long curve is thinned to each stretch's worst position, so that no breach is lost.
    step = max(1, math.ceil(size / _MOST_POINTS))
    joined = False
    for start in range(0, size, step):
        end = min(start + step, size)
        worst = max(range(start, end), key=badness)
        error, limit = errors[worst], limits[worst]
        if error is None:
            plot.not_finite.append((x(worst), _TOP))
        else:
            (plot.over if badness(worst)[0] else plot.within).append((x(worst), height(error)))
        if limit is not None:
            plot.limit_path += f"{'L' if joined else 'M'}{x(start - 0.5)} {height(limit)}"
            plot.limit_path += f"H{x(end - 0.5)}"
        joined = limit is not None

    modules = curve.modules if len(curve.modules) == size else []
    ticks = _layer_ticks(modules) if modules else [(tick, str(tick)) for tick in range(size)]
    plot.x_ticks = [(x(at), label) for at, label in ticks[:: max(1, math.ceil(len(ticks) / 8))]]
    decades = range(top, bottom - 1, -math.ceil((top - bottom) / 5))
    plot.y_ticks = [(y(exponent), f"1e{exponent}") for exponent in decades]
    bad = [position for position in range(size) if badness(position)[0]]
    what = "module" if modules else "position"
    plot.caption = f"{len(bad):,} of {count(size, what)} broke the limit"
    if bad:
        first = clip(modules[bad[0]], 200) if modules else f"position {bad[0]}"
        plot.caption += f", first {first}: {quantity(errors[bad[0]])}"
        if limits[bad[0]] is not None:
            plot.caption += f" against {quantity(limits[bad[0]])}"
    return plot


def _layer_ticks(modules: list[str]) -> list[tuple[int, str]]:
    """Where each layer's modules begin."""
    starts: dict[str, int] = {}
    for at, name in enumerate(modules):
        if found := re.search(r"\.(\d{1,4})(\.|$)", name):
            starts.setdefault(f"layer {found[1]}", at)
    return [(at, label) for label, at in starts.items()]


def trend_plot(trend: Trend) -> TrendPlot:
    """From zero, so that a change looks as large as it is."""
    values = [_finite(value) for value in trend.values]
    finite = [value for value in values if value is not None]
    low, high = min([0.0, *finite]), max([0.0, *finite])
    span = (high - low) * 1.15 or 1.0
    # The packages that moved, with first those that did as it changed.
    moved = [name for change in trend.changes for name in change.differences]
    moved += differences(trend.stacks[0], trend.stacks[-1])

    def x(index: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (index + 0.5) / len(values), 1)

    def y(value: float | None) -> float:
        return (
            _TOP if value is None else round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / span, 1)
        )

    def point(index: int) -> str:
        version = trend.stacks[index].get(moved[0], "") if moved else ""
        commit = re.search(r"\(([0-9a-f]{7})", version)
        return commit[1] if commit else version[:12]

    def title(index: int) -> str:
        stack = "".join(f", {n} {trend.stacks[index].get(n)}" for n in dict.fromkeys(moved))
        return f"{moment(trend.started[index])}: {quantity(values[index], trend.unit)}{stack}"

    marks: list[tuple[float, str, str]] = []
    for change in trend.changes:
        at = trend.started.index(change.since)
        label = f"{change.since[5:10]} {point(at)}".strip()
        marks.append((x(at - 0.5), change.kind, label))
    ticks = range(len(values) - 1, -1, -math.ceil(len(values) / 8))
    return TrendPlot(
        [(x(index), y(value), title(index)) for index, value in enumerate(values)],
        [(x(index), trend.started[index][5:10], point(index)) for index in ticks],
        [(y(value), quantity(value)) for value in dict.fromkeys([low, (low + high) / 2, high])],
        marks,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
