"""What a fault is."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Install = Callable[..., Any]


@dataclass(frozen=True)
class Fault:
    install: Install
    mechanism: str
    test: str
    cause: str
    size: float | None
    simulated: bool
    needs: tuple[str, ...]
    lacks: tuple[str, ...]
    dtypes: tuple[str, ...]
    edits: str | None
    hangs: bool
    nightly: bool
    file: Path = Path()
    """The `faults.py` that it was found in."""

    @property
    def name(self) -> str:
        return self.install.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.install) or "").split())

    @property
    def suite(self) -> str:
        return self.file.parent.name

    @property
    def argument(self) -> str:
        """What selects its test on a command line, in any folder."""
        path, separator, test = self.test.partition("::")
        return f"{os.path.normpath(self.file.parent / path)}{separator}{test}"


def fault(
    mechanism: str,
    test: str,
    cause: str,
    *,
    size: float | None = None,
    simulated: bool = False,
    needs: tuple[str, ...] = (),
    lacks: tuple[str, ...] = (),
    dtypes: tuple[str, ...] = (),
    edits: str | None = None,
    hangs: bool = False,
    nightly: bool = False,
) -> Callable[[Install], Fault]:
    """Makes a fault of a function that is called at the start of every Python process.

    `test` is relative to the suite's folder, and `cause` is a pattern for its `kind: line`.
    """
    traits = size, simulated, needs, lacks, dtypes, edits, hangs, nightly
    return lambda install: Fault(install, mechanism, test, cause, *traits)
