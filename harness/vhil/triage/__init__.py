"""Names the first cause in a log.

`source` reads it, `skim` passes over what is uneventful, `lines` and `events` read one line,
`scan` follows the processes, `verdict` picks the cause and `describe` explains it.
The stages load on first use, since a run in which nothing fails never needs them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.triage.result import Triage

__all__ = ["Triage", "triage_files", "triage_text"]


def triage_text(text: str) -> Triage:
    from vhil.triage.analyse import analyse
    from vhil.triage.source import BLOCK_BYTES, split_blocks

    raw = text.encode(errors="replace")
    chunks = (raw[start : start + BLOCK_BYTES] for start in range(0, len(raw), BLOCK_BYTES))
    return analyse([(None, split_blocks(chunks, "the text"))])


def triage_files(paths: Sequence[Path], offsets: Mapping[Path, int] | None = None) -> Triage:
    """The files are one run's; a tie goes to the first. `offsets` gives the byte to begin at."""
    from vhil.triage.analyse import analyse, file_blocks

    return analyse((str(path), file_blocks(path, (offsets or {}).get(path, 0))) for path in paths)
