"""The logs that a report quotes and links."""

import os
from pathlib import Path

from vhil.core.records import Attempt, Result
from vhil.core.secrets import redact
from vhil.core.text import printable

_MOST_KEPT = 16_000
_MARGIN = 8_000
_CUT = "[... cut ...]\n"


def attempts(result: Result) -> list[Attempt]:
    return [*result.earlier_attempts, result]


def present(attempt: Attempt, target_dir: Path) -> list[str]:
    """Those of an attempt's logs that are files inside the target's folder."""
    return [log for log in attempt.logs if _is_inside(log, target_dir)]


def tail(attempt: Attempt, target_dir: Path, most: int = _MOST_KEPT) -> str:
    """The end of its most telling log."""
    if attempt.log_tail is not None:
        text = attempt.log_tail
    elif logs := present(attempt, target_dir):
        text = _read_end(target_dir / logs[0], most)
    else:
        return ""
    return text if len(text) <= most else _CUT + text[len(_CUT) - most :]


def _read_end(path: Path, most: int) -> str:
    """With more than is shown, so that the cut cannot leave half a secret."""
    try:
        with path.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - most - _MARGIN))
            text = redact(printable(log.read(most + _MARGIN).decode(errors="replace")))
    except OSError as error:
        return f"[cannot read this log: {error.strerror}]"
    return _CUT + text[len(_CUT) - most :] if start else text


def _is_inside(log: str, target_dir: Path) -> bool:
    if log.startswith("/") or ".." in log.split("/"):
        return False
    try:
        path = (target_dir / log).resolve()
        return path.is_relative_to(target_dir.resolve()) and path.is_file()
    except (OSError, ValueError, RuntimeError):
        return False
