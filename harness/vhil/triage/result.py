"""What triage concludes about a log."""

from dataclasses import dataclass
from typing import Literal

Blame = Literal["stack", "machine", "setup", "undetermined"]


@dataclass(frozen=True)
class Triage:
    failed: bool = False
    kind: str = "none"
    line: str | None = None
    """The log's own line that states the cause, less colours and control characters."""
    line_number: int | None = None
    rank: int | None = None
    operator: str | None = None
    phase: str | None = None
    blame: Blame = "undetermined"
    advice: str = ""
    asynchronous: bool = False
    """A device reported the error late, so the traceback may point at innocent code."""
    message: str = ""
    """`line` without its process, time and level prefixes."""
    file: str | None = None
    ranks: tuple[int, ...] = ()
    """Every rank that reported the same error."""
    context: tuple[tuple[int, str], ...] = ()
    """The cause and its neighbours from the same process, each with its line number."""
