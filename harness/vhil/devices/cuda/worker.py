"""NVIDIA GPUs, from inside a child."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vhil.core.device_plugin import Device
from vhil.core.device_worker import DeviceWorker
from vhil.core.errors import MachineFault, UsageError
from vhil.devices.cuda.visibility import VISIBLE


class CudaWorker(DeviceWorker):
    device_type = "cuda"
    collective_backend = "nccl"
    expandable_segments_environment: Mapping[str, str] = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"
    }

    def confirm(self, leased: Sequence[Device]) -> None:
        """Leaves CUDA uninitialised where it can, since vLLM forks an engine core only then."""
        import torch

        if torch.version.cuda is None:
            raise UsageError(
                f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
            )
        # Given UUIDs, torch may start the driver just to count devices. That spoils a later fork
        # without vLLM's knowing, whereas it spawns once it sees CUDA initialised.
        by_index = os.environ.get(VISIBLE, "")[:1].isdecimal()
        may_fork = by_index and not self.module.is_initialized()
        if may_fork and _succeeds_in_a_fork(lambda: self._compare(leased)):
            return
        # If the fork failed, either the devices are wrong, which this names, or forks are unsafe.
        self._compare(leased)
        self.module.init()

    def _compare(self, leased: Sequence[Device]) -> None:
        super().confirm(leased)
        for position, device in enumerate(leased):
            # A MIG instance is asked for by UUID, and some drivers answer with its parent's.
            if not device.uid.startswith("GPU-"):
                continue
            seen = f"GPU-{self.module.get_device_properties(position).uuid}"
            if seen.lower() != device.uid.lower():
                raise MachineFault(
                    f"leased {device.uid}, but the worker's cuda:{position} is {seen}. "
                    "Check that nothing changes CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER."
                )

    def graph_class(self) -> Any:
        return self.module.CUDAGraph


def _succeeds_in_a_fork(work: Callable[[], None]) -> bool:
    if (pid := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
