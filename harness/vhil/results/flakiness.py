"""Tells a test that broke from one that fails now and then."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from vhil.core.records import Outcome
from vhil.results.changes import Kind

WINDOW = 30
# A streak that a test's own rate would give less often than this is no chance.
_BY_CHANCE = 0.005
_BAD = (Outcome.FAILED, Outcome.FLAKY)


@dataclass(frozen=True)
class Standing:
    kind: Kind
    at: int
    """The first run that showed it."""
    runs: int = 1
    failure_rate: float | None = None


def standing(outcomes: Sequence[Outcome]) -> Standing | None:
    """Of a test, by its runs, the latest last."""
    now, last = outcomes[-1], len(outcomes) - 1
    if now is Outcome.KNOWN:
        return None
    streak = len(list(next(groupby(reversed(outcomes)))[1]))
    if _is_flaky(outcomes, streak):
        recent = [each in _BAD for each in outcomes[-WINDOW:]]
        first = len(outcomes) - len(recent) + recent.index(True)
        return Standing("flaky", first, len(recent), sum(recent) / len(recent))
    if now is Outcome.FAILED:
        return Standing(
            "still-failing" if streak > 1 else "newly-failing", last + 1 - streak, streak
        )
    return Standing("fixed", last) if streak == 1 and last else None


def _is_flaky(outcomes: Sequence[Outcome], streak: int) -> bool:
    now, earlier = outcomes[-1], outcomes[-WINDOW:-streak]
    if now is Outcome.FLAKY:
        return True
    spells = [len(list(runs)) for is_bad, runs in groupby(earlier, _BAD.__contains__) if is_bad]
    # Two long spells are two regressions, each of which was fixed.
    if not (Outcome.FLAKY in earlier or len(spells) > 3 or (spells[1:] and median(spells) <= 2)):
        return False
    # With one pass and one failure more, so that a few runs give no extreme rate.
    rate = (sum(spells) + 1) / (len(earlier) + 2)
    return (rate if now is Outcome.FAILED else 1 - rate) ** streak >= _BY_CHANCE
