"""Turns a log, however it was saved, into blocks of whole UTF-8 lines."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import IO, Any, NamedTuple

import webencodings
from xopen import xopen

from vhil.core.errors import UsageError
from vhil.core.reading import refuse_wide
from vhil.triage.forms import form

BLOCK_BYTES = 32 * 1024
# A line longer than a block is cut, and the pieces overlap so that no message is lost at a cut.
_OVERLAP = 512
# Read as text, an archive of several files would pass for a log with no failure.
_ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]", re.DOTALL)
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
# xopen takes a file that is cut off within its signature for plain text.
_SIGNATURE_BYTES = 6
# Compressed or random bytes have one run of these in eleven characters, and text next to none.
_CONTROLS = re.compile(r"[\0-\6\x0e-\x1a\x1c-\x1f]+")
_DOCUMENT = form("documents")


class NotText(UsageError):
    """An archive, a binary or a document."""


class Block(NamedTuple):
    first_line: int
    data: bytes
    continued: bool
    """It begins inside a line that an earlier block began."""


def text_only(blocks: Iterable[Block], name: str) -> Iterator[Block]:
    """Leaves out a blank beginning, such as the NULs that log rotation leaves."""
    for index, block in enumerate(dropwhile(lambda b: not b.data.strip(b"\0 \t\r\n"), blocks)):
        head = "" if index else block.data.decode(errors="replace")
        if _DOCUMENT.match(head) or len(_CONTROLS.findall(head)) > 1 + len(head.lstrip("\0")) / 25:
            raise NotText(f"{name} is not plain text. Save or export the log as text.")
        yield block


def read_blocks(stream: IO[bytes], name: str, offset: int = 0) -> Iterator[Block]:
    return split_blocks(_decompressed(stream, name), name, offset)


def split_blocks(chunks: Iterable[bytes], name: str, offset: int = 0) -> Iterator[Block]:
    """Line numbers count from the top of the log, whatever the `offset`."""
    decode = webencodings.IncrementalDecoder("utf-8").decode
    number, rest, continued = 1, b"", False
    for index, chunk in enumerate(chain(chunks, [b""])):
        number += decode(chunk[:offset]).count("\n")
        text = decode(chunk[offset:], final=not chunk)
        offset = max(0, offset - len(chunk))
        if index == 0:
            refuse_wide(text, name)
            # With no line feed in a whole log, carriage returns end lines, not progress bars.
            if len(chunk) < BLOCK_BYTES and "\n" not in text:
                text = text.replace("\r", "\n")
        data = rest + text.encode()
        if end := data.rfind(b"\n") + 1:
            yield Block(number, data[:end], continued)
            number, rest, continued = number + data.count(b"\n"), data[end:], False
        elif len(data) > BLOCK_BYTES:
            yield Block(number, data, continued)
            rest, continued = data[-_OVERLAP:], True
        else:
            rest = data
    if rest:
        yield Block(number, rest, continued)


def _decompressed(stream: IO[bytes], name: str) -> Iterator[bytes]:
    source = io.BufferedReader(_Nameless(stream))
    try:
        if name.endswith(_COMPRESSED_SUFFIXES) and len(source.peek()) < _SIGNATURE_BYTES:
            raise EOFError
        with xopen(source, "rb", threads=0) as log:
            chunk = log.read(BLOCK_BYTES)
            if _ARCHIVE.match(chunk):
                raise NotText(f"{name} is a zip, 7z or tar archive. Unpack it first.")
            while chunk:
                yield chunk
                chunk = log.read(BLOCK_BYTES)
    except UsageError:
        raise
    except EOFError:
        raise UsageError(
            f"{name} is a compressed log that was cut off. Fetch it again, or pipe in what is "
            "left of it, as with `zcat FILE | vhil triage -`."
        ) from None
    except Exception as error:  # Each of xopen's back ends has an error class of its own.
        raise UsageError(f"{name} is damaged ({error}). Fetch it again.") from None


class _Nameless(io.RawIOBase):
    """xopen trusts a name over the content, and a browser may unpack a .gz but keep its name."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
