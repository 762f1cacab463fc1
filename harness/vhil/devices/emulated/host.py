"""The host half of the `emulated` plugin."""

from dataclasses import replace

from vhil.devices.cpu.host import CpuPlugin
from vhil.devices.emulated import adaptations
from vhil.devices.protocol import Device

_EMULATED = {"graphs", "device_ipc", "sleep", "deep_sleep", "expert_parallel", "mla"}


class EmulatedPlugin(CpuPlugin):
    worker = "vhil.devices.emulated.worker:EmulatedWorker"
    emulation = True
    adaptations = CpuPlugin.adaptations | adaptations.ADAPTATIONS

    def devices(self) -> list[Device]:
        # The ids stay those of `cpu`, since both targets lease the same cores.
        return [replace(core, name=f"Emulation on {core.name}") for core in super().devices()]

    def capabilities(self) -> set[str]:
        return super().capabilities() | _EMULATED

    def import_environment(self) -> dict[str, str]:
        return super().import_environment() | adaptations.ENVIRONMENT
