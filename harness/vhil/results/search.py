"""Finds the runs under a folder, and names whatever there it did not read."""

import os
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vhil.core.errors import ExitCode, UsageError
from vhil.core.records import Problem
from vhil.results.folder import INFO, JUNIT, RESULTS, VERDICT, TargetRun, is_target, read_target
from vhil.results.ownership import is_ours

# Far more than a CI system's download of several jobs' artifacts takes.
_DEEPEST = 12
_ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_ADVICE = "Name a folder that `vhil run` wrote, such as reports/latest."


@dataclass
class Found:
    folders: list[Path] = field(default_factory=list)
    """Each is one target's."""
    unread: list[Problem] = field(default_factory=list)
    """With exit code 0 where it is sure that no run was passed over."""


def search(top: Path, out: Path | None = None) -> Found:
    """`top` is a run folder, one target's, or a folder of them. `out` need not hold a run."""
    found = Found()
    try:
        found.unread += _search(top, 0, found.folders, set(), out and out.resolve())
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename} as a run folder: {error.strerror}. {_ADVICE}"
        ) from None
    if not found.folders:
        unread = (f" {problem.message}." for problem in found.unread if problem.exit_code)
        raise UsageError(
            f"{top} is not a run folder: it holds no <target>/{INFO}.{next(unread, '')} {_ADVICE}"
        )
    return found


def read_runs(top: Path) -> list[TargetRun]:
    return [read_target(folder) for folder in search(top).folders]


def _search(
    folder: Path, depth: int, runs: list[Path], seen: set[Path], out: Path | None
) -> list[Problem]:
    """Each folder once, however many links lead to it."""
    if folder.resolve() in seen:
        return []
    if depth > _DEEPEST:
        return [_refusal(folder, f"it is over {_DEEPEST} folders down. Name it, or its parent")]
    seen.add(folder.resolve())
    runs_before, linked = len(runs), False
    unread: list[Problem] = []
    entries = sorted(folder.iterdir(), key=lambda entry: (entry.is_symlink(), entry))
    if target := is_target(folder):
        runs.append(folder)
    for entry in entries:
        if not entry.is_dir():
            unread += _unread_file(entry)
        elif not (entry.name == "logs" and (target or is_ours(folder / JUNIT))):
            linked |= entry.resolve() in seen
            unread += _search(entry, depth + 1, runs, seen, out)
    if len(runs) > runs_before or linked:
        return unread
    refusals = [problem for problem in unread if problem.exit_code]
    if refusals or folder.resolve() == out or is_ours(folder / VERDICT):
        return refusals
    return [Problem(message=f"{folder} was not read: it holds no run", exit_code=ExitCode.OK)]


def _unread_file(path: Path) -> Iterator[Problem]:
    if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (a loop must not raise)
        yield Problem(
            message=f"{path} was not read: it is a link to nothing", exit_code=ExitCode.OK
        )
    elif path.name.lower().endswith(_ARCHIVES) and path.is_file():
        if _may_hold_a_run(path):
            yield _refusal(path, "it is an archive that may hold a run. Unpack it, or move it away")
        else:
            message = f"{path} was not read: it is an archive, with no run in it"
            yield Problem(message=message, exit_code=ExitCode.OK)


def _may_hold_a_run(archive: Path) -> bool:
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                names = zipped.namelist()
        elif archive.name.endswith((".log.gz", ".txt.gz")):
            return False
        else:
            with tarfile.open(archive) as tar:
                names = tar.getnames()
    except Exception:  # Each format has errors of its own, and all mean that nobody can tell.
        return True
    return any(name.endswith((INFO, RESULTS, *_ARCHIVES)) for name in names)


def _refusal(path: Path, why: str) -> Problem:
    return Problem(message=f"{path} was not read: {why}", exit_code=ExitCode.USAGE)
