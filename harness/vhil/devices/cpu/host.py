"""The host half of the `cpu` plugin. A device is one core's worth of work."""

import os
import platform
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from vhil.core.device_plugin import Device, DevicePlugin
from vhil.devices.cpu import verl_adaptations, vllm_adaptations

# Two ranks run, if slowly, on one core; more than eight is more than any test asks for.
_FEWEST, _MOST = 2, 8


class CpuPlugin(DevicePlugin):
    worker = "vhil.devices.cpu.worker:CpuWorker"
    accelerator = False
    ray_resource = "CPU"
    adaptations = vllm_adaptations.ADAPTATIONS | verl_adaptations.ADAPTATIONS
    # With one OpenMP thread there is no thread pool for a fork to break.
    warm_environment = MappingProxyType({"VLLM_WORKER_MULTIPROC_METHOD": "fork"})

    def present(self) -> bool:
        return True

    def devices(self) -> list[Device]:
        count = min(max(len(os.sched_getaffinity(0)), _FEWEST), _MOST)
        return [Device(f"cpu-{index}", index, self._processor) for index in range(count)]

    def capabilities(self) -> set[str]:
        return {"bfloat16", "float16", "compile"}

    def environment(self, devices: Sequence[Device], log_dir: Path) -> dict[str, str]:
        return {}

    def import_environment(self) -> dict[str, str]:
        return vllm_adaptations.ENVIRONMENT | verl_adaptations.ENVIRONMENT

    @cached_property
    def _processor(self) -> str:
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return model[1] if model else platform.machine()
