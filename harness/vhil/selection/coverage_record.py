"""The record that `--coverage` leaves in a run folder: which tests ran which lines."""

import gzip
import secrets
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from vhil.core.errors import UsageError
from vhil.core.records import RunInfo
from vhil.results.folder import read_info, write_file
from vhil.results.search import search

PARTS = "coverage-*.vhil"
Lines = int
"""Bit N is line N."""


class RecordedTest(BaseModel):
    nodeid: str
    suite: str
    seconds: float
    nightly: bool = False
    configuration: str = ""
    """Its engines' modes and kinds of parallelism."""
    reads_source: bool = False


class CoverageRecord(BaseModel):
    """Each pytest process writes a part, as JSON in gzip."""

    tests: list[RecordedTest] = []
    """Those that ran to their end."""
    lines: dict[str, dict[str, list[int]]] = {}
    """By path and then by `Lines` in hexadecimal, the places of the tests that ran those."""
    sources: dict[str, str] = {}
    """Of the files that ran, since a diff may be of another version."""
    files: list[str] = []
    """Every Python file of the packages."""

    def add(self, test: RecordedTest, lines: dict[str, Lines]) -> None:
        for path, mask in lines.items():
            self.lines.setdefault(path, {}).setdefault(f"{mask:x}", []).append(len(self.tests))
        self.tests.append(test)

    def by_test(self, path: str) -> dict[str, Lines]:
        found: dict[str, Lines] = {}
        for mask, places in self.lines.get(path, {}).items():
            for nodeid in (self.tests[place].nodeid for place in places):
                found[nodeid] = found.get(nodeid, 0) | int(mask, 16)
        return found

    def write_into(self, target_dir: Path) -> None:
        content = gzip.compress(self.model_dump_json().encode(), compresslevel=3)
        write_file(target_dir / PARTS.replace("*", secrets.token_hex(4)), content)


def as_mask(lines: Iterable[int]) -> Lines:
    return sum(1 << line for line in set(lines) if line > 0)


def find_record(run_dirs: Sequence[Path], target: str) -> tuple[CoverageRecord, RunInfo] | None:
    """The newest, with the other runs of the same stack, such as its shards."""
    runs = [(folder, read_info(folder)) for top in run_dirs for folder in search(top).folders]
    recorded = [
        (info, parts)
        for folder, info in sorted(runs, key=lambda run: run[1].started, reverse=True)
        if info.target == target
        and (parts := [folder / name for name in info.files if Path(name).match(PARTS)])
    ]
    if not recorded:
        return None
    newest, wanted, planned = recorded[0][0], [], set[str]()
    for info, parts in recorded:
        tests = {test.nodeid for test in info.planned}
        if info.packages == newest.packages and tests - planned:
            wanted += parts
            planned |= tests
    return read_record(wanted), newest


def read_record(parts: Iterable[Path]) -> CoverageRecord:
    whole = CoverageRecord()
    for path in parts:
        try:
            part = CoverageRecord.model_validate_json(gzip.decompress(path.read_bytes()))
        except (OSError, EOFError, ValueError, zlib.error):
            raise UsageError(
                f"{path} is missing or corrupt. Fetch the folder again, or record coverage again."
            ) from None
        for file, masks in part.lines.items():
            for mask, places in masks.items():
                shifted = [len(whole.tests) + place for place in places]
                whole.lines.setdefault(file, {}).setdefault(mask, []).extend(shifted)
        whole.tests += part.tests
        whole.sources |= part.sources
        whole.files = part.files
    return whole
