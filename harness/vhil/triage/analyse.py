"""Runs the stages of triage over the logs of one run."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.triage.catalog import load_catalog
from vhil.triage.describe import describe
from vhil.triage.result import Triage
from vhil.triage.scan import Scan
from vhil.triage.skim import skim
from vhil.triage.source import Block, read_blocks
from vhil.triage.verdict import Finding, find_cause, first_of

_MOST_FINDINGS = 16


def analyse(
    logs: Iterable[tuple[str | None, Iterable[Block]]], signatures: Sequence[Path] = ()
) -> Triage:
    """Each log comes with its file's name, if it has one."""
    listed = os.environ.get("VHIL_SIGNATURES", "").split(os.pathsep)
    catalog = load_catalog([*signatures, *(Path(path).expanduser() for path in listed if path)])
    findings: list[Finding] = []
    finished = worked = False
    for file, blocks in logs:
        scan = Scan(catalog).read(skim(blocks, catalog))
        finished |= scan.progress.finished_at > 0
        if finding := find_cause(scan, file):
            findings.append(finding)
        worked |= not finding and scan.progress.worked_at > 0
        if len(findings) > _MOST_FINDINGS:
            best = first_of(findings, finished, worked)
            del findings[-2 if findings[-1] is best else -1]
    best = first_of(findings, finished, worked)
    return describe(best, findings) if best else Triage()


def file_blocks(path: Path, offset: int = 0) -> Iterator[Block]:
    try:
        with path.open("rb") as stream:
            yield from read_blocks(stream, str(path), offset)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
