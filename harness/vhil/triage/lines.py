"""Splits a log's line into who wrote it, at what level, and what it says."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from vhil.triage.forms import form


class Level(IntEnum):
    NONE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str
    body: str
    """`text` less its prefixes."""
    process: str
    level: Level
    indent: int

    @property
    def prefix(self) -> str:
        return self.text[: len(self.text) - len(self.body)]


_LONGEST, _SAMPLE, _MOST_SHAPES = 4000, 100, 32
_ESCAPES, _RUNNER, _GLUED = form("escapes"), form("runners"), form("starts")
_PREFIX, _START = form("prefixes", after=r"[ \t]*"), form("starts", "other_starts")
_LEVELS = (Level.INFO, form("info_levels")), (Level.WARNING, form("warning_levels"))
_LEVEL, _TEXT = form("level_keys"), form("text_keys")


def parse(number: int, raw: str, margin: re.Pattern[str] = _RUNNER) -> Iterator[Line]:
    """One line of a file may hold several: progress bars redraw, and writers collide."""
    for text in _pieces(raw):
        while text:
            line, text = _first_line(number, text, margin)
            if line.body.strip("^~"):
                yield line


def margin_of(raws: Sequence[str]) -> re.Pattern[str]:
    """What a viewer put before each line, learnt from what precedes the stack's own prefixes."""
    texts = [text for raw in raws[:_SAMPLE] for text in _pieces(raw)[:1] if text]
    starts = [found for text in texts if (found := _START.search(text, 0, 400))]
    heads = [(s, _first_line(0, s.string[: s.start()] + "x", _RUNNER)[0]) for s in starts]
    # A launcher's labels repeat, and line numbers do not.
    numbered = len({head.process for _, head in heads}) == len(heads)
    shapes = {
        _shape(head.text[:-1])
        for start, head in heads
        if head.body != "x"
        or head.indent > 1
        or (numbered and head.process.strip(" :").isdigit())
        or (head.level and not start["header"])
    }
    margin = re.compile("|".join(sorted(shapes, key=len, reverse=True)[:_MOST_SHAPES]))
    fits = shapes and sum(bool(margin.match(text)) for text in texts) > 0.7 * len(texts)
    return margin if fits else _RUNNER


def _shape(head: str) -> str:
    words = (re.sub(r"\d+", r"\\d+", re.escape(word)) for word in head.split())
    # Only the viewer's own padding goes, since a traceback's indents mean something.
    padding = rf"\s{{0,{len(head) - len(head.rstrip())}}}"
    return (r"\s*" if head.strip() else "") + r"\s+".join(words) + padding


def _pieces(raw: str) -> list[str]:
    if raw.startswith('{"'):
        with suppress(ValueError, RecursionError):
            record = json.loads(raw).items()
            level = "".join(f"{value} ".upper() for key, value in record if _LEVEL.fullmatch(key))
            text = "\n".join(str(value) for key, value in record if _TEXT.fullmatch(key))
            raw = "\r".join(level + part for part in text.split("\n")) if text else raw
    return [_ESCAPES.sub("", piece).replace("\xa0", " ").rstrip() for piece in raw.split("\r")]


def _first_line(number: int, text: str, margin: re.Pattern[str]) -> tuple[Line, str]:
    runner = margin.match(text)
    end, level = (runner.end() if runner else 0), Level.NONE
    process = (runner and runner.groupdict().get("name")) or ""
    while end < _LONGEST and (prefix := _PREFIX.match(text, end)):
        end = prefix.end()
        if prefix.lastgroup == "process":
            process += prefix["process"].rstrip(":")
        elif prefix.lastgroup:
            word = prefix[prefix.lastgroup]
            level = next((known for known, words in _LEVELS if words.match(word)), Level.ERROR)

    stop = min(len(text), end + _LONGEST)
    if level is Level.INFO and "rompt" in text:
        rest = ""  # A logged prompt can quote anything, another log included.
    elif glued := _GLUED.search(text, end + 1, stop):
        stop, rest = glued.start(), text[glued.start() :]
    else:
        rest = text[stop - 200 :] if stop < len(text) and level in (Level.NONE, Level.ERROR) else ""
    own = text[:stop].rstrip()
    body = own[end:].lstrip()
    return Line(number, own, body, process, level, len(own) - end - len(body)), rest
