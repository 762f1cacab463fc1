"""The emulated device as a verl platform, which verl imports through an environment variable."""

from vhil.child.context import current
from vhil.devices.cpu.verl_platform import CpuPlatform, HostModule, PlatformRegistry


class _DeviceModule(HostModule):
    def ipc_collect(self) -> None:
        """Shared memory is freed with the last tensor on it."""


class _DeviceId(str):
    """verl passes a device's id to `Tensor.to`, and also writes it after `cpu:`."""

    def __format__(self, specification: str) -> str:
        return "0"


@PlatformRegistry.register(platform="emulated")
class EmulatedPlatform(CpuPlatform):
    device_module = _DeviceModule()

    def current_device(self) -> str:
        return _DeviceId("cpu")

    def is_ipc_supported(self) -> bool:
        """A profile without it stands for a driver that is too old."""
        return "device_ipc" in current().capabilities
