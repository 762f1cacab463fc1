"""Joins what coverage says of a change with what the path map says of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vhil.core.records import RunInfo, UntestedChange
from vhil.selection.by_coverage import Chooser, cannot_tell
from vhil.selection.changed import Changed, affected
from vhil.selection.coverage_record import PARTS, CoverageRecord, find_record, read_record

# For a test that only the path map calls for.
_BY_THE_MAP = 0.01


@dataclass
class Selection:
    suites: list[str]
    """The built-in ones that may hold a test to run."""
    reasons: list[str]
    spared: list[str] | None = None
    first: list[str] = field(default_factory=list)
    untested: list[UntestedChange] = field(default_factory=list)
    judged: list[str] = field(default_factory=list)


def select(
    changed: Changed,
    suites: Sequence[str],
    coverage_from: Sequence[Path],
    target: str,
    tier: str,
    covering_set: bool,
) -> Selection:
    found = find_record(coverage_from, target) if coverage_from else None
    if found and changed.diff:
        selection = select_by_record(changed, suites, found[0], tier, covering_set)
        selection.reasons.append(f"the record of coverage is that of {found[1].started}")
        return selection
    by_map = affected(changed, suites)
    if coverage_from:
        why = "the changes are not a diff" if found else f"no run there recorded it on {target}"
        by_map.reasons.append(cannot_tell(why))
    return Selection(by_map.suites, by_map.reasons)


def select_by_record(
    changed: Changed, suites: Sequence[str], record: CoverageRecord, tier: str, covering_set: bool
) -> Selection:
    """A test that the record lacks runs if the path map calls for its suite."""
    chooser = Chooser(record, tier)
    choice = chooser.choose(changed.diff or [], covering_set)
    likelihood, reasons = choice.likelihood, choice.reasons
    if choice.left_to_the_map:
        rest = affected(replace(changed, entries=choice.left_to_the_map), suites)
        reasons += rest.reasons
        for test in chooser.tests.values():
            if test.suite in rest.suites or (rest.suites and test.suite not in suites):
                likelihood[test.nodeid] = likelihood.get(test.nodeid, 0) + _BY_THE_MAP
    wanted = {*affected(changed, suites).suites, *(chooser.tests[t].suite for t in likelihood)}
    return Selection(
        suites=[suite for suite in suites if suite in wanted],
        reasons=reasons,
        spared=sorted(chooser.tests.keys() - likelihood.keys()),
        first=chooser.in_order(likelihood),
        untested=choice.untested,
        judged=choice.judged,
    )


def judge_by_own_record(changed: Changed, folder: Path, info: RunInfo) -> None:
    """A run that recorded its coverage knows exactly which of the new lines ran."""
    parts = [folder / name for name in info.files if Path(name).match(PARTS)]
    if parts and changed.diff:
        choice = Chooser(read_record(parts), info.tier).choose(changed.diff)
        kept = [each for each in info.untested_changes if each.file not in choice.judged]
        info.untested_changes = [*kept, *choice.untested]
        info.coverage_judged = sorted({*info.coverage_judged, *choice.judged})
