"""The ways in which a child fails."""

import traceback
from pathlib import Path


class ChildFailure(Exception):
    def __init__(self, summary: str, log: Path, detail: str = "") -> None:
        super().__init__(f"{summary}\n\n{detail}".rstrip())
        self.summary = summary
        self.log = log


class ChildRaised(ChildFailure):
    """Holds the child's own traceback."""


class ChildCrashed(ChildFailure):
    """The child, or one of its workers, died."""

    def __init__(self, summary: str, log: Path, exit_code: int | None = None) -> None:
        super().__init__(summary, log)
        self.signalled = exit_code is not None and exit_code < 0


class ChildHung(ChildFailure):
    """Holds every process's stack."""


class ChildFlooded(ChildFailure):
    """Its log outgrew the limit."""


def message_of(error: BaseException) -> str:
    try:
        return str(error).strip()
    except Exception:
        return ""


def summarise(error: BaseException) -> str:
    """Its type and message. The line that raised it stands in for a message that is missing."""
    frames = traceback.extract_tb(error.__traceback__)
    message = message_of(error) or (frames[-1].line if frames else "")
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
