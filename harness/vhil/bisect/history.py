"""What the search needs of the points that it looks through: commits, or releases."""

from collections.abc import Set
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Protocol

from vhil.core.records import Package


class Unusable(Exception):
    """This point cannot be checked out, built or installed, which says nothing of its health."""


@dataclass(frozen=True)
class Stack:
    """How to run vhil on one point."""

    python: Path
    variables: dict[str, str]
    identity: str
    """The commit or version that a run must then find."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Packages that cannot be installed beside this point, each with the reason."""


@dataclass(frozen=True)
class Span:
    """Where the change lies: after every point known to be old, and up to the first new one."""

    suspects: tuple[str, ...]
    """In order, with that new point."""
    before: tuple[str, ...]
    """The old points that the suspects directly follow."""

    def amid_the_untried(self, new: str, skipped: Set[str]) -> str:
        """The middle of the longest stretch with no skip, since broken points come in runs."""
        groups = groupby(self.suspects, lambda point: point == new or point in skipped)
        longest = max((list(group) for tried, group in groups if not tried), key=len)
        return longest[len(longest) // 2]


class History(Protocol):
    package: str
    module: str
    noun: str
    good: str
    bad: str

    def start(self) -> str:
        """The older end, or where the ends' branches part."""

    def span(self, old: Set[str], new: str) -> Span: ...

    def choose(self, span: Span, new: str, skipped: Set[str]) -> str:
        """One of the suspects, neither `new` nor skipped. There is such a one."""

    def transplant(self, point: str, onto: str) -> str | None:
        """A new point that has that one's change alone, if such can be made."""

    def prepare(self, point: str, folder: Path) -> Stack:
        """Raises `Unusable`. Logs go into `folder`."""

    def identify(self, package: Package) -> str | None:
        """Which point a run tested, to compare with `Stack.identity`."""

    def label(self, point: str) -> str: ...

    def describe(self, point: str) -> str:
        """Lines of plain text for the report, if there is more to say than the label."""
