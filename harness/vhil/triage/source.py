"""Turns a log, however it was saved, into blocks of whole UTF-8 lines."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from vhil.core.errors import UsageError

BLOCK_BYTES = 32 * 1024
# A line longer than a block is cut, and the pieces overlap so that no message is lost at a cut.
_OVERLAP = 512
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ARCHIVES = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
_LOG_SUFFIXES = {".log", ".out", ".err", ".txt", ".gz", ".bz2", ".xz"}
_OTHER_SUFFIXES = {
    ".py",
    ".sh",
    ".md",
    ".html",
    ".xml",
    ".json",
    ".jsonl",
    ".toml",
    ".yaml",
    ".yml",
}


class Block(NamedTuple):
    first_line: int
    data: bytes
    continued: bool
    """It begins inside a line that an earlier block began."""


def logs_in(folder: Path) -> list[Path]:
    paths = sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names)
    if logs := [path for path in paths if path.is_file() and _is_log(path)]:
        return logs
    raise UsageError(f"found no log in {folder}. Name a log file, or a folder that holds one.")


def _is_log(path: Path) -> bool:
    if path.suffix in _OTHER_SUFFIXES or ".tar" in path.suffixes:
        return False
    if path.suffix in _LOG_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            head = file.read(1024)
    except OSError:
        return False
    return b"\0" not in head or _wide_encoding(head) is not None


def read_blocks(stream: IO[bytes], name: str, offset: int = 0) -> Iterator[Block]:
    """Line numbers count from the top of the log, whatever the `offset`."""
    chunks = _chunks(stream, name)
    chunk = next(chunks, b"")
    encoding = _wide_encoding(chunk)
    decode = codecs.getincrementaldecoder(encoding)("replace").decode if encoding else None
    # With no line feed in a whole log, carriage returns are its line ends, not progress bars.
    if len(chunk) < BLOCK_BYTES and b"\n" not in chunk:
        chunk = chunk.replace(b"\r", b"\n")

    number, rest, continued = 1, b"", False
    while chunk:
        skipped, chunk = chunk[:offset], chunk[offset:]
        offset -= len(skipped)
        if decode:
            skipped, chunk = decode(skipped).encode(), decode(chunk).encode()
        number += skipped.count(b"\n")
        data = rest + chunk
        if end := data.rfind(b"\n") + 1:
            yield Block(number, data[:end], continued)
            number, rest, continued = number + data.count(b"\n"), data[end:], False
        elif len(data) > BLOCK_BYTES:
            yield Block(number, data, continued)
            rest, continued = data[-_OVERLAP:], True
        else:
            rest = data
        chunk = next(chunks, b"")
    if rest:
        yield Block(number, rest, continued)


def _chunks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    head = stream.read(8)
    stream = io.BufferedReader(_Rewound(head, stream))
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            stream = decompress(stream)
    for index, chunk in enumerate(_filled(_salvage(stream, name))):
        if index == 0 and (
            chunk.startswith(_ARCHIVES) or chunk[257:263] in (b"ustar\0", b"ustar ")
        ):
            raise UsageError(f"{name} is an archive. Unpack it, then name the log or its folder.")
        yield chunk


def _salvage(stream: Any, name: str) -> Iterator[bytes]:
    """Keeps what can be read of a compressed log that was cut off."""
    empty = True
    try:
        while piece := stream.read1(BLOCK_BYTES):
            empty = False
            yield piece
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        if empty or not isinstance(error, EOFError):
            raise UsageError(f"{name} is damaged ({error}). Fetch it again.") from None


def _filled(pieces: Iterable[bytes]) -> Iterator[bytes]:
    chunk = b""
    for piece in pieces:
        chunk += piece
        if len(chunk) >= BLOCK_BYTES:
            yield chunk
            chunk = b""
    if chunk:
        yield chunk


class _Rewound(io.RawIOBase):
    """Puts back the bytes that were read to tell the format, as a pipe cannot seek."""

    def __init__(self, head: bytes, stream: IO[bytes]) -> None:
        self._head, self._stream = head, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._head = self._head + self._stream.read(len(buffer) - len(self._head)), b""
        buffer[: len(data)] = data
        return len(data)


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    sample = head[:1024]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
