"""From run folders, says what changed and proposes what to bisect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vhil.bisect.attempts import is_failure
from vhil.core.errors import ExitCode, UsageError
from vhil.core.records import Outcome, Result
from vhil.core.secrets import redact
from vhil.core.text import count, one_line, some
from vhil.results.baseline import compare
from vhil.results.bisect_command import bisect_commands
from vhil.results.changes import Change, Differences, differences, moment, went
from vhil.results.digest import cause_line, cause_of
from vhil.results.folder import read_target
from vhil.results.history import History, Run, as_night, read_history
from vhil.results.merge import Target, merge
from vhil.results.search import search
from vhil.results.verdict import Verdict

_PLATFORM = ("driver", "firmware", "toolkit")


@dataclass(frozen=True)
class Proposal:
    text: str
    exit_code: ExitCode


def propose(
    good: Path | None, bad: Path, test: str | None, target: str | None, repo: Path
) -> Proposal:
    """The last night in `bad` is held against all others. `test` is a part of a test's id."""
    folders = [each.resolve() for each in search(bad).folders]
    latest = [run.folder for each in read_history(folders).values() for run in each.last_night]
    now = merge(map(read_target, latest or folders))
    folders += [each.resolve() for each in search(good).folders] if good else []
    before = read_history([each for each in dict.fromkeys(folders) if each not in latest], now)
    before = {name: history for name, history in before.items() if history.runs}
    if not (
        shared := [each for each in now if each.name in before and target in (None, each.name)]
    ):
        names = [each.name for each in now]
        raise UsageError(
            f"the runs do not share {f'the target {target}' if target else 'a target'}: the good "
            f"one has {', '.join(before) or 'none'}, and the bad one {', '.join(names)}."
        )
    compare(verdict := Verdict(shared), before, repo)
    lines = [line for each in shared for line in _of_failures(each, before[each.name], test, repo)]
    for change in verdict.changes:
        if change.kind == "worse" and (test or "") in change.test:
            lines += _of_measurement(change)
    if not lines:
        raise UsageError(
            f"no test{f' that matches {test}' if test else ''} passed in {good or bad} and failed "
            f"in {bad}, and no measurement got worse. Check that --good and --bad are not swapped."
        )
    text = "\n".join(
        " " * (len(line) - len(line.lstrip(" "))) + one_line(redact(line)) for line in lines
    )
    has_a_command = any(line.startswith("  vhil bisect ") for line in lines)
    return Proposal(text, ExitCode.OK if has_a_command else ExitCode.REGRESSION)


def _of_failures(now: Target, history: History, test: str | None, repo: Path) -> Iterator[str]:
    """Tests that broke between the same two runs are one case."""
    tonight = as_night(now, 0)
    cases: dict[tuple[int, int], list[tuple[Result, Run, Run]]] = {}
    for result in filter(is_failure, now.results):
        seen = [*history.tests.get(result.nodeid, ()), tonight[result.nodeid]]
        passes = [n for n, each in enumerate(seen) if each.outcome is Outcome.PASSED]
        if passes and (test or "") in result.nodeid:
            good, bad = (each.run for each in seen[passes[-1] : passes[-1] + 2])
            cases.setdefault((good.night, bad.night), []).append((result, good, bad))
    for broken in cases.values():
        result, good, bad = min(broken, key=lambda each: _cost(*each[:2]))
        yield (
            f"{now.name}: {count(len(broken), 'test')} passed in the good run and failed in "
            f"the bad one{'; the quickest' if len(broken) > 1 else ''}:"
        )
        yield from (f"  {result.nodeid}", f"  {cause_line(cause_of(result))}")
        if history.runs[0].night != history.runs[-1].night:
            yield f"  It last passed at {moment(good.info.started)}."
        commands = bisect_commands(result, good.info, bad.info, repo=repo)
        yield from _advice(differences(good.stack, bad.stack), commands)


def _cost(result: Result, good: Run) -> tuple[bool, float]:
    """A failure that is news goes before one that the profile lists."""
    return result.outcome is Outcome.KNOWN, _seconds(good.folder).get(result.nodeid, 0.0)


@cache
def _seconds(folder: Path) -> dict[str, float]:
    return {result.nodeid: result.seconds for result in read_target(folder).results}


def _of_measurement(change: Change) -> list[str]:
    return [change.summary, *_advice(change.differences, change.bisect)]


def _advice(changes: Differences, commands: Sequence[str]) -> Iterator[str]:
    if changes:
        yield from ("What changed:", *(f"  {line}" for line in went(changes)))
    platform = some([name for name in changes if name in _PLATFORM])
    if platform and commands:
        yield f"The {platform} changed too. If the good end now fails, look there."
    if commands:
        yield "Bisect with:" if len(commands) == 1 else "Bisect one at a time, in turn:"
        yield from (f"  {command}" for command in commands)
    elif platform:
        yield f"What changed was the {platform}, which vhil cannot bisect."
    elif changes:
        yield "None of that is a range of commits or releases of the stack."
    else:
        yield (
            "The runs record the same stack, driver and devices. Look at uncommitted edits, the "
            "profile and the seed, or try `vhil run --reruns 3` for a test that fails at times."
        )
