"""Opens the logs that a user names, and keeps account of what the answer does not cover."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.triage.analyse import file_blocks
from vhil.triage.forms import form
from vhil.triage.source import Block, NotText, read_blocks, text_only

PIPE = "standard input"
_OTHER_FILE, _LOG_FILE = form("other_files"), form("log_files")


class Reader:
    def __init__(self) -> None:
        self.read = 0
        self.unread: list[str] = []
        self.refusals: list[str] = []
        """Why some of a folder's files, which may hold a failure, could not be read."""

    def logs(self, names: list[str]) -> Iterator[tuple[str | None, Iterable[Block]]]:
        for name in names:
            if name == "-":
                if sys.stdin is None:
                    raise UsageError("standard input is closed. Pipe a log in, or name a file.")
                yield None, self._named(read_blocks(sys.stdin.buffer, PIPE), PIPE)
            elif not name:
                raise UsageError("the log's name is empty. Name a file, a folder, or - for a pipe.")
            elif os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises if it may not look)
                read = self.read
                yield from ((str(path), self._found(path)) for path in self._files(Path(name)))
                if self.read == read:
                    raise UsageError("\n".join(self.refusals) or _no_log(name, self.unread))
            else:
                yield name, self._named(file_blocks(Path(name)), name)

    def _named(self, blocks: Iterator[Block], name: str) -> Iterator[Block]:
        text = text_only(blocks, name)
        if first := next(text, None):
            self.read += 1
            yield from chain([first], text)
        else:
            print(f"vhil: {name} is empty, so it says nothing about the run.", file=sys.stderr)

    def _files(self, folder: Path) -> list[Path]:
        def note(error: OSError) -> None:
            self._refuse(error.filename, f"cannot read {error.filename}: {error.strerror}")

        paths: list[Path] = []
        for root, folders, names in os.walk(folder, onerror=note):
            paths += (Path(root, name) for name in names)
            # A link that stays inside, such as Ray's session_latest, leads to what is read anyway.
            links = (Path(root, name) for name in folders)
            paths += (p for p in links if folder.resolve() not in Path(os.path.realpath(p)).parents)
        return sorted(paths)

    def _found(self, path: Path) -> Iterator[Block]:
        name = str(path)
        special = os.path.lexists(name) and not os.path.isfile(name)  # noqa: PTH113
        if special or _OTHER_FILE.search(name):
            self.unread.append(name)
            return
        try:
            for index, block in enumerate(text_only(file_blocks(path), name)):
                self.read += index == 0
                yield block
        except UsageError as error:
            if isinstance(error, NotText) and not _LOG_FILE.search(name):
                self.unread.append(name)
            else:
                self._refuse(name, str(error))

    def _refuse(self, name: str, why: str) -> None:
        self.unread.append(name)
        self.refusals.append(why)


def _no_log(folder: str, unread: list[str]) -> str:
    passed = f" It passed over {', '.join(unread[:10])}." if unread else ""
    return f"found no log in {folder}.{passed} Name a log file, or a folder that holds one."
