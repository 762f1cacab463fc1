"""What the driver is asked to do, and what it learns of the nodes."""

from dataclasses import dataclass, field

from vhil.core.device_plugin import most_together
from vhil.core.records import DeviceRecord, RunInfo
from vhil.fleet.collector import ResultCollector
from vhil.fleet.messages import Entry, LaunchSpec, SuiteBundle
from vhil.profiles.schema import Limits
from vhil.run.settings import Settings

# A task answers within seconds. One that takes this long is on a frozen node.
SILENCE_SECONDS = 120.0


@dataclass(frozen=True)
class TargetNode:
    """A node, as one target finds it."""

    id: str
    name: str
    offered: int
    """How much of the target's resource Ray has there."""
    info: RunInfo
    entries: list[Entry]

    @property
    def room(self) -> int:
        return min(self.offered, len(self.info.devices))

    def can_hold(self, size: int, healthy: int) -> bool:
        return size <= self.room and healthy <= count_usable(self.info.devices)


def count_usable(devices: list[DeviceRecord]) -> int:
    return most_together([device for device in devices if device.health in ("ok", "degraded")])


@dataclass
class Job:
    """A target's tests under one pytest configuration. Its jobs share one collector."""

    target: str
    resource: str
    limits: Limits
    settings: Settings
    bundle: SuiteBundle
    collector: ResultCollector
    nodes: dict[str, TargetNode] = field(default_factory=dict)
    """By id, the nodes that can take tests."""
    entries: list[Entry] = field(default_factory=list)
    """The plan, as the first of them sees it."""
    largest_broken: int = 0
    """The most devices that Ray offers on a node which was left out for a fault."""
    drained: bool = False
    """No test waits, and no task is left."""

    @property
    def finished(self) -> bool:
        return self.drained or self.collector.info.finished is not None

    def launch_spec(self, devices: int = 1, granted: list[str] | None = None) -> LaunchSpec:
        # The driver takes the shard, from all the target's jobs together.
        settings = self.settings.model_copy(update={"granted": granted, "shard": (1, 1)})
        return LaunchSpec(self.target, settings.encode().decode(), self.bundle, devices)
