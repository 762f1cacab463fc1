"""The CPU as a verl platform. verl imports this through `VERL_USE_EXTERNAL_MODULES`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from vhil.core.attach import hook

PlatformBase: Any = hook("verl.plugin.platform.platform_base:PlatformBase")
PlatformRegistry: Any = hook("verl.plugin.platform.platform_manager:PlatformRegistry")


class HostModule:
    """`torch.cpu`, and the memory and random-state calls that verl expects of every device."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, device: Any = None) -> str:
        return "CPU"

    def empty_cache(self) -> None:
        """The host's allocator keeps no cache."""

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def memory_allocated(self, device: Any = None) -> int:
        return int(psutil.Process().memory_info().rss)

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated


class _Host(str):
    """verl passes its device's index to `Tensor.to`, and also writes it after `cpu:`."""

    def __format__(self, format_spec: str) -> str:
        return "0"


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    device_name = "cpu"
    vendor_name = "cpu"
    device_module = HostModule()

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return _Host("cpu")

    def device_count(self) -> int:
        return 1

    def set_device(self, device_index: int) -> None:
        """Every rank shares the one host."""

    def synchronize(self, device_index: int | None = None) -> None:
        """Host kernels return when they are done."""

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def set_allocator_settings(self, settings: str) -> None:
        """The host's allocator has none."""

    def empty_cache(self) -> None:
        self.device_module.empty_cache()

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        # Ray sets this for the logical GPUs below, and verl reads it back.
        return "CUDA_VISIBLE_DEVICES"

    def ray_resource_name(self) -> str:
        # verl places each rank on an accelerator id, and Ray gives none for its CPU resource.
        return "GPU"

    def ray_noset_envvars(self) -> list[str]:
        return ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    def is_ipc_supported(self) -> bool:
        return False

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()

    def profiler_start(self) -> None:
        """There is no device profiler."""

    profiler_stop = profiler_start

    def cudart(self) -> None:
        return None
