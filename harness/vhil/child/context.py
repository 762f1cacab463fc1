"""What a child knows of its target and lease."""

import functools
import json
import os
import pkgutil
from dataclasses import asdict, dataclass
from pathlib import Path

from vhil.core.device_plugin import Device
from vhil.core.device_worker import DeviceWorker
from vhil.core.errors import UsageError

# In the environment, so that the workers which vLLM spawns have it too.
CONTEXT_VARIABLE = "VHIL_CONTEXT"


@dataclass(frozen=True)
class Context:
    worker_class: str
    dtype: str
    devices: tuple[Device, ...]
    capabilities: tuple[str, ...]
    log_dir: Path

    @functools.cached_property
    def worker(self) -> DeviceWorker:
        worker: DeviceWorker = pkgutil.resolve_name(self.worker_class)()
        return worker

    def encode(self) -> str:
        return json.dumps(asdict(self), default=str)


@functools.cache
def current() -> Context:
    if CONTEXT_VARIABLE not in os.environ:
        raise UsageError(
            "child_context() works only in a workload. A test has the `target` fixture."
        )
    fields = json.loads(os.environ[CONTEXT_VARIABLE])
    return Context(
        worker_class=fields["worker_class"],
        dtype=fields["dtype"],
        devices=tuple(Device(**device) for device in fields["devices"]),
        capabilities=tuple(fields["capabilities"]),
        log_dir=Path(fields["log_dir"]),
    )


def confirm_devices() -> None:
    context = current()
    if context.devices:
        context.worker.confirm(context.devices)


def touch_devices() -> None:
    """Fails unless each leased device, and no other, can be used from this process."""
    import torch

    confirm_devices()
    for position in range(len(current().devices)):
        torch.ones(8, device=current().worker.select(position)).sum().item()
