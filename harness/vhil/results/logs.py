"""The logs that a report quotes and links."""

import os
from pathlib import Path

from vhil.results.records import Attempt, Result
from vhil.results.text import printable


def attempts(result: Result) -> list[Attempt]:
    return [*result.earlier_attempts, result]


def present(attempt: Attempt, target_dir: Path) -> list[str]:
    """Those of an attempt's logs that are files inside the target's folder."""
    return [log for log in attempt.logs if _is_inside(log, target_dir)]


def tail(path: Path, most: int) -> str:
    try:
        with path.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - most))
            text = log.read(most).decode(errors="replace")
    except OSError as error:
        return f"[cannot read this log: {error.strerror}]"
    return printable(f"[... {start:,} bytes cut ...]\n{text}" if start else text)


def _is_inside(log: str, target_dir: Path) -> bool:
    if log.startswith("/") or ".." in log.split("/"):
        return False
    try:
        path = (target_dir / log).resolve()
        return path.is_relative_to(target_dir.resolve()) and path.is_file()
    except (OSError, ValueError, RuntimeError):
        return False
