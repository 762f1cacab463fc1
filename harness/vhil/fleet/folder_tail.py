"""Reads what is new in the run folder that a task's pytest writes."""

import contextlib
import os
from pathlib import Path

from vhil.fleet.messages import LogPiece

_MOST_BYTES_AT_ONCE = 8 << 20


class RunFolderTail:
    def __init__(self, target_folder: Path) -> None:
        self._journal = target_folder / "results.jsonl"
        self._logs = target_folder / "logs"
        self._journal_sent = 0
        self._logs_sent: dict[str, int] = {}

    def results(self) -> list[bytes]:
        """Whole lines only."""
        try:
            with self._journal.open("rb") as journal:
                journal.seek(self._journal_sent)
                lines = journal.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
        self._journal_sent += sum(len(line) + 1 for line in lines)
        return lines

    def logs(self) -> tuple[list[LogPiece], bool]:
        """The next pieces, and whether they are all that there is."""
        pieces, room = [], _MOST_BYTES_AT_ONCE
        for folder, _, names in os.walk(self._logs):
            for file in (Path(folder, name) for name in names):
                with contextlib.suppress(OSError):  # A child's own file, which it has removed.
                    if piece := self._next_piece(file, room):
                        pieces.append(piece)
                        room -= len(piece.content)
                if not room:
                    return pieces, False
        return pieces, True

    def _next_piece(self, file: Path, most: int) -> LogPiece | None:
        name, size = str(file.relative_to(self._logs)), file.stat().st_size
        sent = self._logs_sent.get(name)
        if size == sent or not file.is_file():
            return None
        offset = sent if sent and sent < size else 0
        with file.open("rb") as log:
            log.seek(offset)
            content = log.read(most)
        self._logs_sent[name] = offset + len(content)
        return LogPiece(name, offset, content)
