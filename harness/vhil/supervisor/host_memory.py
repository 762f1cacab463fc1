"""How much of the host's memory a child takes, with all the processes that it has started."""

import contextlib
import re
from pathlib import Path

from vhil.checks.record import Record
from vhil.process.child import Child

_KILOBYTES = re.compile(r"^(\w+):\s+(\d+) kB$", re.MULTILINE)


def measure_host_memory(child: Child, record: Record, name: str = "host_memory") -> None:
    """Files that are only mapped are left out, since the kernel drops those pages at will."""
    sizes = []
    for process in child.processes():
        with contextlib.suppress(OSError):
            files = (Path(f"/proc/{process.pid}", file) for file in ("smaps_rollup", "status"))
            found = _KILOBYTES.findall("".join(file.read_text(errors="replace") for file in files))
            sizes.append({field: int(size) / 1024 for field, size in found})
    if not (sizes := [each for each in sizes if {"VmHWM", "Private_Dirty"} <= each.keys()]):
        return
    # What they share is counted once, since most of it is their one parent's.
    resident = sum(s["Private_Dirty"] for s in sizes) + max(s["Shared_Dirty"] for s in sizes)
    given_back = sum(each["VmHWM"] - each["VmRSS"] for each in sizes)
    record.measure(name, round(resident, 1), unit="MB", kind="memory")
    record.measure(f"{name}_peak", round(resident + given_back, 1), unit="MB", kind="memory")
