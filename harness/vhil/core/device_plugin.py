"""The host half of a device plugin. It runs in the pytest process, so it never imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from vhil.core.records import DeviceRecord

Health = Literal["ok", "degraded", "bad", "unknown"]

EMULATION = "this is an emulation, which says nothing of a real device, its driver or its kernels"

# What `needs(...)` may ask for. The last four come from the profile, the rest from the plugin.
CAPABILITIES = {
    "bfloat16": "bfloat16 kernels",
    "float16": "float16 kernels",
    "fp8": "kernels for weights or a KV cache in FP8 or FP4",
    "block_fp8": "kernels for weights in FP8 with a scale for each block",
    "w8a8": "kernels for ModelSlim's W8A8_DYNAMIC weights",
    "mxfp8": "kernels for ModelSlim's W8A8_MXFP8 weights",
    "compile": "torch.compile without graphs",
    "graphs": "graph capture and replay",
    "device_ipc": "sharing device memory between processes",
    "expandable_segments": "an allocator with expandable segments",
    "sleep": "engine sleep at level 1",
    "deep_sleep": "engine sleep at level 2",
    "expert_parallel": "expert parallelism",
    "expert_load_balancing": "vLLM's expert load balancer",
    "mla": "multi-head latent attention",
    "sparse_attention": "DeepSeek-V3.2's sparse attention",
    "v2_runner": "vLLM's V2 model runner, which needs Triton on a GPU",
    "async_scheduling": "vLLM's async scheduling",
    "batch_invariant": "vLLM's batch-invariant kernels",
    "vllm": "vLLM",
    "verl": "verl",
    "hub": "a model hub",
    "exclusive": "devices that nothing else uses meanwhile",
}


@dataclass(frozen=True)
class Device:
    uid: str
    """The same in every container on the host, such as a UUID or physical id. Keys the lease."""
    index: int
    """The logical id: what the vendor's visibility variable calls this device."""
    name: str
    health: Health = "ok"
    health_notes: tuple[str, ...] = ()
    memory_used_mb: int | None = None
    memory_total_mb: int | None = None
    in_use: bool = False
    """Some process, ours or a stranger's, is using it."""
    alone: bool = False
    """It cannot join a collective, so it goes only to tests that take one device."""

    @property
    def usable(self) -> bool:
        return self.health in ("ok", "degraded")


def most_together(devices: Sequence["Device | DeviceRecord"]) -> int:
    """How many of them one test can have."""
    return sum(not device.alone for device in devices) or min(1, len(devices))


@dataclass(frozen=True)
class Check:
    """One finding of `vhil doctor`."""

    name: str
    status: Literal["ok", "unknown", "warn", "fail"]
    detail: str
    advice: str = ""


@dataclass(frozen=True)
class DeviceEvent:
    """Something that the machine reported while a test ran."""

    uid: str
    description: str
    hardware: bool
    """False for what an application can cause, which is never the machine's fault."""


class HealthWatch:
    """Notices devices going bad. Extend it where the vendor has counters or events."""

    def __init__(self, plugin: "DevicePlugin", devices: Sequence[Device]) -> None:
        self.plugin = plugin
        self.watched = tuple(devices)

    def events(self) -> list[DeviceEvent]:
        """What has happened since the watch began. May raise `MachineFault`."""
        now = {device.uid: device for device in self.plugin.devices()}
        events = []
        for uid in (device.uid for device in self.watched):
            if uid not in now:
                events.append(DeviceEvent(uid, "the device is no longer listed", hardware=True))
            elif not now[uid].usable:
                notes = "; ".join((f"health is {now[uid].health}", *now[uid].health_notes))
                events.append(DeviceEvent(uid, notes, hardware=True))
        return events

    def close(self) -> None:
        """Releases whatever the watch holds."""


class DevicePlugin(ABC):
    """Registered under the entry-point group `vhil.devices`, whose key is the plugin's name."""

    worker: str
    """`module:Class` of the `DeviceWorker`, which is imported in children only."""
    accelerator: bool = True
    emulation: bool = False
    """It only imitates a device. Every report says so, and no run on it counts as a device's."""
    adaptations: Mapping[str, str] = {}
    """Changes that the stack needs here: `module:function` to why. Each is called at the start of
    every Python process, and patches through `vhil.workload.after_import`."""
    warm_environment: Mapping[str, str] = {}
    """Variables for children of the warm parent only, to make them start sooner."""
    blocking_environment: Mapping[str, str] = {}
    """Makes launches synchronous, so that an error names its own operator."""
    blocking_needs_eager: bool = False
    block_size: int = 32
    """A small size for the KV cache's blocks, in tokens, that the attention kernels accept."""
    ray_resource: str | None = None
    """What Ray calls one of these devices. `vhil run --ray` needs it. Where Ray gives a task ids
    of this resource, each is a device's `index` or the start of its `uid`."""

    @abstractmethod
    def present(self) -> bool:
        """Whether the machine shows any sign of this hardware, working or not."""

    @abstractmethod
    def devices(self) -> list[Device]:
        """The devices that this process may use, as they are now.

        Never empty: raises `MachineFault`, saying what it looked for.
        """

    @abstractmethod
    def capabilities(self) -> set[str]:
        """Names from `CAPABILITIES`, judged from the machine and never from the stack."""

    @abstractmethod
    def environment(self, devices: Sequence[Device], log_dir: Path) -> dict[str, str]:
        """Variables for one child, which must see `devices` and no others. May be given none."""

    def import_environment(self) -> dict[str, str]:
        """Variables for every child, set before the stack is imported."""
        return {}

    def versions(self) -> dict[str, str]:
        """Whichever of `driver`, `firmware` and `toolkit` apply."""
        return {}

    def checks(self) -> list[Check]:
        """The vendor's own findings for `vhil doctor`. Quick, since they open every run."""
        return []

    def watch(self, devices: Sequence[Device]) -> HealthWatch:
        return HealthWatch(self, devices)
