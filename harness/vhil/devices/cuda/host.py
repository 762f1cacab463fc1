"""NVIDIA GPUs, as NVML describes them."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.core.device_plugin import Check, Device, DevicePlugin, HealthWatch
from vhil.core.errors import MachineFault
from vhil.devices.cuda import findings
from vhil.devices.cuda.health import CudaWatch, judge
from vhil.devices.cuda.nvml import Gpu, Nvml, optional, smi_complaint, text
from vhil.devices.cuda.system import (
    can_take_descriptors,
    check_compiler,
    check_sampler,
    find_compiler,
    sampler_environment,
)
from vhil.devices.cuda.visibility import ADVICE, VISIBLE, visible

DEVICE_NODES = Path("/dev")
_BUS_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class CudaPlugin(DevicePlugin):
    worker = "vhil.devices.cuda.worker:CudaWorker"
    ray_resource = "GPU"
    blocking_environment: Mapping[str, str] = {"CUDA_LAUNCH_BLOCKING": "1"}
    # A graph's replay is a single launch, so blocking would not name the kernel inside it.
    blocking_needs_eager = True

    def __init__(self) -> None:
        self._nvml = Nvml()
        self._latest: list[Gpu] = []

    def present(self) -> bool:
        # Not /proc/driver/nvidia, which a container sees even when it was given no GPU.
        has_nodes = any(DEVICE_NODES.glob("nvidia[0-9]*"))
        return has_nodes or bool(shutil.which("nvidia-smi")) or self._nvml.installed()

    def devices(self) -> list[Device]:
        self._latest = self._nvml.gpus()
        return [_device(gpu) for gpu in self._visible()]

    def _all(self) -> list[Gpu]:
        self._latest = self._latest or self._nvml.gpus()
        if not self._latest:
            raise MachineFault(
                f"NVML lists no NVIDIA GPU ({smi_complaint() or 'the driver is loaded'}). "
                "Start this container with its GPUs, or look for them in the kernel log."
            )
        return self._latest

    def _visible(self) -> list[Gpu]:
        gpus, _ = visible(self._all(), os.environ.get(VISIBLE))
        if not gpus:
            raise MachineFault(
                f"{VISIBLE}={os.environ.get(VISIBLE)!r} leaves none of the {len(self._latest)} "
                f"GPU(s) visible. {ADVICE}"
            )
        return gpus

    def capabilities(self) -> set[str]:
        """Those that every usable GPU has, since a test may be given any of them."""
        gpus = [gpu for gpu in self._visible() if _device(gpu).usable]
        generations = {(gpu.compute_capability or (0, 0))[0] for gpu in gpus} or {0}
        capabilities = {
            "float16",
            "graphs",
            "device_ipc",
            "sleep",
            "deep_sleep",
            "async_scheduling",
        }
        if can_take_descriptors():
            capabilities.add("expandable_segments")
        if min(generations) >= 7:
            capabilities |= {"compile", "v2_runner"}
        if min(generations) >= 8:
            capabilities |= {"bfloat16", "fp8", "block_fp8", "mla"}
        if min(generations) >= 9:
            capabilities.add("batch_invariant")
        if generations <= {9, 10} and find_compiler():
            capabilities.add("sparse_attention")
        if not any(gpu.parent_uuid for gpu in gpus):
            capabilities |= {"expert_parallel", "expert_load_balancing"}
        return capabilities

    def import_environment(self) -> dict[str, str]:
        # The sampler is chosen here and not for each child, so that a profile can overrule it.
        return {**_BUS_ORDER, **sampler_environment()}

    def environment(self, devices: Sequence[Device], log_dir: Path) -> dict[str, str]:
        # Older stacks want integers, but CUDA counts differently from NVML once a GPU is
        # unreadable or split.
        by_uuid = bool(devices) and any(gpu.error or gpu.mig_enabled for gpu in self._all())
        return {
            **_BUS_ORDER,
            VISIBLE: ",".join(device.uid if by_uuid else str(device.index) for device in devices),
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            # NCCL lets the kernel choose every port but this service's, which is fixed.
            "NCCL_RAS_ENABLE": "0",
        }

    def versions(self) -> dict[str, str]:
        def read(nvml: object) -> dict[str, str]:
            driver = optional(nvml, "nvmlSystemGetDriverVersion")
            cuda = optional(nvml, "nvmlSystemGetCudaDriverVersion")
            found = {"driver": driver, "toolkit": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"}
            return {name: text(value) for name, value in found.items() if value}

        try:
            versions = self._nvml.ask(read)
        except MachineFault:
            return {}
        if firmware := sorted({gpu.firmware for gpu in self._latest if gpu.firmware}):
            versions["firmware"] = ", ".join(firmware)
        return versions

    def checks(self) -> list[Check]:
        if not self.present():
            return []
        try:
            gpus = self._all()
        except MachineFault:
            gpus = []
        return [*findings.checks(gpus, os.environ.get(VISIBLE)), check_compiler(), check_sampler()]

    def watch(self, devices: Sequence[Device]) -> HealthWatch:
        return CudaWatch(self, devices, self._nvml)


def _device(gpu: Gpu) -> Device:
    health, notes = judge(gpu)
    # A container is not shown other containers' processes, only the memory that they take.
    unexplained_mb = (gpu.memory_used_mb or 0) - gpu.display_memory_mb
    idle_mb = max(1024, (gpu.memory_total_mb or 0) // 50)
    return Device(
        uid=gpu.uuid,
        index=gpu.index,
        name=gpu.name,
        health=health,
        health_notes=notes,
        memory_used_mb=gpu.memory_used_mb,
        memory_total_mb=gpu.memory_total_mb,
        in_use=gpu.processes > 0 or unexplained_mb > idle_mb,
        # NCCL does not work with MIG.
        alone=gpu.mig_enabled,
    )
