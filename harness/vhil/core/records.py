"""The stored format: `run.json` and the lines of `results.jsonl`."""

import hashlib
from collections.abc import Iterable
from datetime import datetime, timezone
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel

FORMAT_VERSION = 2
NO_REASON = "no reason was given"


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "known"
    FLAKY = "flaky"
    INFRA = "infra"
    SKIPPED = "skipped"
    NOT_RUN = "not-run"


class Cause(BaseModel):
    """Why a test did not pass. For a skip, `line` is the reason."""

    kind: str
    """One of triage's kinds, or `mismatch`, `assertion`, `hang`, `crash`, `leak`,
    `cannot-attach`, `bad-setup`, `machine`, `lost-node`, `not-run`, `skip` or `xfail`."""
    line: str
    blame: Literal["stack", "machine", "setup", "undetermined"] = "undetermined"
    rank: int | None = None
    operator: str | None = None
    module: str | None = None
    """The first that differs from the reference, as the checkpoint names it."""
    phase: str | None = None
    advice: str = ""
    detail: str = ""
    """The whole failure text, tracebacks included."""

    @property
    def is_set_up(self) -> bool:
        """A hook or a sound set-up was lacking, which is no verdict on the stack."""
        return self.kind in ("cannot-attach", "bad-setup")


class Measurement(BaseModel):
    value: float | None
    """None when it was not a finite number."""
    unit: str = ""
    kind: Literal["error", "memory", "time", "rate"] = "error"
    """`time` and `rate` are timings; only a `rate` is better when higher."""
    limit: float | None = None
    extreme: float | None = None
    """Of all the values under this name, the highest (for a rate, the lowest), if not `value`."""
    noise: float | None = None
    """For the median of repeats: its standard error, as a share of it."""

    def is_worse_than(self, limit: float) -> bool:
        if self.value is None:
            return True
        return self.value < limit if self.kind == "rate" else self.value > limit


class ErrorCurve(BaseModel):
    """Error by token position, or by module, for the prompt on which a comparison failed."""

    label: str
    errors: list[float | None]
    """None where the engine gave no finite number."""
    limits: list[float | None]
    """None where the position was not judged."""
    modules: list[str] = []
    """Their names, in a curve by module."""


class Attempt(BaseModel):
    outcome: Outcome
    seconds: float = 0.0
    cause: Cause | None = None
    logs: list[str] = []
    """Files, relative to the target's folder, the most telling first."""
    log_tail: str | None = None
    """The end of the first, with the secrets hidden that only the run itself knew."""
    devices: list[str] = []
    measurements: dict[str, Measurement] = {}
    node: str = ""
    """In a run on a Ray cluster, the name of one of `RunInfo.nodes`."""


class Result(Attempt):
    """A test's last attempt, or its only one."""

    nodeid: str
    suite: str
    evidence: dict[str, Any] = {}
    curve: ErrorCurve | None = None
    module_curve: ErrorCurve | None = None
    models: list[str] = []
    """Those that the test asked for, each with its role, seed and source."""
    known_issue: str | None = None
    """The link of a listed issue that applies. With `passed`, the listing is out of date."""
    known_from_source: bool = False
    """That listing was read from upstream's source, and had not been seen on a device."""
    quarantined: bool = False
    """The profile excuses any failure of it for now. `known_issue` then says who, and why."""
    exploratory: bool = False
    """It tries new inputs in each run, so its failure is newly found, and may be long-standing."""
    survey: bool = False
    """It is one row of a table, and may skip only until a baseline has seen it pass."""
    rerun: str = ""
    """A shell command, already quoted, that runs this test again."""
    earlier_attempts: list[Attempt] = []


class PlannedTest(BaseModel):
    nodeid: str
    suite: str
    devices: int = 1
    """How many it will lease."""
    group: str = ""
    """Tests of one group may share an engine. Empty for a test that starts none."""


class Shard(BaseModel):
    index: int = 1
    count: int = 1
    plan_hash: str = ""
    """Of the whole plan, before it was split."""
    plan_size: int = 0


class Package(BaseModel):
    version: str
    commit: str | None = None
    path: str | None = None
    """The folder that is imported."""
    edited: bool | None = None
    """Whether its files differ from what was installed or committed. None if nothing says."""
    edits: str | None = None
    """A digest of those differences, which tells two edited copies apart."""


class DeviceRecord(BaseModel):
    uid: str
    name: str
    health: str
    memory_total_mb: int | None = None
    index: int | None = None
    alone: bool = False


class Node(BaseModel):
    """One machine of a Ray cluster, described as `RunInfo` describes a single machine."""

    name: str
    host: str = ""
    python: str = ""
    packages: dict[str, Package] = {}
    devices: list[DeviceRecord] = []
    driver: dict[str, str] = {}
    capabilities: list[str] = []


class Problem(BaseModel):
    """Something wrong with the run as a whole."""

    message: str
    exit_code: int


class UntestedChange(BaseModel):
    file: str
    lines: list[int]
    """As the changed file numbers them."""


class AcceptedChange(BaseModel):
    test: str
    measurement: str
    since: str
    """Runs that started earlier are no longer compared with."""
    reason: str


class RunInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    target: str
    command: list[str] = []
    tier: str = "premerge"
    started: str = ""
    finished: str | None = None
    """UTC, ISO 8601, as `started` is. None while the run goes on, or if it was killed."""
    planned: list[PlannedTest] = []
    """This shard's tests."""
    shard: Shard = Shard()
    required_suites: list[str] = []
    """Those of `needed_suites` that were selected whole, with no argument for pytest."""
    profile_suites: list[str] = []
    """All that the profile requires at this tier, whatever was selected. A folder's has a slash."""
    needed_suites: list[str] = []
    """What `vhil gate --require` asks for: the profile's, or those that `--changed` calls for."""
    suite_tests: dict[str, list[str]] = {}
    """Every test of this tier, in each needed suite that the run took a part of."""
    skipped_files: dict[str, str] = {}
    """Test files that skipped themselves as they were collected, each with its reason."""
    unsettled: list[Result] = []
    """Failures so far of tests that were to go on. One stands if its test gets no result."""
    nothing_affected: str | None = None
    """Why `--changed` selected no test. The one case in which an empty run is good."""
    selection_reasons: list[str] = []
    untested_changes: list[UntestedChange] = []
    """Changed code that no test runs."""
    coverage_judged: list[str] = []
    """The changed files of which a record of coverage could tell that."""
    coverage: bool = False
    """It recorded coverage, which slows it."""
    problems: list[Problem] = []
    host: str = ""
    python: str = ""
    dtype: str = ""
    emulation: str | None = None
    """The name of the device plugin, if that only imitates a device."""
    packages: dict[str, Package] = {}
    """vhil and the stack under test."""
    devices: list[DeviceRecord] = []
    driver: dict[str, str] = {}
    """Whichever of `driver`, `firmware` and `toolkit` apply."""
    capabilities: list[str] = []
    nodes: list[Node] = []
    """In a run on a Ray cluster, those that could take tests. The fields above sum them up."""
    adaptations: dict[str, str] = {}
    warnings: list[str] = []
    measurement_limits: dict[str, float] = {}
    """From the profile, by measurement name: a most, or for a `rate` a least."""
    fail_on_worse: list[str] = []
    """From the profile: the kinds and names of measurements whose lasting change fails the gate."""
    accepted: list[AcceptedChange] = []
    files: dict[str, str] = {}
    """The logs that the run wrote, each with its size and time. The next run removes only these."""


def plan_hash(nodeids: Iterable[str]) -> str:
    plan = "\0".join(sorted(set(nodeids)))
    return hashlib.sha256(plan.encode(errors="replace")).hexdigest()


def in_utc(text: str) -> datetime:
    """Of a date or a time in ISO 8601. Raises `ValueError`."""
    moment = datetime.fromisoformat(text.strip().replace("Z", "+00:00"))
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc)
