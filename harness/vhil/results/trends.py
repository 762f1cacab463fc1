"""Follows each measurement through the runs that are alike, and finds where it changed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vhil.core.records import AcceptedChange, Measurement, Outcome, in_utc
from vhil.core.text import matches_stars
from vhil.results.change_points import Rule, Shift, find_shifts
from vhil.results.history import Key, Seen

_TIMING = Rule(least=math.log(1.15), at_once=math.log(2.5), noise=0.05, fewest=3)
RULES = {
    "time": _TIMING,
    "rate": _TIMING,
    "memory": Rule(least=math.log(1.05), at_once=math.log(1.25), noise=0.01, fewest=1),
    # Rounding noise, which any change of kernel moves.
    "error": Rule(least=math.log(3), at_once=math.log(5), noise=0.2, fewest=1),
}
# A difference under 10 ms or 4 MB matters to nobody, whatever its share.
_SMALLEST = {"s": 0.01, "ms": 10, "us": 1e4, "GB": 4 / 1024, "MB": 4, "KB": 4 << 10, "B": 4 << 20}
_TINY, _NOT_FINITE = 1e-30, 1e30
_AT_A_TIME = 512


@dataclass
class Series:
    test: str
    key: Key
    seen: list[Seen]
    values: list[float | None]
    latest: Measurement | None
    """In the run that is being judged, if the test passed there."""
    shifts: list[Shift] = field(default_factory=list)

    @property
    def rule(self) -> Rule:
        return RULES.get(self.key[2], RULES["error"])

    @property
    def smallest(self) -> float:
        if self.key[2] == "error" and self.latest and self.latest.limit:
            return abs(self.latest.limit) / 20
        return _SMALLEST.get(self.key[1].replace("iB", "B"), 0.0)

    def value_at(self, level: float) -> float | None:
        value = math.exp(-level if self.key[2] == "rate" else level)
        return float(f"{value:.4g}") if value < _NOT_FINITE / 2 else None


def series_of(
    test: str, seen: Sequence[Seen], now: dict[str, Measurement], accepted: Sequence[AcceptedChange]
) -> Iterator[Series]:
    """`seen` ends with the run that is being judged. A failed run's values are not used."""
    platform = seen[-1].platform
    passes = [s for s in seen if s.outcome is Outcome.PASSED and s.platform == platform]
    if not passes:
        return
    last = passes[-1]
    # The first release recorded no models.
    alike = [
        s for s in passes if s.engine == last.engine and s.models in (last.models, frozenset())
    ]
    accepted = [each for each in accepted if matches_stars(each.test, test)]
    for key in last.values:
        runs = [each for each in alike if key in each.values]
        for each in accepted:
            if matches_stars(each.measurement, key[0]):
                runs = [run for run in runs if run.run.began >= in_utc(each.since)]
        latest = now.get(key[0]) if last is seen[-1] else None
        yield Series(test, key, runs, [each.values[key] for each in runs], latest)


def find_changes(series: Sequence[Series]) -> None:
    """Fills in each one's `shifts`."""
    groups: dict[tuple[str, int], list[Series]] = {}
    for each in series:
        if len(each.values) > each.rule.fewest:
            groups.setdefault((each.key[2], len(each.values)), []).append(each)
    for (kind, _), group in groups.items():
        for start in range(0, len(group), _AT_A_TIME):
            batch = group[start : start + _AT_A_TIME]
            rows = np.array([each.values for each in batch], dtype=np.float64)
            rows[~np.isfinite(rows)] = 0 if kind == "rate" else _NOT_FINITE
            lowest = np.array([[max(each.smallest / 4, _TINY)] for each in batch])
            rows = np.log(np.clip(rows, lowest, _NOT_FINITE)) * (-1 if kind == "rate" else 1)
            noise = np.array([(each.latest and each.latest.noise) or 0.0 for each in batch])
            for each, shifts in zip(batch, find_shifts(rows, batch[0].rule, noise), strict=True):
                each.shifts = [shift for shift in shifts if _matters(each, shift)]


def _matters(series: Series, shift: Shift) -> bool:
    before, after = series.value_at(shift.before), series.value_at(shift.after)
    return before is None or after is None or abs(after - before) >= series.smallest
