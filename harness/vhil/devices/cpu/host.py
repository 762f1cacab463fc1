"""The host half of the `cpu` plugin. A device is room for one rank."""

import os
import platform
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from vhil.core.device_plugin import Device, DevicePlugin
from vhil.devices.cpu import verl_adaptations, vllm_adaptations

# Ranks spend a quarter of their time waiting, so the cores have room for one more.
_SPARE = 1
_MOST = 8  # No test asks for more.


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
        count = min(len(os.sched_getaffinity(0)) + _SPARE, _MOST)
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
