"""From a good and a bad run folder, says what changed and proposes what to bisect."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from vhil.bisect.attempts import is_failure
from vhil.bisect.commits import MODULES, resolve
from vhil.bisect.releases import release_of
from vhil.core.errors import ExitCode, UsageError
from vhil.core.records import Outcome, Package, Result
from vhil.core.secrets import redact
from vhil.core.text import count, one_line, some
from vhil.results.baseline import compare
from vhil.results.digest import cause_line, cause_of
from vhil.results.merge import Target, merge
from vhil.results.search import read_runs

# setuptools-scm names a build between releases after its commit.
_COMMIT_IN_VERSION = re.compile(r"\+g([0-9a-f]{7,})")


@dataclass(frozen=True)
class Proposal:
    text: str
    exit_code: ExitCode


def propose(good: Path, bad: Path, test: str | None, target: str | None, repo: Path) -> Proposal:
    """`test` is a suite's name or a part of a test's id."""
    before, after = ({each.name: each for each in merge(read_runs(f))} for f in (good, bad))
    shared = [name for name in after if name in before and target in (None, name)]
    if not shared:
        raise UsageError(
            f"the runs do not share {f'the target {target}' if target else 'a target'}: the good "
            f"one has {', '.join(before)}, and the bad one {', '.join(after)}."
        )
    lines, found = [], []
    for name in shared:
        if broken := _broken(before[name], after[name], test):
            described, commands = _explain(before[name], after[name], broken, repo)
            lines += described
            found += commands
    if not lines:
        raise UsageError(
            f"no test{f' that matches {test}' if test else ''} passed in {good} and failed in "
            f"{bad}. Check that --good and --bad are not swapped."
        )
    text = "\n".join(
        " " * (len(line) - len(line.lstrip(" "))) + one_line(redact(line)) for line in lines
    )
    return Proposal(text, ExitCode.OK if found else ExitCode.REGRESSION)


def _broken(good: Target, bad: Target, test: str | None) -> list[Result]:
    """The quickest first."""
    passed = {r.nodeid: r.seconds for r in good.results if r.outcome is Outcome.PASSED}
    broken = [
        result
        for result in filter(is_failure, bad.results)
        if result.nodeid in passed and (test or "") in result.nodeid
    ]
    return sorted(broken, key=lambda r: (r.outcome is Outcome.KNOWN, passed[r.nodeid]))


def _explain(
    good: Target, bad: Target, broken: list[Result], repo: Path
) -> tuple[list[str], list[str]]:
    result, then, now = broken[0], good.runs[-1].info, bad.runs[-1].info
    changes = compare([bad], good.runs)[0].stack
    lines = [
        f"{bad.name}: {count(len(broken), 'test')} passed in the good run and failed in the bad "
        f"one{'; the quickest' if len(broken) > 1 else ''}:",
        f"  {result.nodeid}",
        f"  {cause_line(cause_of(result))}",
        *(["What changed:"] if changes else []),
        *(f"  {name} went from {old} to {new}" for name, (old, new) in changes.items()),
    ]
    # vLLM and verl first: a new release of theirs brings its own torch.
    names = sorted(changes.keys() - {"vhil"}, key=lambda name: (name not in MODULES, name))
    commands = [
        shlex.join(["vhil", "bisect", *_selection(result, bad.name), *ends])
        for name in names
        if name in then.packages and name in now.packages
        for ends in _ranges(name, then.packages[name], now.packages[name], repo)
    ]
    platform = some([name for name in changes if name in then.driver | now.driver])
    if platform and commands:
        lines.append(f"The {platform} changed too. If the good end now fails, look there.")
    if commands:
        lines.append("Bisect with:" if len(commands) == 1 else "Bisect one at a time, in turn:")
        lines += [f"  {command}" for command in commands]
    elif platform:
        lines.append(f"What changed was the {platform}, which vhil cannot bisect.")
    elif changes:
        lines.append("None of that is a range of commits or releases of the stack.")
    else:
        lines.append(
            "The runs record the same stack, driver and devices. Look at uncommitted edits, the "
            "profile and the seed, or try `vhil run --reruns 3` for a test that fails at times."
        )
    return lines, commands


def _selection(result: Result, target: str) -> list[str]:
    """`vhil bisect` takes the test and the options of a result's own `vhil run` command."""
    try:
        words = shlex.split(result.rerun)
    except ValueError:
        words = []
    return words[2:] or [result.nodeid, "--target", target]


def _ranges(name: str, good: Package, bad: Package, repo: Path) -> Iterator[list[str]]:
    commits = [_commit(package) for package in (good, bad)]
    releases = [release_of(package.version) for package in (good, bad)]
    if name in MODULES and any(commits):
        # An end that was a release is taken to be tagged, as all three projects' are.
        ends = [commit or f"v{release}" for commit, release in zip(commits, releases, strict=True)]
        here = (repo / name).is_dir() and all(resolve(repo, end) for end in ends)
        checkout = str(repo.absolute()) if here else f"PATH/TO/{name.replace('_', '-')}"
        if ends[0] != ends[1]:
            yield ["--repo", checkout, "--good", ends[0], "--bad", ends[1]]
    elif releases[0] and releases[1] and Version(releases[0]) != Version(releases[1]):
        yield ["--package", name.replace("_", "-"), "--good", releases[0], "--bad", releases[1]]


def _commit(package: Package) -> str | None:
    named = _COMMIT_IN_VERSION.search(package.version)
    return (package.commit or (named[1] if named else ""))[:12] or None
