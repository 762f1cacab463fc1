"""Carries facts about a run to the one process that writes its `run.json`."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vhil.core.errors import MachineFault
from vhil.core.records import RunInfo
from vhil.results.folder import encode


@contextlib.contextmanager
def unnamed_file(content: bytes = b"") -> Iterator[Path]:
    """Other processes can open it by this path, and no kill can leave it behind."""
    with contextlib.ExitStack() as stack:
        with _using_temporary_space():
            file = stack.enter_context(tempfile.TemporaryFile())
            path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            path.write_bytes(content)
        yield path


class Mailbox:
    """Any process may post, and each `Mailbox` object reads every post once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read = 0

    def post(self, **fields: Any) -> None:
        """Sets these fields of `RunInfo`, or for some lists adds to them."""
        line = encode(fields)
        with _using_temporary_space(), self.path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(line)

    def deliver(self, info: RunInfo) -> bool:
        """Says whether there was anything new."""
        with self.path.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            fields = json.loads(line)
            posted = RunInfo.model_validate({**fields, "target": info.target})
            for name in fields.keys() - {"target"}:
                old, new = getattr(info, name), getattr(posted, name)
                if name in ("problems", "warnings"):
                    new = old + [each for each in new if each not in old]
                elif name == "unsettled":
                    new = list({each.nodeid: each for each in (*old, *new)}.values())
                setattr(info, name, new)
        return bool(lines)


@contextlib.contextmanager
def _using_temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineFault(
            f"cannot write a temporary file: {error.strerror}. Free space, or set TMPDIR."
        ) from None
