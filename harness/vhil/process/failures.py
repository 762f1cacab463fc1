"""The ways in which a child fails."""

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


class ChildHung(ChildFailure):
    """Holds every process's stack."""


class ChildFlooded(ChildFailure):
    """Its log outgrew the limit."""
