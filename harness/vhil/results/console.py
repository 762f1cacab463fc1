"""What a run or a gate shows in the terminal: a line a test, and the closing text."""

import os
from collections.abc import Iterator, Sequence

from vhil.core.records import Result
from vhil.core.text import clip, count, one_line, printable
from vhil.results import digest
from vhil.results.changes import Change, remarks, went
from vhil.results.folder import TargetRun
from vhil.results.verdict import Verdict

_LONGEST_REASON = 200
_MOST_CAUSES = 10
_MOST_TESTS = 5
_MOST_ITEMS = 20


def progress_line(result: Result, done: int, total: int, where: str = "") -> str:
    state = f"[{done:>{len(str(total))}}/{total}] {result.outcome.value:<7} {result.seconds:6.1f}s"
    why = f": {result.cause.line}" if result.cause else ""
    return f"{state} {one_line(where + result.nodeid + why[:_LONGEST_REASON])}"


def closing_text(runs: Sequence[TargetRun], verdict: Verdict, brief: bool = False) -> str:
    """`brief` leaves the known issues to their count."""
    reasons = dict.fromkeys(reason for run in runs for reason in run.info.selection_reasons)
    sections = [
        _table(verdict),
        _failures(verdict, runs),
        _listed("Known issues", [] if brief else digest.known_issues(verdict.targets)),
        _listed("Selected by changed paths", list(reasons)),
        _listed("Since the baseline", [*_changes(verdict.changes), *remarks(verdict.comparisons)]),
        _listed("Changed code that no test runs", verdict.untested),
        _listed("Notes", verdict.notes),
        _verdict(verdict),
    ]
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def _table(verdict: Verdict) -> Iterator[str]:
    grid = digest.grid(verdict.targets)
    if not digest.totals(verdict.targets):
        return
    rows = [["suite", *(one_line(target.label) for target in verdict.targets)]]
    rows += [
        [one_line(suite), *(digest.tally(cell) or "-" for cell in cells.values())]
        for suite, cells in grid.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _failures(verdict: Verdict, runs: Sequence[TargetRun]) -> Iterator[str]:
    # Log text never starts a line, where a CI system would take it for a command.
    groups = digest.by_cause(verdict.targets)
    for number, group in enumerate(groups[:_MOST_CAUSES]):
        if number:
            yield ""
        yield f"{group.outcome.value.upper()}: {digest.cause_line(group.cause)}"
        yield f"  ({digest.cause_facts(group.cause)})"
        if group.cause.advice:
            yield f"  advice: {one_line(group.cause.advice)}"
        for target, result in group.tests[:_MOST_TESTS]:
            yield f"  [{one_line(target)}] {one_line(result.nodeid)}"
            folders = [run.folder for run in runs if run.info.target == target]
            logs = (f / log for log in digest.telling_attempt(result).logs[:1] for f in folders)
            if log := next(filter(os.path.exists, logs), None):
                yield f"    log: {one_line(str(log))}"
            if result.rerun:
                yield f"    rerun: {one_line(result.rerun)}"
        if len(group.tests) > _MOST_TESTS:
            yield f"  and {count(len(group.tests) - _MOST_TESTS, 'more test')}"
    if len(groups) > _MOST_CAUSES:
        yield f"\nand {count(len(groups) - _MOST_CAUSES, 'more cause')}: see index.html"


def _changes(changes: Sequence[Change]) -> Iterator[str]:
    said: list[str] = []
    for change in changes:
        lines = [change.summary, *(line for line in went(change.differences) if line not in said)]
        said = went(change.differences)
        yield "\n".join(map(one_line, [*lines, *(f"bisect: {each}" for each in change.bisect)]))


def _verdict(verdict: Verdict) -> list[str]:
    tests = digest.tally(digest.totals(verdict.targets)) or "no tests"
    headline = f"{verdict.headline} (exit {verdict.exit_code:d}): {tests}"
    headline += f"; {verdict.got_worse:,} got worse" * bool(verdict.got_worse)
    return [headline, *_items(verdict.reasons)]


def _listed(title: str, items: Sequence[str]) -> list[str]:
    return [f"{title}:", *_items(items)] if items else []


def _items(items: Sequence[str]) -> Iterator[str]:
    for item in items[:_MOST_ITEMS]:
        yield "  - " + printable(clip(item, 2000)).strip().replace("\n", "\n    | ")
    if len(items) > _MOST_ITEMS:
        yield f"  and {len(items) - _MOST_ITEMS:,} more: see index.html"
