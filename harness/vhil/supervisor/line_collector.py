"""Gathers the lines that children have run, and gives each to the tests that depend on it."""

import contextlib
import json
import tempfile
import tokenize
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from vhil.core.packages import CHECKOUTS
from vhil.core.records import Package
from vhil.process.child import Child
from vhil.process.lines import IN_A_CHILD, ask_to_write, record_lines
from vhil.process.startup import hook_for
from vhil.selection.coverage_record import CoverageRecord, Lines, RecordedTest, as_mask

ByFile = dict[str, Lines]


@dataclass
class _Source:
    """A file that processes write their lines to."""

    file: Path
    read: int = 0
    lasting: ByFile = field(default_factory=dict)
    """What its start and the compiler ran, which counts for every test that uses it."""


class LineCollector:
    def __init__(self, packages: dict[str, Package]) -> None:
        self._packages = {n: Path(p.path) for n, p in packages.items() if n in CHECKOUTS and p.path}
        # coverage.py follows links, and a package may be a tree of them.
        self._folders = {
            f"{folder}/": name
            for name, path in self._packages.items()
            for folder in (path.resolve(), (path / "__init__.py").resolve().parent)
        }
        self._scratch = tempfile.TemporaryDirectory(prefix="vhil-lines-")
        self._parents: dict[str, _Source] = {}
        self._children: dict[Child, tuple[_Source, _Source | None]] = {}
        self._record, self._of_this_test = CoverageRecord(), ByFile()
        self._path_of = cache(self._path)

    @property
    def hook(self) -> str:
        return hook_for(record_lines, *self._folders)

    def file_of_parent(self, name: str) -> Path:
        return self._parents.setdefault(name, _Source(Path(self._scratch.name, name))).file

    def follow(self, child: Child, parent: str | None) -> None:
        """`parent` is the one that it is a copy of."""
        self._children[child] = _Source(child.scratch / IN_A_CHILD), self._parents.get(parent or "")
        child.before_closing = lambda: self._collect(child, is_last=True)

    def mark_started(self, child: Child) -> None:
        self._collect(child, is_start=True)

    def collect_from(self, child: Child) -> None:
        self._collect(child)

    def begin_test(self) -> None:
        self._of_this_test = {}

    def end_test(self, test: RecordedTest) -> None:
        self._record.add(test, self._of_this_test)

    def write_into(self, target_dir: Path) -> None:
        record, self._record = self._record, CoverageRecord()
        for name, folder in self._packages.items():
            for file in folder.rglob("*.py"):
                record.files.append(path := f"{name}/{file.relative_to(folder)}")
                if path in record.lines:
                    with contextlib.suppress(OSError, SyntaxError, UnicodeError):
                        record.sources[path] = _source_of(file)
        if record.tests:
            record.write_into(target_dir)
        self._scratch.cleanup()

    def _collect(self, child: Child, is_start: bool = False, is_last: bool = False) -> None:
        if child not in self._children:
            return
        own, parent = self._children.pop(child) if is_last else self._children[child]
        ask_to_write(own.file)
        _merge(self._of_this_test, self._news(own, is_start))
        _merge(self._of_this_test, own.lasting)
        if parent:
            self._news(parent, is_start=True)
            _merge(self._of_this_test, parent.lasting)

    def _news(self, source: _Source, is_start: bool) -> ByFile:
        news: ByFile = {}
        with contextlib.suppress(FileNotFoundError), source.file.open("rb") as file:
            file.seek(source.read)
            for line in file.read().split(b"\n")[:-1]:
                source.read += len(line) + 1
                with contextlib.suppress(ValueError):  # Its writer was killed halfway.
                    executed, compiled = map(self._masks, json.loads(line))
                    _merge(source.lasting if is_start else news, executed)
                    _merge(source.lasting, compiled)
        return news

    def _masks(self, lines: dict[str, list[int]]) -> ByFile:
        return {path: as_mask(ran) for file, ran in lines.items() if (path := self._path_of(file))}

    def _path(self, file: str) -> str | None:
        """From the root of the package's repository."""
        for folder, name in self._folders.items():
            if file.startswith(folder):
                return f"{name}/{file.removeprefix(folder)}"
        return None


def _source_of(file: Path) -> str:
    with tokenize.open(file) as source:
        return source.read()


def _merge(into: ByFile, more: ByFile) -> None:
    for path, lines in more.items():
        into[path] = into.get(path, 0) | lines
