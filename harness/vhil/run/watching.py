"""Notices edits to the tests, the profile and the stack, for `--watch`."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vhil.core.packages import CHECKOUTS

_SECONDS_BETWEEN_LOOKS = 0.05
_TEST_FILES = (".py", ".toml", ".ini", ".cfg")
TESTS, OTHERS = "tests", "others"


class Edits:
    """It compares the files' states and waits for no event, so that no edit can be missed."""

    def __init__(self, packages: Mapping[str, Path], tests: Sequence[Path], others: Sequence[Path]):
        """A change to one of `others`, such as a folder of installed packages, spoils all."""
        self._places = {name: [path] for name, path in packages.items() if name in CHECKOUTS}
        self._places[TESTS] = list(tests)
        self._others = others
        self._seen = self._states()
        self._next_look = 0.0

    def are_there(self) -> bool:
        """Looks seldom enough to leave the cores to a run."""
        if (began := time.monotonic()) < self._next_look:
            return False
        found = self._states() != self._seen
        self._next_look = began + max(0.5, 20 * (time.monotonic() - began))
        return found

    def wait(self) -> set[str]:
        """Once an editor has finished saving, returns packages' names, `TESTS` or `OTHERS`."""
        last = self._seen
        while (now := self._states()) == self._seen or now != last:
            last = now
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        edited, self._seen = {name for name in now if now[name] != self._seen[name]}, now
        return edited

    def _states(self) -> dict[str, dict[str, tuple[int, int]]]:
        states = {
            name: {
                path: state
                for top in places
                for path, state in _files(str(top), _TEST_FILES if name == TESTS else "")
            }
            for name, places in self._places.items()
        }
        return states | {
            OTHERS: dict(state for path in self._others for state in _state(str(path)))
        }


def _files(path: str, endings: tuple[str, ...] | str) -> Iterator[tuple[str, tuple[int, int]]]:
    try:
        entries = list(os.scandir(path))
    except OSError:
        yield from _state(path)
        return
    for entry in entries:
        # An editor's own files come and go beside the real ones.
        if entry.name.startswith((".", "#", "__pycache__")) or entry.name.endswith("~"):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files(entry.path, endings)
        elif entry.name.endswith(endings):
            yield from _state(entry.path)


def _state(path: str) -> Iterator[tuple[str, tuple[int, int]]]:
    with contextlib.suppress(OSError):
        found = os.stat(path)  # noqa: PTH116 (there are thousands)
        yield path, (found.st_ctime_ns, found.st_size)
