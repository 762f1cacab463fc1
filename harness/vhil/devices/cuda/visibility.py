"""Which GPUs an inherited CUDA_VISIBLE_DEVICES leaves."""

import re
from collections.abc import Sequence

from vhil.devices.cuda.nvml import Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"
ADVICE = "Unset it, or list indices or UUIDs from `nvidia-smi -L`, each once."


def visible(gpus: Sequence[Gpu], value: str | None) -> tuple[list[Gpu], str | None]:
    """The GPUs in the variable's order, and the invalid entry that hid the rest, if any did."""
    if value is None:
        return list(gpus), None
    chosen: list[Gpu] = []
    for entry in value.rstrip(", ").split(","):
        named = _named(gpus, entry.strip())
        if not named or any(gpu in chosen for gpu in named):
            return chosen, entry
        chosen += named
    return chosen, None


def _named(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return [gpu for gpu in gpus if gpu.index == int(entry)]
    if parts := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})", entry):
        instance = int(parts[2]), int(parts[3])
        return [
            gpu
            for gpu in _named(gpus, parts[1])
            if (gpu.gpu_instance, gpu.compute_instance) == instance
        ]
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    if matches:
        return matches if len(matches) == 1 else []
    # A GPU that is split stands for its instances.
    matches = [gpu for gpu in gpus if (gpu.parent_uuid or "").startswith(entry)]
    return matches if len({gpu.parent_uuid for gpu in matches}) == 1 else []
