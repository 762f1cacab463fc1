"""NVIDIA GPUs, from inside a child."""

from collections.abc import Mapping, Sequence
from typing import Any

from vhil.devices.protocol import Device
from vhil.devices.worker import DeviceWorker
from vhil.errors import MachineFault, UsageError


class CudaWorker(DeviceWorker):
    device_type = "cuda"
    collective_backend = "nccl"
    expandable_segments_environment: Mapping[str, str] = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"
    }

    def confirm(self, leased: Sequence[Device]) -> None:
        import torch

        if torch.version.cuda is None:
            raise UsageError(
                f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
            )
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
