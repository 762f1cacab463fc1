"""What the driver and a task say to each other. A task imports little, so that it starts soon."""

from dataclasses import dataclass, field

SETTINGS_FILE = "settings.json"
MANIFEST_FILE = "manifest.json"
PYTEST_LOG = "pytest.log"


@dataclass(frozen=True)
class SuiteBundle:
    """A selection of tests, with the files that a node lacks."""

    paths: list[str]
    """A built-in suite's is relative to vhil's root, and any other is absolute."""
    pytest_arguments: list[str]
    files: dict[str, bytes]
    """By absolute path on the driver."""
    working_folder: str
    config_file: str | None = None
    """The one of `files` that holds the user's pytest settings."""


@dataclass(frozen=True)
class LaunchSpec:
    """Starts a task's pytest."""

    target: str
    settings: str
    """As JSON."""
    bundle: SuiteBundle
    devices: int
    """The most that a test may lease."""


@dataclass(frozen=True)
class Placement:
    node_id: str
    device_ids: list[str]
    """Empty for a resource that Ray only counts."""


@dataclass(frozen=True)
class Entry:
    """A planned test, as one node sees it. The manifest lists these."""

    nodeid: str
    group: str
    fewest_devices: int
    most_devices: int
    capable: bool
    """Whether this node has all that the test needs, the number of devices aside."""
    rerun: str


@dataclass(frozen=True)
class LogPiece:
    path: str
    offset: int
    content: bytes


@dataclass
class TaskUpdate:
    """What has happened in a task since it was last asked."""

    logs: list[LogPiece] = field(default_factory=list)
    results: list[bytes] = field(default_factory=list)
    """Lines of `results.jsonl`. None comes before its logs."""
    manifest: list[Entry] | None = None
    """Given once, when pytest is ready for tests."""
    info: bytes | None = None
    """`run.json`, when it has changed, and with the manifest and the status."""
    status: int | None = None
    """pytest's, once it has ended and there is no more to tell."""


@dataclass(frozen=True)
class Lost:
    """In place of an answer that Ray could not get."""

    reason: str
