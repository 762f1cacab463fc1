"""Tests with the `survey` marker, as tables with a row for each case."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vhil.core.records import Outcome, Result
from vhil.core.text import clip, one_line
from vhil.results import digest
from vhil.results.history import History
from vhil.results.merge import Target
from vhil.results.verdict import Finding


@dataclass(frozen=True)
class Row:
    case: str
    status: str
    module: str | None
    why: str


@dataclass
class Survey:
    target: str
    test: str
    rows: list[Row] = field(default_factory=list)

    @property
    def tally(self) -> str:
        statuses = Counter(row.status for row in self.rows).most_common()
        return ", ".join(f"{status}: {number:,}" for status, number in statuses)


def surveys(targets: list[Target]) -> list[Survey]:
    found: dict[tuple[str, str], Survey] = {}
    for target in targets:
        for result in sorted((r for r in target.results if r.survey), key=lambda r: r.nodeid):
            test, _, case = result.nodeid.partition("[")
            survey = found.setdefault((target.name, test), Survey(target.name, test))
            survey.rows.append(_row(case.removesuffix("]"), result))
    return list(found.values())


def lost_ground(targets: list[Target], histories: Mapping[str, History]) -> Iterator[Finding]:
    """A case may skip for what it cannot do, but not once it has been seen to do it."""
    passed = {
        (name, nodeid): each.run.info.started
        for name, history in histories.items()
        for nodeid, seen in history.tests.items()
        for each in seen
        if each.survey and each.outcome is Outcome.PASSED
    }
    for target in targets:
        for result in target.results:
            when = passed.get((target.name, result.nodeid))
            if when is not None and result.outcome is Outcome.SKIPPED and not result.known_issue:
                why = digest.cause_line(digest.cause_of(result))
                message = f"{result.nodeid} passed in the run of {when}, and is now skipped: {why}"
                yield Finding(target.name, message)
        for nodeid in _gone(target, passed):
            yield Finding(target.name, f"{nodeid} passed in the newest baseline, and is gone")


def _gone(target: Target, passed: dict[tuple[str, str], str]) -> list[str]:
    """Against the newest day alone, since there is no test left for a known issue to list."""
    whole = {suite for run in target.runs for suite in run.info.required_suites}
    ran = {r.nodeid.partition("[")[0] for r in target.results if r.survey and r.suite in whole}
    days = {nodeid: when[:10] for (name, nodeid), when in passed.items() if name == target.name}
    newest, now = max(days.values(), default=""), {result.nodeid for result in target.results}
    lacking = (nodeid for nodeid, day in days.items() if day == newest and nodeid not in now)
    return [nodeid for nodeid in lacking if nodeid.partition("[")[0] in ran]


def _row(case: str, result: Result) -> Row:
    status = one_line(clip(str(result.evidence.get("status", result.outcome.value)), 80))
    cause = result.cause
    why = digest.cause_line(cause) if cause else ""
    if result.outcome is Outcome.KNOWN:
        why += f" (known issue {result.known_issue})"
    return Row(case, status, cause.module if cause else None, why)
