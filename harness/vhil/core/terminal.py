"""The one way out to a terminal or a CI service's log."""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from vhil.core.secrets import redact_data, redact_values
from vhil.core.text import printable

# GitHub, Azure and TeamCity obey these anywhere in a line.
_INLINE_COMMAND = re.compile(r"##(?=(?:vso|teamcity)?\[)")
# GitHub's and Buildkite's, which begin a line. GitLab's need a control character.
_LINE_COMMAND = re.compile(r"^(?=[^\S\n]*::|(?:---|\+\+\+|~~~|\^\^\^)\s)", re.MULTILINE)


def defused(text: str) -> str:
    """Holds no secret, and nothing that a CI service would obey."""
    return _LINE_COMMAND.sub("| ", _INLINE_COMMAND.sub("## ", redact_values(text)))


def as_text(text: str) -> str:
    return defused(printable(text))


def print_json(value: Any) -> None:
    text = _INLINE_COMMAND.sub(r"#\\u0023", json.dumps(redact_data(value), indent=2))
    # Redacting it again as text could break its syntax.
    getattr(sys.stdout, "send", sys.stdout.write)(f"{text}\n")


class _StatusLine:
    """A terminal's last line, which any other output goes above."""

    def __init__(self) -> None:
        self._shown = ""
        self.is_mid_line = False

    def show(self, text: str) -> None:
        text = as_text(text)[: shutil.get_terminal_size().columns - 1] * (not self.is_mid_line)
        if text != self._shown:
            with contextlib.suppress(OSError):
                os.write(1, f"\r\x1b[K{text}".encode())
            self._shown = text


status_line = _StatusLine()


class _Screen:
    """Writes whole lines. If nobody reads them, the command still ends with its true exit code."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._begun: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        lines, newline, rest = text.rpartition("\n")
        if newline:
            self._begun.append(lines + newline)
            self.flush()
        self._begun.append(rest)
        return len(text)

    def flush(self) -> None:
        text, self._begun = as_text("".join(self._begun)), []
        self.send(text)

    def send(self, text: str) -> None:
        if not (stream := self._stream):
            return
        if text:
            status_line.show("")
            status_line.is_mid_line = not text.endswith("\n")
        try:
            encoding = stream.encoding or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError:
            # Or Python would try again as it exits, and change the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def screened() -> Iterator[None]:
    # A closed descriptor's number would go to the next file opened, and output into that file.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    out: Any = _Screen(sys.stdout)
    err: Any = _Screen(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()
