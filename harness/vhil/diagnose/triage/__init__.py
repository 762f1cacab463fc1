"""Names the first cause in a log."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.diagnose.triage.result import Triage

__all__ = ["Triage", "triage_files", "triage_text"]


def triage_text(text: str) -> Triage:
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.search(r"\b[\w.]+(?:Error|Exception): .*", line):
            return Triage(True, "python-error", line, number, message=found[0])
    return Triage()


def triage_files(paths: Sequence[Path], offsets: Mapping[Path, int] | None = None) -> Triage:
    parts = (path.read_bytes()[(offsets or {}).get(path, 0) :] for path in paths)
    return triage_text(b"\n".join(parts).decode(errors="replace"))
