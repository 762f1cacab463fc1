"""What `vhil doctor` says about an NVIDIA machine."""

import os
from collections.abc import Sequence

from vhil.core.device_plugin import Check
from vhil.devices.cuda.health import is_about
from vhil.devices.cuda.messages import parse_kernel_log, read_kernel_log, short_address
from vhil.devices.cuda.nvml import Gpu, smi_complaint
from vhil.devices.cuda.visibility import ADVICE, VISIBLE, visible


def checks(gpus: Sequence[Gpu], inherited: str | None) -> list[Check]:
    """`gpus` is all that NVML lists, which is none when it failed."""
    ours, invalid = visible(gpus, inherited)
    found = []
    if inherited is not None and ours:
        found.append(_visibility(gpus, inherited, invalid))
    if any(gpu.error for gpu in gpus) and (complaint := smi_complaint()):
        found.append(Check("nvidia-smi", "warn", complaint, "Reset that GPU, or reboot."))
    if any(gpu.parent_uuid for gpu in ours):
        advice = "Give this job whole GPUs to run the tests that need several devices."
        found.append(Check("MIG", "warn", "NCCL and IPC do not cross MIG instances", advice))
    if (log := read_kernel_log()) is not None:
        found.append(_kernel_log(log, gpus, ours))
    return found


def _visibility(gpus: Sequence[Gpu], value: str, invalid: str | None) -> Check:
    if invalid is not None:
        detail = f"in {VISIBLE}={value!r}, the entry {invalid!r} hides itself and all that follow"
        return Check("visibility", "warn", detail, ADVICE)
    mixed = len({gpu.name for gpu in gpus if not gpu.error}) > 1
    by_index = any(entry.strip().isdecimal() for entry in value.split(","))
    if mixed and by_index and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return Check(
            "visibility",
            "warn",
            f"{VISIBLE}={value} is read in nvidia-smi's order, but with mixed models CUDA "
            "would put the fastest first",
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs.",
        )
    return Check("visibility", "ok", f"{VISIBLE}={value}")


def _kernel_log(log: str, gpus: Sequence[Gpu], ours: Sequence[Gpu]) -> Check:
    # A GPU that is lost has no address, so one that is not listed may be ours.
    listed = {short_address(gpu.bus_id) for gpu in gpus if gpu.bus_id}
    faults = {
        f"{report} at {report.address} ({report.kind})": None
        for report in parse_kernel_log(log)
        if report.hardware
        and (report.address not in listed or any(is_about(report, gpu) for gpu in ours))
    }
    if not faults:
        return Check("kernel log", "ok", "no GPU hardware error is logged")
    advice = "Unless it has been done since, reset that GPU, or reboot if it was lost."
    return Check("kernel log", "warn", "; ".join(faults), advice)
