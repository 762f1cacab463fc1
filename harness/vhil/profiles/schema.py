"""What a target profile may hold."""

import posixpath
import re
import signal
from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    model_validator,
)

from vhil.core.device_plugin import CAPABILITIES
from vhil.core.locations import suite_names
from vhil.core.packages import NAMES as PACKAGES
from vhil.core.records import Package, in_utc
from vhil.core.spelling import suggest
from vhil.core.text import matches_stars

PATTERN_SECONDS = 0.5

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]


def _capability(name: str) -> str:
    if name not in CAPABILITIES:
        raise ValueError(f"no capability is named {name!r}. {suggest(name, CAPABILITIES)}")
    return name


def _suite(name: str) -> str:
    """A folder's name always has a slash, so it is never a built-in suite's."""
    if "/" in name or name in (".", ".."):
        path = posixpath.normpath(name)
        if path in (".", ".."):
            return f"{path}/"
        return path if path.startswith(("/", "../", "~/")) else f"./{path}"
    if name not in suite_names():
        raise ValueError(
            f"no built-in suite is named {name!r}. For a folder, write './{name}'. "
            + suggest(name, suite_names())
        )
    return name


def _package(name: str) -> str:
    if name.replace("-", "_") not in PACKAGES:
        raise ValueError(f"vhil records no package named {name!r}. {suggest(name, PACKAGES)}")
    return name.replace("-", "_")


def _variables(environment: dict[str, str]) -> dict[str, str]:
    for name, value in environment.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set as an environment variable")
    return environment


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _version_range(text: str) -> str:
    SpecifierSet(text)
    return text


def _one_test(nodeid: str) -> str:
    if "::" not in nodeid or "*" in nodeid.partition("[")[0] or nodeid.endswith(("*", "*]")):
        raise ValueError("give one test's whole id, as `vhil run -- --collect-only -q` shows it")
    return nodeid


def _moment(value: object) -> datetime:
    """A date or a time, in quotes or not. One with no zone is in UTC."""
    try:
        return in_utc(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a date, such as 2027-01-31") from None


Day = Annotated[date, BeforeValidator(lambda value: _moment(value).date())]
Capability = Annotated[str, AfterValidator(_capability)]
Suite = Annotated[str, AfterValidator(_suite)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, protected_namespaces=())


class Requires(Section):
    suites: list[Suite] = []
    nightly_suites: list[Suite] = []
    capabilities: list[Capability] = []
    devices: Count = 1

    def suites_at(self, tier: str) -> list[str]:
        return list(dict.fromkeys(self.suites + self.nightly_suites * (tier == "nightly")))


class Limits(Section):
    start_seconds: Seconds = 600
    call_seconds: Seconds = 300
    lease_seconds: Seconds = 1800
    explore_seconds: Seconds = 600
    shrink_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 30
    log_mb: Count = 256
    kv_cache_mb: Count = 256
    capture_mb: Count = 2048


class ModelSource(Section):
    hub: Text | None = None
    path: Text | None = None
    layers: Count | None = None
    """Keep only the config, cut to this many layers, and draw random weights."""
    shrink: bool = False
    """Keep only the config, make it narrow and shallow, and draw random weights."""

    @model_validator(mode="after")
    def _one_source(self) -> "ModelSource":
        if (self.hub is None) == (self.path is None):
            raise ValueError("give either `hub` or `path`")
        if self.layers and self.shrink:
            raise ValueError("give either `layers` or `shrink`")
        return self

    @property
    def is_random(self) -> bool:
        return bool(self.layers or self.shrink)


class Models(Section):
    """A role that is left out is played by a tiny model."""

    dense: ModelSource | None = None
    tied: ModelSource | None = None
    moe: ModelSource | None = None
    shared_experts: ModelSource | None = None
    ernie: ModelSource | None = None
    ernie_biased: ModelSource | None = None
    mla: ModelSource | None = None
    sparse_attention: ModelSource | None = None
    trained: ModelSource = ModelSource(hub="HuggingFaceTB/SmolLM2-135M-Instruct")


class KnownIssue(Section):
    test: Text
    """A test id, in which `*` stands for anything."""
    link: Text
    package: Annotated[str, AfterValidator(_package)]
    versions: Annotated[Text, AfterValidator(_version_range)]
    cause: Annotated[Text, AfterValidator(_pattern)]
    note: str = ""
    read_from_source: bool = False
    """Nobody has seen this failure on a device yet: it follows from upstream's source."""
    owner: Text | None = None
    expires: Day | None = None

    def lists(self, nodeid: str) -> bool:
        return matches_stars(self.test, nodeid)

    def affects(self, packages: Mapping[str, Package]) -> bool:
        if not (package := packages.get(self.package)):
            return False
        try:
            return SpecifierSet(self.versions).contains(Version(package.version), prereleases=True)
        except InvalidVersion:
            return False

    def explains(self, cause_line: str) -> bool:
        """Raises `TimeoutError` if the pattern takes over `PATTERN_SECONDS` of processor time."""

        def give_up(number: int, frame: object) -> None:
            raise TimeoutError

        earlier = signal.signal(signal.SIGVTALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, PATTERN_SECONDS)
            return re.search(self.cause, cause_line) is not None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier)


class Quarantine(Section):
    test: Annotated[Text, AfterValidator(_one_test)]
    owner: Text
    expires: Day
    reason: Text


class Accepted(Section):
    test: Text
    """A test id, in which `*` stands for anything."""
    measurement: Text
    since: Annotated[datetime, BeforeValidator(_moment)]
    reason: Text


def has_expired(entry: KnownIssue | Quarantine, started: str) -> bool:
    """An entry holds to the end of its last day, in UTC."""
    return entry.expires is not None and entry.expires.isoformat() < started[:10]


class Profile(Section):
    format_version: Literal[1] = 1
    extends: Text | None = None
    device: Text
    dtype: Literal["float32", "bfloat16", "float16"]
    without: list[Capability] = []
    requires: Requires = Requires()
    environment: Annotated[dict[str, str], AfterValidator(_variables)] = {}
    engine: dict[str, Any] = {}
    limits: Limits = Limits()
    measurement_limits: dict[str, FiniteFloat] = {}
    models: Models = Models()
    fail_on_worse: list[Text] = []
    known: list[KnownIssue] = []
    quarantine: list[Quarantine] = []
    accepted: list[Accepted] = []
