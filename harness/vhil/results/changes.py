"""What a comparison with earlier nights finds, as data and as sentences."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from vhil.core.records import Outcome
from vhil.core.text import count, quantity

Kind = Literal[
    "newly-failing", "newly-found", "worse", "still-failing", "flaky", "gone", "fixed", "better"
]
Differences = dict[str, tuple[str, str]]
"""Before and after, by the name of a package or a part of the machine."""


@dataclass
class Change:
    """An entry of `changes` in `verdict.json`. docs/history.md describes each field."""

    target: str
    test: str
    kind: Kind
    since: str
    last_good: str | None
    measurement: str | None = None
    new: bool = True
    runs: int = 1
    differences: Differences = field(default_factory=dict)
    bisect: list[str] = field(default_factory=list)
    before: float | None = None
    after: float | None = None
    unit: str | None = None
    gradual: bool = False
    failure_rate: float | None = None
    quarantined: bool = False

    @property
    def is_worse(self) -> bool:
        return self.kind not in ("fixed", "better", "gone")

    @property
    def factor(self) -> float:
        """How many times larger or smaller a measurement became."""
        low, high = sorted([self.before or 1, self.after or 1])
        return high / low

    @property
    def what(self) -> str:
        if self.measurement is not None:
            verb = "drifted" if self.gradual else "went"
            sizes = f"from {quantity(self.before)} to {quantity(self.after, self.unit or '')}"
            return f"{self.kind}: {self.measurement} {verb} {sizes}"
        words = self.kind.replace("-", " ") + ", in quarantine" * self.quarantined
        if self.failure_rate is None:
            return words
        failures = round(self.failure_rate * self.runs)
        return f"{words}: {failures} of {count(self.runs, 'run')} failed ({self.failure_rate:.0%})"

    @property
    def when(self) -> str:
        before = f"; the run before was {moment(self.last_good)}" if self.last_good else ""
        return f"since {moment(self.since)}{before}"

    @property
    def summary(self) -> str:
        return f"{self.target}: {self.what} in {self.test}, {self.when}"

    def as_json(self) -> dict[str, Any]:
        differences = {name: {"before": a, "after": b} for name, (a, b) in self.differences.items()}
        return asdict(self) | {"differences": differences, "summary": self.summary}


@dataclass
class Trend:
    """One measurement of one test, over the runs that are alike."""

    test: str
    name: str
    unit: str
    started: list[str]
    stacks: list[dict[str, str]]
    values: list[float | None]
    changes: list[Change]


@dataclass
class Comparison:
    target: str
    changes: list[Change] = field(default_factory=list)
    stack: Differences = field(default_factory=dict)
    """Against the night before."""
    caveats: list[str] = field(default_factory=list)
    nights: list[str] = field(default_factory=list)
    """When each of the latest began, this one last. Empty if no baseline has results."""
    outcomes: dict[str, list[Outcome | None]] = field(default_factory=dict)
    """On those nights, for the tests most worth showing."""
    trends: list[Trend] = field(default_factory=list)
    """Those that changed, and then some that did not."""
    needed: set[str] = field(default_factory=set)
    """The baselines' folders without which a change would be forgotten."""


def differences(before: dict[str, str], after: dict[str, str]) -> Differences:
    return {
        name: (before.get(name, "absent"), after.get(name, "absent"))
        for name in before | after
        if after and before.get(name) != after.get(name)
    }


def moment(started: str) -> str:
    return started[:16].replace("T", " ")


def went(stack: Differences) -> list[str]:
    lines = (f"{name} went from {old} to {new}" for name, (old, new) in stack.items())
    return [re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28}\b", r"\1", line) for line in lines]


def together(changes: Sequence[Change]) -> list[list[Change]]:
    """Those of one kind that began in the same run, which most often have one cause."""
    groups: dict[tuple[object, ...], list[Change]] = {}
    for change in changes:
        groups.setdefault((change.kind, change.since, change.last_good), []).append(change)
    return list(groups.values())


def remarks(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """All that there is to say beside the changes."""
    for each in comparisons:
        lines = [*went(each.stack), *each.caveats]
        for line in lines or ["nothing changed"] * (not each.changes):
            yield f"{each.target}: {line}"
