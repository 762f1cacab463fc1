"""The host half of the `emulated` plugin."""

from dataclasses import replace
from types import MappingProxyType

from vhil.core.device_plugin import EMULATION, Check, Device
from vhil.devices.cpu.host import CpuPlugin
from vhil.devices.emulated import adaptations

_EMULATED = {
    "graphs",
    "device_ipc",
    "sleep",
    "deep_sleep",
    "expert_parallel",
    "expert_load_balancing",
    "block_fp8",
    "mla",
    "async_scheduling",
}


class EmulatedPlugin(CpuPlugin):
    worker = "vhil.devices.emulated.worker:EmulatedWorker"
    emulation = True
    adaptations = CpuPlugin.adaptations | adaptations.ADAPTATIONS
    # Or a capture ends by collecting the warm parent's garbage, which is slow and hides its size.
    warm_environment = MappingProxyType(
        CpuPlugin.warm_environment | {"VLLM_ENABLE_CUDAGRAPH_GC": "1"}
    )

    def devices(self) -> list[Device]:
        # The ids stay those of `cpu`, since both targets lease the same cores.
        return [replace(core, name=f"Emulation on {core.name}") for core in super().devices()]

    def capabilities(self) -> set[str]:
        return super().capabilities() | _EMULATED

    def checks(self) -> list[Check]:
        return [Check("emulation", "ok", EMULATION)]

    def import_environment(self) -> dict[str, str]:
        return super().import_environment() | adaptations.ENVIRONMENT
