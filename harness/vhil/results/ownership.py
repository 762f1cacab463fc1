"""Tells vhil's files from other programs', so that it removes and overwrites only its own."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.results.folder import INFO, JUNIT, PAGE, PROOFS, RESULTS, SUMMARY, VERDICT, writing

# How each file has begun, in every release.
_BEGINNINGS = {
    INFO: r'\{\s*"format_version": ?\d+,\s*"target":',
    RESULTS: r'\Z|\{"outcome": ?"[a-z-]+", ?"seconds":',
    JUNIT: r'(<\?xml[^>]*>\s*)?<testsuites name="vhil ',
    SUMMARY: r"## \S+ vhil: ",
    PAGE: r"(?s)<!doctype html>.*<title>vhil: ",
    VERDICT: r'\{\s*"exit_code": \d+,\s*"reasons":',
    PROOFS: r'\[\s*\{\s*"fault":',
}


def is_ours(path: Path) -> bool:
    try:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return re.match(_BEGINNINGS[path.name], file.read(1024)) is not None
    except OSError:
        return False


def refuse_others(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and not is_ours(path):
            raise UsageError(
                f"{path} is in the way, and vhil did not write it. Move it, or use another folder."
            )


def remove_ours(paths: Iterable[Path]) -> None:
    for path in filter(is_ours, paths):
        with writing(path):
            path.unlink()


def stamps(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    """What lets a later run know these files again, if nobody has changed them."""
    found = {str(path.relative_to(folder)): _stamp(path) for path in paths}
    return {name: stamp for name, stamp in found.items() if stamp}


def remove_stamped(folder: Path, written: Mapping[str, str]) -> None:
    """Also removes the folders that this leaves empty."""
    top = folder.resolve()
    for name, stamp in written.items():
        path = top / name
        if _stamp(path) == stamp and path.parent.resolve().is_relative_to(top):
            with contextlib.suppress(OSError):
                path.unlink()
                for parent in path.relative_to(top).parents[:-1]:
                    (top / parent).rmdir()


def _stamp(path: Path) -> str | None:
    try:
        status = path.lstat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other commands out of it. A killed holder's lock goes with it."""
    with writing(folder / "any"):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"{folder} is in use by another vhil command. Wait for it, or use another folder."
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)
