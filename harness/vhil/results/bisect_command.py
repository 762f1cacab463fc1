"""The `vhil bisect` commands that would search between two runs."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from vhil.core.packages import CHECKOUTS, release_of
from vhil.core.records import Package, Result, RunInfo

# setuptools-scm names a build between releases after its commit.
_COMMIT_IN_VERSION = re.compile(r"\+g([0-9a-f]{7,})")


def bisect_commands(
    result: Result,
    good: RunInfo,
    bad: RunInfo,
    options: Sequence[str] = (),
    repo: Path | None = None,
) -> list[str]:
    """One for each package that differs. `repo` is a checkout that the user has at hand."""
    # vLLM and verl first: a new release of theirs brings its own torch.
    shared = good.packages.keys() & bad.packages.keys() - {"vhil"}
    return [
        shlex.join(["vhil", "bisect", *_selection(result, bad.target), *options, *ends])
        for name in sorted(shared, key=lambda name: (name not in CHECKOUTS, name))
        for ends in _ranges(name, good.packages[name], bad.packages[name], repo)
    ]


def _selection(result: Result, target: str) -> list[str]:
    """`vhil bisect` takes the test and the options of a result's own `vhil run` command."""
    try:
        words = shlex.split(result.rerun)
    except ValueError:
        words = []
    return words[2:] or [result.nodeid, "--target", target]


def _ranges(name: str, good: Package, bad: Package, repo: Path | None) -> Iterator[list[str]]:
    commits = [_commit(package) for package in (good, bad)]
    releases = [release_of(package.version) for package in (good, bad)]
    if name in CHECKOUTS and any(commits):
        # An end that was a release is taken to be tagged, as all three projects' are.
        ends = [commit or f"v{release}" for commit, release in zip(commits, releases, strict=True)]
        if ends[0] != ends[1]:
            yield [
                "--repo",
                _checkout(name, [bad, good], repo),
                "--good",
                ends[0],
                "--bad",
                ends[1],
            ]
    elif releases[0] and releases[1] and Version(releases[0]) != Version(releases[1]):
        yield ["--package", name.replace("_", "-"), "--good", releases[0], "--bad", releases[1]]


def _checkout(name: str, packages: Sequence[Package], repo: Path | None) -> str:
    if repo and (repo / name).is_dir() and (repo / ".git").exists():
        return str(repo.absolute())
    for package in packages:
        if package.commit and package.path and not re.search("(site|dist)-packages", package.path):
            return str(Path(package.path).parent)
    return f"PATH/TO/{name.replace('_', '-')}"


def _commit(package: Package) -> str | None:
    named = _COMMIT_IN_VERSION.search(package.version)
    return (package.commit or (named[1] if named else ""))[:12] or None
