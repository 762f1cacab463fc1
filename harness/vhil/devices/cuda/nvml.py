"""Reads GPUs through NVML. Every call goes through `Nvml.ask`, which has a time limit."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from vhil.core.errors import MachineFault
from vhil.devices.cuda.messages import parse_smi_error
from vhil.devices.limits import LimitedCalls, NoAnswer, run_tool

T = TypeVar("T")

_MB = 2**20
_LIBRARY_MISSING = 12
_LOST = {15: "the GPU is lost", 16: "the GPU needs a reset"}
_NO_PERMISSION = 4
_ADVICE = {
    _NO_PERMISSION: "Give this user access to /dev/nvidia*.",
    9: "Load the nvidia kernel module, or reboot.",
    _LIBRARY_MISSING: "Install the NVIDIA driver, or start this container with its GPUs.",
    18: "The driver was upgraded while loaded. Reboot, or reload the nvidia kernel modules.",
}
_RECOVERY_ACTION_FIELD = 230
_COMPUTE_PROHIBITED = 2


@dataclass(frozen=True)
class Gpu:
    """A GPU, or one MIG instance of it. None stands for what the GPU does not report."""

    index: int
    uuid: str
    name: str = "unknown GPU"
    error: str | None = None
    """Why it could not be read."""
    bus_id: str | None = None
    firmware: str | None = None
    compute_capability: tuple[int, int] | None = None
    memory_used_mb: int | None = None
    memory_total_mb: int | None = None
    display_memory_mb: int = 0
    processes: int = 0
    uncorrected_errors: int | None = None
    rows_remapped: int | None = None
    """For uncorrectable errors, over the GPU's life."""
    repair_pending: bool = False
    remap_failed: bool = False
    recovery_action: int = 0
    compute_prohibited: bool = False
    mig_enabled: bool = False
    parent_uuid: str | None = None
    """Set for a MIG instance, as are the ids of its GPU instance and its compute instance."""
    gpu_instance: int | None = None
    compute_instance: int | None = None
    numa_node: bool = False
    """The kernel manages its memory, and keeps pages after their process has ended."""


class Nvml:
    def __init__(self) -> None:
        self._limited = LimitedCalls("NVML")
        self._started = False

    def ask(self, question: Callable[[Any], T]) -> T:
        """Calls `question` with the initialised `pynvml` module."""
        try:
            import pynvml
        except ImportError as error:
            raise MachineFault(f"NVML cannot be used ({error}). Install nvidia-ml-py.") from None

        def call() -> T:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            return question(pynvml)

        try:
            return self._limited(call)
        except pynvml.NVMLError as error:
            raise _explain(error) from None

    def installed(self) -> bool:
        """Whether the driver's library is here, working or not."""
        try:
            self.ask(lambda nvml: None)
        except MachineFault as fault:
            return isinstance(fault, NoAnswer | _DriverFault)
        return True

    def gpus(self) -> list[Gpu]:
        """In PCI bus order, with a GPU's MIG instances in its place."""
        return self.ask(
            lambda nvml: [
                gpu for index in range(nvml.nvmlDeviceGetCount()) for gpu in _read(nvml, index)
            ]
        )


class _DriverFault(MachineFault):
    """The library is there, and failed."""


def _explain(error: Any) -> MachineFault:
    advice = _ADVICE.get(error.value, "Run nvidia-smi, read the kernel log, and reboot if need be.")
    said = smi_complaint()
    also = f' nvidia-smi says "{said}".' if said else ""
    if error.value == _LIBRARY_MISSING:
        return MachineFault(
            f"no NVIDIA GPU was found: NVML (libnvidia-ml.so.1) cannot be loaded.{also} {advice}"
        )
    return _DriverFault(f"NVML failed with error {error.value}: {error}.{also} {advice}")


def smi_complaint() -> str | None:
    """nvidia-smi names what NVML's codes do not: the library's version, a lost GPU's address."""
    if not (path := shutil.which("nvidia-smi")):
        return None
    try:
        return parse_smi_error(run_tool([path, "-L"]).stdout)
    except MachineFault as fault:
        return str(fault)


def text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def optional(nvml: Any, function: str, *arguments: Any) -> Any:
    """None where this GPU, driver or binding lacks the query. A lost GPU still raises."""
    if not hasattr(nvml, function):
        return None
    try:
        return getattr(nvml, function)(*arguments)
    except nvml.NVMLError as error:
        if error.value in _LOST:
            raise
        return None


def _read(nvml: Any, index: int) -> list[Gpu]:
    gpu = Gpu(index, f"unreadable-gpu-{index}")
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu = replace(gpu, uuid=text(nvml.nvmlDeviceGetUUID(handle)))
        gpu = replace(gpu, name=text(nvml.nvmlDeviceGetName(handle)))
        gpu = _with_condition(nvml, handle, gpu)
        instances = _mig_instances(nvml, handle, gpu) if gpu.mig_enabled else []
        return instances or [_with_usage(nvml, handle, gpu)]
    except nvml.NVMLError as error:
        return [replace(gpu, error=f"{_LOST.get(error.value, error)} (NVML error {error.value})")]


def _with_condition(nvml: Any, handle: Any, gpu: Gpu) -> Gpu:
    def ask(query: str, *arguments: Any) -> Any:
        return optional(nvml, f"nvmlDeviceGet{query}", handle, *arguments)

    pci, capability = ask("PciInfo"), ask("CudaComputeCapability")
    _, remapped, pending, failed = ask("RemappedRows") or (None, None, False, False)
    node = ask("NumaNodeId")
    fields = ask("FieldValues", [_RECOVERY_ACTION_FIELD])
    return replace(
        gpu,
        bus_id=text(pci.busId) if pci else None,
        firmware=text(ask("VbiosVersion") or "") or None,
        compute_capability=(capability[0], capability[1]) if capability else None,
        uncorrected_errors=ask(
            "TotalEccErrors", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        ),
        rows_remapped=remapped,
        repair_pending=bool(pending or ask("RetiredPagesPendingStatus")),
        remap_failed=bool(failed),
        recovery_action=fields[0].value.uiVal if fields and fields[0].nvmlReturn == 0 else 0,
        compute_prohibited=ask("ComputeMode") == _COMPUTE_PROHIBITED,
        mig_enabled=bool((ask("MigMode") or [0])[0]),
        numa_node=node is not None and node >= 0,
    )


def _with_usage(nvml: Any, handle: Any, gpu: Gpu) -> Gpu:
    # The first form of this query counts the driver's own reserve as used; nvidia-smi does not.
    second_form = getattr(nvml, "nvmlMemory_v2", None)
    memory = second_form and optional(nvml, "nvmlDeviceGetMemoryInfo", handle, second_form)
    memory = memory or optional(nvml, "nvmlDeviceGetMemoryInfo", handle)
    computing = optional(nvml, "nvmlDeviceGetComputeRunningProcesses", handle) or []
    drawing = optional(nvml, "nvmlDeviceGetGraphicsRunningProcesses", handle) or []
    return replace(
        gpu,
        memory_used_mb=memory.used // _MB if memory and not gpu.numa_node else None,
        memory_total_mb=memory.total // _MB if memory else None,
        display_memory_mb=sum(process.usedGpuMemory or 0 for process in drawing) // _MB,
        processes=len(computing),
    )


def _mig_instances(nvml: Any, handle: Any, gpu: Gpu) -> list[Gpu]:
    instances = []
    for slot in range(optional(nvml, "nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        mig = optional(nvml, "nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
        if mig is not None:
            uuid, name = text(nvml.nvmlDeviceGetUUID(mig)), text(nvml.nvmlDeviceGetName(mig))
            instance = replace(
                gpu,
                uuid=uuid,
                name=name,
                parent_uuid=gpu.uuid,
                gpu_instance=optional(nvml, "nvmlDeviceGetGpuInstanceId", mig),
                compute_instance=optional(nvml, "nvmlDeviceGetComputeInstanceId", mig),
            )
            instances.append(_with_usage(nvml, mig, instance))
    return instances
