"""Splits a log's line into who wrote it, at what level, and what it says."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum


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


_LONGEST = 4000
# Colours also turn up with the escape byte lost, or spelt out by a pager or syslog.
_ESCAPES = re.compile(
    r"\x1b[\]_][^\x07\x1b]{0,200}(?:\x07|\x1b\\)|(?:\x1b|\^\[|#033|␛|\ufffd)\[[0-9;?]{0,20}[A-Za-z]"
    r"|\[\d{1,2}(?:;\d{1,3}){0,4}m|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\u200b]"
)
_TAG = r"\([A-Za-z][\w .:=-]{0,80}? pid=\d+(?:, ip=[^)\s]{1,50})?\)"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9}){0,2}(?:Z| ?[+-]\d\d:?\d\d)?"
_DATE = r"(?:(?:\d{4}[-/])?\d\d[-/]\d\d|[A-Z][a-z]{2} [ \d]?\d)"
_LEVEL = r"DEBUG|INFO|NOTICE|WARNING|WARN|ERROR|CRITICAL|FATAL"
_PREFIXES = (
    rf"(?P<process>{_TAG}|\((?:pid=\d+|raylet|gcs_server|autoscaler)[^)]{{0,60}}\)"
    r"|\[(?:rank|default) ?\d+\]:?|\[\d+,\d+\]<std(?:out|err)>:|\[pod/[^\]]{1,200}\])",
    rf"(?P<level>{_LEVEL})(?::[\w.]{{1,80}}:(?!\d\d:)|:|\b(?![.=_'\"]))",
    rf"\[ ?(?P<boxed>{_LEVEL}) *\]:?",
    rf"\[?(?P<letter>[IWEF])\d{{3,4}} {_CLOCK}[^\]]{{0,200}}\]",
    rf"\[{_DATE}[ T]{_CLOCK}:? (?P<stamped>[DIWECF]|{_LEVEL})\b[^\]]{{0,80}}\]",
    r"\S{1,100}:\d+:\d+ \[\d+\] (?:\S{1,100}:\d+ )?[A-Z]{2,8} (?P<library>INFO|WARN)",
    rf"(?:{_DATE}[ T_-])?{_CLOCK}:?",
    r"\[(?![Ee]rr(?:or|no)|PID: )[^\[\]]{1,100}\]:?",
    r"[\w./-]{1,100}\.(?:py|cc|cpp):\d+(?:\]|:| --)",
    r"(?:[-|>]{1,2}|\d\d[OE]\+?|std(?:out|err) \||[a-z][\w.-]{0,60}[-_]\d{1,3} +\|)(?= |$)|\^C",
    r"[\w.]{1,100}:[\w<>]{1,60}:\d+(?= [-|] )",
    rf"[\w.]{{1,60}}(?= - (?:{_LEVEL}) -)",
)
_PREFIX = re.compile(rf"[ \t]*(?:{'|'.join(_PREFIXES)})")
# What a container runner, a cluster launcher or CI puts first on every line.
_RUNNER = re.compile(
    r"(?P<name>[a-z][\w.-]{0,60} +\|| {0,3}\d{1,4}:|[a-z\d][\w.-]{0,40}\d:)(?= |$)"
    r"|##\[\w+\]"
    rf"|{_DATE} {_CLOCK} \S{{1,60}} [\w.-]{{1,40}}\[\d+\]:"
    r"|[^\t]{1,99}\t[^\t]{1,99}\t(?=\d{4}-)"
    rf"|\S{{20,40}} std(?:out|err) [FP]"
)
_GLUED = re.compile(rf"{_TAG}|\[rank\d+\]:|(?:ERROR|WARNING|INFO) \d\d-\d\d \d\d:\d\d:\d\d")
_LEVELS = {"D": Level.INFO, "I": Level.INFO, "N": Level.INFO, "W": Level.WARNING}


def parse(number: int, raw: str) -> Iterator[Line]:
    """One line of a file may hold several: progress bars redraw, and writers collide."""
    for piece in _unwrap(raw).split("\r"):
        text = _ESCAPES.sub("", piece).replace("\xa0", " ").rstrip()
        while text:
            line, text = _first_line(number, text)
            if line.body.strip("^~"):
                yield line


def _unwrap(raw: str) -> str:
    """The text of a container's JSON log record."""
    if raw.startswith('{"log":"'):
        try:
            return str(json.loads(raw)["log"]).replace("\n", "\r")
        except (ValueError, RecursionError):
            pass
    return raw


def _first_line(number: int, text: str) -> tuple[Line, str]:
    runner = _RUNNER.match(text)
    end, level = (runner.end() if runner else 0), Level.NONE
    process = (runner and runner["name"]) or ""
    while end < _LONGEST and (prefix := _PREFIX.match(text, end)):
        end = prefix.end()
        if prefix.lastgroup == "process":
            process += prefix["process"].rstrip(":")
        elif prefix.lastgroup:
            level = _LEVELS.get(prefix[prefix.lastgroup][0], Level.ERROR)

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
