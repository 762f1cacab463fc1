"""Collects processes' Python stacks."""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from vhil.process.startup import DUMP_STACK_SIGNAL

_ANSWER_SECONDS = 3.0


def collect_stacks(processes: Iterable[psutil.Process], stacks_file: Path) -> str:
    """`stacks_file` is where these processes write their stacks when asked."""
    sections = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            title = " ".join(process.cmdline()).strip()[:120]
            heading = f"--- pid {process.pid} ({process.status()}): {title}"
            sections.append(f"{heading}\n{_stack_of(process, stacks_file)}")
    return "\n".join(sections)


def _stack_of(process: psutil.Process, stacks_file: Path) -> str:
    if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
        return "cannot answer\n"
    status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
    caught = re.search(r"SigCgt:\s*(\w+)", status)
    # The signal would kill a process that has no handler for it.
    if not caught or not int(caught[1], 16) >> (DUMP_STACK_SIGNAL - 1) & 1:
        return "no Python stack\n"
    with stacks_file.open(errors="replace") as stacks:
        stacks.read()
        process.send_signal(DUMP_STACK_SIGNAL)
        text, deadline = "", time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = stacks.read()
            if text and not more:
                break
            text += more
    return text or "did not answer\n"
