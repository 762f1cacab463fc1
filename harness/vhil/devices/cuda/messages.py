"""What the NVIDIA driver says in words: Xids, the kernel log and nvidia-smi's errors."""

import re
import shutil
from dataclasses import dataclass
from typing import Literal

from vhil.core.errors import MachineFault
from vhil.devices.limits import excerpt, run_tool

# `note` is neither's fault: it follows another Xid, or reports an error that was corrected.
XidKind = Literal["application", "note", "contained", "reset needed", "lost"]

_XIDS: dict[XidKind, dict[int, str]] = {
    "application": {
        13: "engine exception",
        31: "page fault",
        32: "bad push buffer",
        43: "the GPU stopped processing",
        69: "class error",
    },
    "note": {
        45: "clean-up after another error",
        63: "a row was remapped",
        92: "many single-bit errors",
        154: "the recovery action changed",
    },
    "contained": {94: "contained memory error"},
    "reset needed": {
        48: "double-bit ECC error",
        62: "micro-controller halt",
        64: "row remapping failed",
        95: "uncontained memory error",
        109: "context switch timed out",
        140: "unrecovered ECC error",
        143: "initialisation error",
        **dict.fromkeys((74, 144, 149), "NVLink error"),
        **dict.fromkeys((119, 120), "GSP error"),
    },
    "lost": {79: "the GPU fell off the bus"},
}
_ADDRESS = r"(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
_KERNEL_MESSAGE = (
    re.compile(
        rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}(?: GPU-I:(?P<gi>\d+)(?: GPU-CI:(?P<ci>\d+))?)?[^)]*\): "
        r"(?P<xid>\d+)(?:, pid=(?P<pid>\d+))?"
    ),
    re.compile(rf"NVRM: (?:The NVIDIA )?GPU {_ADDRESS}(?:.*\n.*NVRM: ){{0,2}}.*fallen off the bus"),
)
_SMI_ERROR = re.compile(
    r"^\s*(?:Failed to initialize NVML|NVML library version|Unable to determine the device handle"
    r"|NVIDIA-SMI (?:has failed|couldn't)|No devices (?:were )?found).*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Report:
    """An Xid, or with `xid` None a GPU that fell off the bus without one."""

    xid: int | None
    address: str = ""
    pid: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None

    def reaches(self, gpu_instance: int | None, compute_instance: int | None) -> bool:
        """Whether it concerns that part of its GPU. With no instance named, it concerns all."""
        pairs = (self.gpu_instance, gpu_instance), (self.compute_instance, compute_instance)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    @property
    def kind(self) -> XidKind:
        # The machine is blamed only on evidence, which an Xid that is not listed is not.
        return next((kind for kind, xids in _XIDS.items() if (self.xid or 79) in xids), "note")

    @property
    def hardware(self) -> bool:
        return self.kind not in ("application", "note")

    def __str__(self) -> str:
        meaning = _XIDS[self.kind].get(self.xid or 79, "see NVIDIA's Xid catalogue")
        return f"Xid {self.xid}: {meaning}" if self.xid else meaning


def short_address(bus_id: str) -> str:
    """The kernel's `0000:9b:00` for NVML's `00000000:9B:00.0`."""
    return bus_id.lower().partition(".")[0][-len("0000:00:00") :]


def parse_kernel_log(log: str) -> list[Report]:
    found = [match for pattern in _KERNEL_MESSAGE for match in pattern.finditer(log)]
    reports = []
    for match in sorted(found, key=lambda match: match.start()):
        words = map(match.groupdict().get, ("xid", "pid", "gi", "ci"))
        xid, *rest = (int(word) if word else None for word in words)
        reports.append(Report(xid, short_address(match["address"]), *rest))
    return reports


def read_kernel_log() -> str | None:
    """None where this user may not read it, as in most containers."""
    if not (path := shutil.which("dmesg")):
        return None
    try:
        done = run_tool([path])
    except MachineFault:
        return None
    return None if done.returncode else done.stdout


def parse_smi_error(output: str) -> str | None:
    return excerpt("; ".join(line.strip() for line in _SMI_ERROR.findall(output))) or None
