"""Reads any number of nights, and keeps of each result only what a comparison needs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from typing_extensions import NotRequired, TypedDict

from vhil.core.records import FORMAT_VERSION, Cause, Outcome, Result, RunInfo, in_utc
from vhil.core.secrets import redact, redact_data
from vhil.results.digest import machine_facts
from vhil.results.folder import RESULTS, read_info, read_lines
from vhil.results.merge import RAN, Target

_LONGEST_NIGHT = timedelta(hours=12)
_SEED = re.compile(r"seed \d+")


class _Value(TypedDict):
    value: float | None
    unit: NotRequired[str]
    kind: NotRequired[str]


class _Cause(TypedDict):
    kind: str


class _Evidence(TypedDict, total=False):
    engine: Any


class _Line(TypedDict):
    """Whole results take five times as long to read, and a history has hundreds of thousands."""

    nodeid: str
    suite: str
    outcome: Outcome
    cause: NotRequired[_Cause | None]
    measurements: NotRequired[dict[str, _Value]]
    models: NotRequired[tuple[str, ...]]
    evidence: NotRequired[_Evidence]
    node: NotRequired[str]
    survey: NotRequired[bool]
    quarantined: NotRequired[bool]


_LINE = TypeAdapter(_Line)
Key = tuple[str, str, str]
"""A measurement's name, unit and kind."""


@dataclass(eq=False)
class Run:
    folder: Path
    info: RunInfo
    """Without its lists of tests."""
    stack: dict[str, str]
    began: datetime
    night: int = 0


class Seen(NamedTuple):
    """One test in one run that judged it. A failure in quarantine is a failure here."""

    run: Run
    outcome: Outcome
    suite: str
    survey: bool
    platform: str
    """The kinds of device, and the dtype."""
    models: frozenset[str]
    engine: str
    """Whether it was new, shared or stock, and slowed by coverage."""
    values: dict[Key, float | None]


@dataclass
class History:
    """One target's runs, the oldest first."""

    runs: list[Run] = field(default_factory=list)
    tests: dict[str, list[Seen]] = field(default_factory=dict)

    def add(self, run: Run, tests: Sequence[tuple[str, Seen]]) -> None:
        """Shards of one night have no test in common."""
        if not tests:
            return
        if self.runs:
            run.night = self.runs[-1].night
            first = next(each for each in self.runs if each.night == run.night)
            earlier = (self.tests[nodeid][-1] for nodeid, _ in tests if nodeid in self.tests)
            is_again = any(seen.run.night == first.night for seen in earlier)
            run.night += is_again or run.began - first.began > _LONGEST_NIGHT
        self.runs.append(run)
        for nodeid, seen in tests:
            self.tests.setdefault(nodeid, []).append(seen)

    @property
    def last_night(self) -> list[Run]:
        return [run for run in self.runs if run.night == self.runs[-1].night]


def read_history(folders: Iterable[Path], now: Sequence[Target] = ()) -> dict[str, History]:
    """By target. A copy of a run counts once, and what began after `now` is not its past."""
    by_target: dict[str, list[Run]] = {}
    for folder in folders:
        run = _run(folder, read_info(folder))
        by_target.setdefault(run.info.target, []).append(run)
    for target in now:
        tonight = [_run(each.folder, each.info) for each in target.runs + target.replaced]
        runs, latest = by_target.get(target.name, []), max(run.began for run in tonight)
        past = [r for r in runs if r.began <= latest and not any(_is_copy(r, t) for t in tonight)]
        by_target[target.name] = past or runs
    histories: dict[str, History] = {}
    for name, runs in by_target.items():
        history = histories[name] = History()
        for run in sorted(runs, key=lambda run: run.began):
            if not any(_is_copy(run, other) for other in history.runs):
                lines, _ = read_lines(run.folder / RESULTS, _LINE.validate_json)
                lines += [_line(result) for result in run.info.unsettled]
                history.add(run, _seen_in(run, lines))
    return histories


def as_night(target: Target, night: int) -> dict[str, Seen]:
    """The runs that are being judged, whose results are merged already."""
    ran_in = {result.nodeid: each.folder for each in target.runs for result in each.results}
    runs = {each.folder: _run(each.folder, each.info) for each in target.runs}
    lines: dict[Path, list[_Line]] = {folder: [] for folder in runs}
    for result in target.results:
        lines[ran_in.get(result.nodeid, target.runs[-1].folder)].append(_line(result))
    for run in runs.values():
        run.night = night
    return dict(pair for folder, run in runs.items() for pair in _seen_in(run, lines[folder]))


def _run(folder: Path, info: RunInfo) -> Run:
    info = info.model_copy(update={"planned": [], "suite_tests": {}, "files": {}})
    if info.format_version < FORMAT_VERSION:  # An earlier release hid secrets in fewer fields.
        info = RunInfo.model_validate(redact_data(info.model_dump(mode="json")))
    try:
        began = in_utc(info.started)
    except (ValueError, OverflowError):
        began = datetime.fromtimestamp(0, timezone.utc)
    return Run(folder, info, {k: v for k, v in machine_facts(info).items() if v}, began)


def _is_copy(run: Run, other: Run) -> bool:
    files = [each.folder / RESULTS for each in (run, other)]
    is_alike = run.began == other.began and run.info == other.info and all(map(Path.exists, files))
    return is_alike and files[0].read_bytes() == files[1].read_bytes()


def _line(result: Result) -> _Line:
    return _LINE.validate_python(result.model_dump(include={*_Line.__annotations__}))


def _seen_in(run: Run, lines: Iterable[_Line]) -> list[tuple[str, Seen]]:
    info, seen = run.info, []
    machines = {"": info.devices or [], **{node.name: node.devices for node in info.nodes}}
    platforms = {
        name: str(
            [sorted({each.name for each in devices}) or info.host, info.dtype, info.emulation]
        )
        for name, devices in machines.items()
    }
    is_redacted = info.format_version >= FORMAT_VERSION
    for line in lines:
        outcome, cause = line["outcome"], line.get("cause")
        if outcome not in RAN or (
            outcome is Outcome.FAILED and cause and _is_set_up(cause["kind"])
        ):
            continue
        if outcome is Outcome.KNOWN and line.get("quarantined"):
            outcome = Outcome.FAILED
        values = {
            _key(name, each.get("unit", ""), each.get("kind", "error")): each["value"]
            for name, each in line.get("measurements", {}).items()
        }
        one = Seen(
            run,
            outcome,
            line["suite"],
            line.get("survey", False),
            platforms.get(line.get("node", ""), platforms[""]),
            _without_seeds(line.get("models", ())),
            str(line.get("evidence", {}).get("engine", "")) + " with coverage" * info.coverage,
            values,
        )
        seen.append((line["nodeid"] if is_redacted else _redacted(line["nodeid"]), one))
    return seen


_redacted = cache(redact)


@cache
def _key(name: str, unit: str, kind: str) -> Key:
    """One object for all nights."""
    return name, unit, kind


@cache
def _is_set_up(kind: str) -> bool:
    return Cause(kind=kind, line="").is_set_up


@cache
def _without_seeds(models: tuple[str, ...]) -> frozenset[str]:
    return frozenset(_SEED.sub("", model) for model in models)
