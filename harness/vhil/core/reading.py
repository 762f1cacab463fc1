"""Reads a user's text within limits, since a path may name a device or a pipe that never ends."""

import os
import re
import select
import time
from pathlib import Path
from typing import BinaryIO

from vhil.core.errors import UsageError

# What UTF-32, or UTF-16 with no byte-order mark, is once decoded. A long run of NULs is not that:
# log rotation leaves one.
_WIDE = re.compile(r"(?:[\t-\r -~]\0{1,3}){8}")


def open_input(path: Path) -> BinaryIO:
    # A plain open of a FIFO would wait for a writer, past any limit.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def read_within(stream: BinaryIO, what: str, megabytes: int, seconds: float) -> bytes:
    most = megabytes << 20
    raw = stream.read(most + 1) if stream.seekable() else _drain(stream, most, seconds)
    if raw is None:
        raise UsageError(f"{what} did not end within the limit of {seconds:g} s.")
    if len(raw) > most:
        raise UsageError(f"{what} is larger than the limit of {megabytes} MB.")
    return raw


def refuse_wide(text: str, what: str) -> None:
    if _WIDE.search(text, 0, 256):
        raise UsageError(
            f"{what} is UTF-32, or UTF-16 with no byte-order mark, which vhil does not read. "
            "Save it as UTF-8, as with `iconv -f UTF-16LE -t UTF-8`."
        )


def _drain(pipe: BinaryIO, most: int, seconds: float) -> bytes | None:
    deadline, raw = time.monotonic() + seconds, bytearray()
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        raw += (chunk := os.read(pipe.fileno(), 1 << 16))
        if not chunk or len(raw) > most:
            return bytes(raw)
    return None
