"""Finds where series of measurements moved and stayed.

Steps come from penalised optimal partitioning with a capped loss (Fearnhead and Rigaill, 2019),
in which no single odd run can pay for a change. A ramp is fitted beside it, for slow drift.
Values are logarithms, and higher is worse.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

# The most that one run can cost, in squared standard deviations.
_CAP = 9.0
# Runs after which a level is the one to hold later runs against.
_SETTLED = 5
_RARE = 0.002


@dataclass(frozen=True)
class Rule:
    least: float
    """The smallest change that matters."""
    at_once: float
    """The smallest that one run is enough to show."""
    noise: float
    """What is assumed until a series is long enough to show its own."""
    fewest: int
    """Runs that must come before a change."""


@dataclass(frozen=True)
class Shift:
    at: int
    """The first run that shows it."""
    before: float
    after: float
    gradual: bool = False


def find_shifts(rows: Rows, rule: Rule, measured_noise: Rows) -> list[list[Shift]]:
    """For each row, the changes that its last run still shows, the oldest first."""
    found: list[list[Shift]] = [[] for _ in rows]
    moving = np.flatnonzero(np.ptp(rows, axis=1) >= rule.least)
    if rows.shape[1] <= rule.fewest or not moving.size:
        return found
    rows = rows[moving]
    noise = np.maximum(_noise(rows, rule), measured_noise[moving])
    scaled = (rows - rows[:, :1]) / noise[:, None]
    penalty = 7 + 2 * math.log(rows.shape[1])
    starts, step_cost = _partition(scaled.astype(np.float32), penalty)
    onset, rise, ramp_cost = _ramps(scaled)
    is_ramp = (ramp_cost + penalty + 6 < step_cost) & (np.abs(rise * noise) >= rule.least)
    last_is_odd = np.abs(rows[:, -1] - np.median(rows, axis=1)) >= rule.least
    for row in np.flatnonzero(is_ramp | (starts[:, -1] > 0) | last_is_odd):
        values = rows[row].tolist()
        if is_ramp[row]:
            shifts = [_drift(values, int(onset[row]), float(rise[row] * noise[row]))]
        else:
            shifts = _steps(values, _bounds(starts[row]), float(noise[row]), rule)
        found[moving[row]] = [each for each in shifts if not _is_usual(values, each)]
    return found


def _noise(rows: Rows, rule: Rule) -> Rows:
    """From the differences between neighbours, to which a step adds only one."""
    gaps = np.abs(np.diff(rows)) / math.sqrt(2)
    # Two more of no size, so that in a short series the step is not its own measure.
    middle = np.median(np.pad(gaps, [(0, 0), (0, 2)]), axis=1, keepdims=True)
    rough = np.maximum(1.4826 * middle, rule.noise)
    squares = np.square(np.minimum(gaps, 2.5 * rough)).sum(axis=1)
    noise: Rows = np.sqrt((squares + 4 * rule.noise**2) / (gaps.shape[1] + 4))
    return np.maximum(noise, rule.least / 5)


def _partition(scaled: NDArray[np.float32], penalty: float) -> tuple[NDArray[np.int32], Rows]:
    """For each run, where the last level of the best fit up to it begins; and that fit's cost.

    Each value of a row is tried as a level, so all rows can be worked on at once.
    """
    every = np.arange(len(scaled))
    cost, begun = np.zeros_like(scaled), np.zeros(scaled.shape, np.int32)
    starts, best = np.zeros_like(begun), np.zeros_like(scaled[:, :1])
    for run in range(scaled.shape[1]):
        np.putmask(begun, cost > best + penalty, run)
        np.minimum(cost, best + penalty, out=cost)
        cost += np.minimum(np.square(scaled - scaled[:, run, None]), _CAP)
        level = cost.argmin(axis=1)
        starts[:, run], best = begun[every, level], cost[every, level, None]
    return starts, best[:, 0].astype(np.float64)


def _bounds(starts: NDArray[np.int32]) -> list[int]:
    bounds = [len(starts)]
    while bounds[0]:
        bounds.insert(0, int(starts[bounds[0] - 1]))
    return bounds


def _ramps(scaled: Rows) -> tuple[NDArray[np.intp], Rows, Rows]:
    """The best line that is flat and then slopes: its last flat run, its rise and its cost."""
    runs = np.arange(scaled.shape[1])
    if len(runs) <= _SETTLED + 1:
        return np.zeros(len(scaled), np.intp), np.zeros(len(scaled)), np.full(len(scaled), np.inf)
    shapes = np.maximum(runs - runs[: -_SETTLED - 1, None], 0).astype(np.float64)
    shapes -= shapes.mean(axis=1, keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    neighbours = np.pad(scaled, [(0, 0), (1, 1)], mode="reflect")
    middle = np.median([neighbours[:, :-2], scaled, neighbours[:, 2:]], axis=0)
    smooth = np.where(np.square(scaled - middle) > _CAP, middle, scaled)
    fits = smooth @ shapes.T
    onset = np.abs(fits).argmax(axis=1)
    line = shapes[onset] * np.take_along_axis(fits, onset[:, None], axis=1)
    line += smooth.mean(axis=1, keepdims=True)
    return onset, line[:, -1] - line[:, 0], np.minimum(np.square(scaled - line), _CAP).sum(axis=1)


def _drift(values: list[float], onset: int, rise: float) -> Shift:
    before = median(values[: onset + 1])
    return Shift(onset + 1, before, before + rise, gradual=True)


def _steps(values: list[float], bounds: list[int], noise: float, rule: Rule) -> list[Shift]:
    level = median(values[bounds[-2] :])
    # The newest two runs are too few to make a level, unless they are far from the last one.
    is_coming_back = len(bounds) > 2 and abs(values[-1] - median(values[: bounds[1]])) < rule.least
    for runs, least in [(2, rule.least), (1, rule.least if is_coming_back else rule.at_once)]:
        moves = [value - level for value in values[-runs:]]
        is_far = max(min(moves), -max(moves)) >= max(least, 4.5 * noise)
        if is_far and len(values) - runs >= max(rule.fewest, bounds[-2] + 1):
            level = median(values[bounds[-2] : -runs])
            bounds = [*bounds[:-1], len(values) - runs, len(values)]
            break
    levels = [median(values[start:end]) for start, end in pairwise(bounds)]
    if worse := list(_rises(levels, bounds, rule.least)):
        return worse
    # Only against the first level, or each change that was undone would count as a gain.
    gains = _rises([-each for each in levels], bounds, rule.least, from_the_first=True)
    return [replace(each, before=-each.before, after=-each.after) for each in gains]


def _rises(
    levels: list[float], bounds: list[int], least: float, from_the_first: bool = False
) -> Iterator[Shift]:
    """Each step up from the best level that was held for long, if it has not come down again."""
    settled = [n for n in range(1, len(levels)) if bounds[n + 1] - bounds[n] >= _SETTLED]
    best = min([0, *([] if from_the_first else settled)], key=levels.__getitem__)
    floor, first, pending = levels[best], None, None
    for n in range(best + 1, len(levels)):
        held = min(levels[n:])
        if first is None and held - floor >= least / 2:
            first = n
        if first is None or held - floor < least:
            continue
        shift = Shift(bounds[first], floor, held, gradual=first < n)
        if pending and first - 1 not in settled:  # Steps in quick succession are one change.
            shift = replace(pending, after=held, gradual=True)
        elif pending:
            yield pending
        floor, first, pending = held, None, shift
    if pending:
        yield pending


def _is_usual(values: list[float], shift: Shift) -> bool:
    """The series has often gone as far before, and for about as long."""
    half = (shift.after - shift.before) / 2
    beyond = [(value - shift.before) / half > 1 for value in values[: shift.at]]
    visits = sum(now and not then for then, now in pairwise([False, *beyond]))
    return visits > 1 and (sum(beyond) / len(beyond)) ** (len(values) - shift.at) > _RARE
