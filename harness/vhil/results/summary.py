"""`summary.md`: short enough for a pull-request comment."""

from collections.abc import Iterator, Sequence

from vhil.core.errors import ExitCode
from vhil.core.records import Outcome
from vhil.core.text import clip, count
from vhil.results import digest
from vhil.results.changes import remarks, went
from vhil.results.markdown import code, table, words
from vhil.results.surveys import surveys
from vhil.results.verdict import Verdict

# A GitHub comment holds 65,536 characters.
_MOST_CHARACTERS = 60_000
_MOST_CAUSES = 10
_MOST_TESTS = 3
_MOST_ITEMS = 20
_MARKS = {ExitCode.OK: "✅", ExitCode.REGRESSION: "❌"}


def summary_markdown(verdict: Verdict) -> str:
    tests = digest.tally(digest.totals(verdict.targets)) or "no tests"
    mark = (
        "⚠️"
        if (verdict.got_worse or verdict.untested) and not verdict.exit_code
        else _MARKS.get(verdict.exit_code, "⚠️")
    )
    blocks = [
        f"## {mark} vhil: {words(verdict.title)}",
        f"Exit code {verdict.exit_code:d}; {tests}.",
        _bullets(verdict.reasons),
        _grid(verdict),
        *_failures(verdict),
        _section("Changed code that no test runs", verdict.untested),
        *_changes(verdict),
        _section("Surveys", [f"{s.target}, {s.test}: {s.tally}" for s in surveys(verdict.targets)]),
        _section("Known issues", digest.known_issues(verdict.targets)),
        _section("Selected by changed paths", digest.selection_reasons(verdict.targets)),
        _section("Notes", verdict.notes),
        _section("Tested", list(_tested(verdict))),
    ]
    kept, room = [], _MOST_CHARACTERS
    for block in filter(None, blocks):
        room -= len(block) + 2
        if room < 0:
            kept.append("The rest is in `index.html`.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _grid(verdict: Verdict) -> str:
    grid = digest.grid(verdict.targets)
    if not grid:
        return ""
    rows = [["Suite", *(words(target.label) for target in verdict.targets)]]
    for suite, cells in grid.items():
        rows.append([words(suite)])
        for cell in cells.values():
            tally = digest.tally(cell) or "none"
            rows[-1].append(f"**{tally}**" if any(cell[o] for o in digest.TROUBLE) else tally)
    return table(rows)


def _failures(verdict: Verdict) -> Iterator[str]:
    groups = digest.by_cause(verdict.targets)
    if groups:
        yield "### Failures by cause"
    for group in groups[:_MOST_CAUSES]:
        lines = [
            f"**{len(group.tests):,} {group.outcome.value}:** "
            f"{code(digest.cause_line(group.cause))} ({words(digest.cause_facts(group.cause))})"
        ]
        if group.cause.advice:
            lines.append(f"\nAdvice: {words(group.cause.advice)}")
        lines.append("")
        for target, result in group.tests[:_MOST_TESTS]:
            lines.append(f"- {code(clip(result.nodeid, 500))} on {words(target)}")
            if result.rerun and result.outcome is not Outcome.NOT_RUN:
                lines.append(f"  - Rerun: {code(result.rerun)}")
        if len(group.tests) > _MOST_TESTS:
            lines.append(f"- and {len(group.tests) - _MOST_TESTS:,} more")
        yield "\n".join(lines)
    if len(groups) > _MOST_CAUSES:
        yield f"`index.html` has {count(len(groups) - _MOST_CAUSES, 'more cause')}."


def _changes(verdict: Verdict) -> Iterator[str]:
    if verdict.comparisons:
        yield "### Since the baseline"
    for change in verdict.changes[:_MOST_ITEMS]:
        what, test = words(clip(change.what, 500)), code(clip(change.test, 500))
        lines = [f"- {what} in {test} on {words(f'{change.target}, {change.when}')}"]
        lines += [f"  - {words(clip(line, 500))}" for line in went(change.differences)]
        lines += [f"  - Bisect: {code(command)}" for command in change.bisect]
        yield "\n".join(lines)
    if len(verdict.changes) > _MOST_ITEMS:
        yield f"`index.html` has {count(len(verdict.changes) - _MOST_ITEMS, 'more change')}."
    yield _bullets(list(remarks(verdict.comparisons)))


def _tested(verdict: Verdict) -> Iterator[str]:
    for target in verdict.targets:
        if facts := digest.environment(target):
            yield f"{target.name}: {', '.join(f'{name} {value}' for name, value in facts.items())}"


def _section(title: str, items: Sequence[str]) -> str:
    return f"### {title}\n\n{_bullets(items)}" if items else ""


def _bullets(items: Sequence[str]) -> str:
    lines = [f"- {words(clip(item, 1000))}" for item in items[:_MOST_ITEMS]]
    if len(items) > _MOST_ITEMS:
        lines.append(f"- and {len(items) - _MOST_ITEMS:,} more")
    return "\n".join(lines)
