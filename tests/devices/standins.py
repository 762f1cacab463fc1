"""Stand-ins for npu-smi, nvidia-smi, dmesg and NVML."""

import os
import shlex
import threading
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from vhil.devices.ascend import host as ascend_host
from vhil.devices.ascend import installation, tool
from vhil.devices.cuda import host as cuda_host

MB = 2**20
RULE = "+" + "=" * 27 + "+" + "=" * 15 + "+" + "-" * 52 + "+"
HEADERS = {
    "a2": ("NPU   Name", "Chip", "Memory-Usage(MB)  HBM-Usage(MB)"),
    "a3": ("NPU   Name", "Chip  Phy-ID", "Memory-Usage(MB)  HBM-Usage(MB)"),
    "310p": ("NPU     Name", "Chip    Device", "Memory-Usage(MB)"),
    "950": ("NPU ID | Name", "       |", "Memory-Usage(MB)  HBM-Usage(MB)"),
}
NAMES = {"a2": "910B3", "a3": "Ascend910", "310p": "310P3", "950": "Ascend950PR"}


@dataclass
class Npu:
    card: int
    chip: int = 0
    number: int = 0
    """Phy-ID on A3, Device on a 310P."""
    health: str = "OK"
    used: int = 2900
    total: int = 65536
    processes: tuple = ()
    """(pid, name, MB)"""


def info_table(npus, layout="a2", version="25.5.0"):
    first, second, memory = HEADERS[layout]
    lines = [
        f"| npu-smi {version}     Version: {version}      |",
        RULE,
        f"| {first} | Health | Power(W)  Temp(C)  Hugepages-Usage(page)|",
        f"| {second} | Bus-Id | AICore(%)  {memory} |",
        RULE,
    ]
    for npu in npus:
        ids = {"a2": f"{npu.chip}", "950": "  |"}.get(layout, f"{npu.chip}   {npu.number}")
        ddr = "" if layout == "310p" else "0    / 0   "
        bar = "|" if layout == "950" else ""
        lines += [
            f"| {npu.card}  {bar} {NAMES[layout]} | {npu.health} | NA   41   17   / 17   |",
            f"| {ids} | 0000:3A:00.0 | 0   {ddr} {npu.used:<5}/ {npu.total} |",
            RULE,
        ]
    lines.append("| NPU  Chip | Process id | Process name | Process memory(MB) |")
    for npu in npus:
        where = npu.card if layout == "950" else f"{npu.card}   {npu.chip}"
        rows = [f"| {where} | {pid} | {name} | {mb} |" for pid, name, mb in npu.processes]
        lines += rows or [f"| No running processes found in NPU {npu.card} |"]
    return "\n".join([*lines, RULE, ""])


def board(driver="25.5.0", firmware="7.8.0.5.216", compatibility="OK"):
    return (
        f"\tSoftware Version : {driver}\n\tFirmware Version : {firmware}\n"
        f"\tCompatibility : {compatibility}\n"
    )


class Machine:
    """A machine with no accelerator, to which a test adds tools and files."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.bin, self.dev, self.ascend = folder / "bin", folder / "dev", folder / "Ascend"
        self.bin.mkdir()
        self.dev.mkdir()
        self._replies = {}
        self.nvml = Nvml(monkeypatch)
        for name in list(os.environ):
            if name.startswith(("ASCEND_", "CUDA_", "TASK_QUEUE", "VHIL_DEVICE")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.setenv("VHIL_LEASE_DIR", str(folder / "leases"))
        monkeypatch.setattr(tool, "USUAL_FOLDERS", (str(folder / "sbin"),))
        monkeypatch.setattr(installation, "ROOT", self.ascend)
        monkeypatch.setattr(ascend_host, "DEVICE_NODES", self.dev)
        monkeypatch.setattr(cuda_host, "DEVICE_NODES", self.dev)

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    def answer(self, command, output="", then="exit 0"):
        """Makes `command` print `output` and run the shell text `then`. Other queries fail."""
        name, _, arguments = command.partition(" ")
        reply = self.folder / "replies" / command
        self.write(reply, output)
        replies = self._replies.setdefault(name, {})
        replies[arguments] = f"cat {shlex.quote(str(reply))}; {then}"
        cases = "".join(f"{shlex.quote(key)}) {action};;\n" for key, action in replies.items())
        self.write(
            self.bin / name,
            f'#!/bin/sh\nPATH=/usr/bin:/bin\necho "$*" >> {shlex.quote(str(self.folder))}/calls\n'
            f'case "$*" in\n{cases}*) echo "Error parameter"; exit 215;;\nesac\n',
        )
        (self.bin / name).chmod(0o755)

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def install_cann(self, version, home=None):
        home = home or self.ascend / "ascend-toolkit" / "latest"
        info = home / "aarch64-linux" / "ascend_toolkit_install.info"
        self.write(info, f"package_name=Ascend-cann-toolkit\nversion={version}\ninnerversion=V1\n")


@dataclass
class Card:
    uuid: str
    name: str = "NVIDIA H100"
    bus_id: str = "00000000:9B:00.0"
    capability: tuple = (9, 0)
    used: int = 600
    reserved: int = 0
    old_driver: bool = False
    total: int = 81559
    computing: list = field(default_factory=list)
    """Each process's MB, or None where NVML withholds it."""
    drawing: list = field(default_factory=list)
    ecc: int | None = 0
    rows: tuple | None = (0, 0, 0, 0)
    retirement_pending: int | None = None
    recovery_action: int = 0
    compute_mode: int = 0
    mig: list | None = None
    instance: tuple = (None, None)
    numa_node: int | None = None
    error: int | None = None


def _processes(sizes):
    return [SimpleNamespace(pid=1, usedGpuMemory=mb and mb * MB) for mb in sizes]


def _fields(card, ids):
    fields = (pynvml.c_nvmlFieldValue_t * len(ids))()
    assert ids == [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
    fields[0].value.uiVal = card.recovery_action
    return fields


def _memory(card, form=None):
    if form and card.old_driver:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    used = card.used + (0 if form == pynvml.nvmlMemory_v2 else card.reserved)
    return card.total and SimpleNamespace(used=used * MB, total=card.total * MB)


def _mig_instance(card, slot):
    if slot >= len(card.mig):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return card.mig[slot]


QUERIES = {
    "UUID": lambda card: card.uuid,
    "Name": lambda card: card.name,
    "VbiosVersion": lambda card: b"96.00.74",
    "PciInfo": lambda card: SimpleNamespace(busId=card.bus_id),
    "CudaComputeCapability": lambda card: card.capability,
    "MemoryInfo": _memory,
    "ComputeRunningProcesses": lambda card: _processes(card.computing),
    "GraphicsRunningProcesses": lambda card: _processes(card.drawing),
    "TotalEccErrors": lambda card, kind, counter: card.ecc if (kind, counter) == (1, 0) else 99,
    "RemappedRows": lambda card: card.rows,
    "RetiredPagesPendingStatus": lambda card: card.retirement_pending,
    "FieldValues": _fields,
    "ComputeMode": lambda card: card.compute_mode,
    "MigMode": lambda card: None if card.mig is None else [1, 1],
    "GpuInstanceId": lambda card: card.instance[0],
    "ComputeInstanceId": lambda card: card.instance[1],
    "NumaNodeId": lambda card: card.numa_node,
    "MaxMigDeviceCount": lambda card: 7,
    "MigDeviceHandleByIndex": _mig_instance,
}


class Nvml:
    """Replaces functions of the real pynvml, so a name that it lacks is an error here too."""

    def __init__(self, monkeypatch):
        self.cards = []
        self.init_error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        self.offers_events = True
        self.event_sets = []
        self.responsive = threading.Event()
        self.responsive.set()
        functions = {
            "nvmlInit": self._init,
            "nvmlDeviceGetCount": lambda: self.responsive.wait() and len(self.cards),
            "nvmlDeviceGetHandleByIndex": lambda index: self._query(self.cards[index], lambda c: c),
            "nvmlSystemGetDriverVersion": lambda: "580.65.06",
            "nvmlSystemGetCudaDriverVersion": lambda: 12080,
            "nvmlEventSetCreate": self._create,
            "nvmlEventSetFree": lambda event_set: self.event_sets.remove(event_set),
            "nvmlDeviceRegisterEvents": self._register,
            "nvmlEventSetWait_v2": self._wait,
        }
        for name, query in QUERIES.items():
            functions[f"nvmlDeviceGet{name}"] = lambda card, *rest, query=query: self._query(
                card, query, *rest
            )
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)

    def install(self, *cards):
        self.cards, self.init_error = list(cards), None

    def raise_xid(self, card, xid, gpu_instance=2**32 - 1, compute_instance=2**32 - 1):
        ids = {"gpuInstanceId": gpu_instance, "computeInstanceId": compute_instance}
        for event_set in self.event_sets:
            if card in event_set.cards:
                event_set.queue.append(SimpleNamespace(device=card, eventData=xid, **ids))

    def _init(self):
        if self.init_error:
            raise pynvml.NVMLError(self.init_error)

    def _query(self, card, query, *rest):
        answer = None if card.error else query(card, *rest)
        if answer is None:
            raise pynvml.NVMLError(card.error or pynvml.NVML_ERROR_NOT_SUPPORTED)
        return answer

    def _create(self):
        self.event_sets.append(SimpleNamespace(cards=[], queue=deque(), identity=object()))
        return self.event_sets[-1]

    def _register(self, card, kinds, event_set):
        assert kinds == pynvml.nvmlEventTypeXidCriticalError
        if not self.offers_events:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        event_set.cards.append(card)

    def _wait(self, event_set, milliseconds):
        if not event_set.queue:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return event_set.queue.popleft()


def by_name(checks):
    return {check.name: check for check in checks}
