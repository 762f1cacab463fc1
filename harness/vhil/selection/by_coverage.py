"""Chooses the tests that run what a diff changes, by a record of coverage."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from unidiff.patch import PatchedFile

from vhil.core.records import UntestedChange
from vhil.core.text import count, one_line, some
from vhil.selection.coverage_record import CoverageRecord, Lines
from vhil.selection.diffs import is_edited_in_place, lay_over, paths_of
from vhil.selection.file_change import FileChange
from vhil.selection.outline import Outline

# How likely a test is to fail, against one that runs the changed lines and most of their file.
_UNLIKELY = 0.05


@dataclass
class Choice:
    likelihood: dict[str, float] = field(default_factory=dict)
    """For each chosen test."""
    left_to_the_map: list[str] = field(default_factory=list)
    """Paths of which coverage cannot tell."""
    judged: list[str] = field(default_factory=list)
    untested: list[UntestedChange] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


class Chooser:
    def __init__(self, record: CoverageRecord, tier: str) -> None:
        self._record = record
        self.tests = {t.nodeid: t for t in record.tests if tier == "nightly" or not t.nightly}
        self._files = set(record.files)
        self._packages = {path.partition("/")[0] for path in record.files}

    def choose(self, diff: list[PatchedFile], covering_set: bool = False) -> Choice:
        choice, changes, untold = Choice(), [], dict[str, list[str]]()
        for file in diff:
            found = self._read(file, diff, choice)
            if isinstance(found, str):
                untold.setdefault(found, []).extend(paths_of(file))
            elif found:
                changes.append(found)
                if found.changes_module_level(self._record):
                    untold.setdefault("code that runs at import changed", []).append(found.path)
        reached = self._reached(changes)
        for change in changes:
            self._choose_for(change, choice, covering_set)
            choice.judged.append(change.path)
            if lines := change.untested(reached):
                choice.untested.append(UntestedChange(file=change.path, lines=lines))
        if any(path in self._files for file in diff for path in paths_of(file)):
            for test in (test for test in self.tests.values() if test.reads_source):
                choice.likelihood.setdefault(test.nodeid, _UNLIKELY)
        for why, paths in untold.items():
            choice.left_to_the_map += paths
            choice.reasons.append(f"{one_line(some(paths))}: {cannot_tell(why)}")
        return choice

    def in_order(self, likelihood: dict[str, float]) -> list[str]:
        """The most failures for each second first. A test may have to start an engine."""
        return sorted(likelihood, key=lambda t: ((self.tests[t].seconds + 1) / likelihood[t], t))

    def _read(
        self, file: PatchedFile, diff: list[PatchedFile], choice: Choice
    ) -> FileChange | str | None:
        """A string says why coverage cannot tell."""
        path = paths_of(file)[-1]
        if not (path.endswith(".py") and path.partition("/")[0] in self._packages):
            return "it is no Python file of the recorded packages"
        ran = {t: lines for t, lines in self._record.by_test(path).items() if t in self.tests}
        if not ran and not _is_named_by_others(file, diff):
            choice.judged.append(path)
            if lines := list(_code_lines(file)):
                choice.untested.append(UntestedChange(file=path, lines=lines))
        if not is_edited_in_place(file) or path not in self._files:
            return "the file is new, renamed or removed"
        if not ran:
            choice.reasons.append(f"{one_line(path)} is imported by no test")
            return None
        if not (edit := lay_over(file, self._record.sources.get(path, ""))):
            return "the record is too old for this diff"
        try:
            return FileChange(path, edit, ran)
        except (SyntaxError, ValueError, RecursionError):
            return "the file does not parse"

    def _reached(self, changes: list[FileChange]) -> set[str]:
        """New functions that changed code calls, or that override one which tests run."""
        new = [function for change in changes for function in change.unrecorded.values()]
        reached = set[str]().union(*(change.names_in_use() for change in changes))
        reached |= {each.node.name for each in new if self._namesakes(each.node.name)}
        for _ in new:
            reached.update(*(each.names for each in new if each.node.name in reached))
        return reached

    def _namesakes(self, name: str) -> set[str]:
        """The tests that run any function of that name, which a new method may override."""
        tests: set[str] = set()
        for path, source in self._record.sources.items():
            if f"def {name}(" in source:
                functions = _outline(source).functions.values()
                bodies = sum(each.body for each in functions if each.node.name == name)
                tests |= {t for t, lines in self._record.by_test(path).items() if lines & bodies}
        return tests & self.tests.keys()

    def _choose_for(self, change: FileChange, choice: Choice, covering_set: bool) -> None:
        bodies, lines = change.bodies, change.lines
        chosen = {test for test, ran in change.ran.items() if ran & bodies}
        everyone = len(chosen)
        if covering_set:
            chosen = self._cover({test: change.ran[test] & bodies for test in chosen})
        fewer = f", and {len(chosen)} of them cover its lines in each kind of configuration"
        for name, function in change.unrecorded.items():
            if "." in name:
                chosen |= self._namesakes(function.node.name) & change.ran.keys()
        if (change.imported or change.unrecorded) and not chosen:
            # Its import must still work. One test is too few, as its parent may have done that.
            chosen = self._cover(dict.fromkeys(change.ran, 1))
        thoroughness = _thoroughness(change.ran)
        for test in chosen:
            own = (_UNLIKELY + thoroughness[test]) * (1 if change.ran[test] & lines else _UNLIKELY)
            choice.likelihood[test] = choice.likelihood.get(test, 0) + own
        what = some(sorted(name.rstrip("'") for name in change.changed))
        told = f"{count(everyone, 'test')} ran {what}" if what else "no code changed"
        smaller = f"{fewer}; only those run, as --covering-set asks" * (
            covering_set and everyone > 0
        )
        choice.reasons.append(one_line(f"{change.path}: {told}{smaller}"))

    def _cover(self, ran: dict[str, Lines]) -> set[str]:
        """Few and quick tests that, in each kind of configuration, run all that any test does."""
        chosen = set()
        for configuration in {self.tests[test].configuration for test in ran}:
            left = {
                t: lines for t, lines in ran.items() if self.tests[t].configuration == configuration
            }
            while left:
                best = min(
                    left, key=lambda t: ((self.tests[t].seconds + 1) / left[t].bit_count(), t)
                )
                chosen.add(best)
                left = {test: rest for test, lines in left.items() if (rest := lines & ~left[best])}
        return chosen


def cannot_tell(why: str) -> str:
    return f"coverage cannot tell, since {why}, so it falls back to the path map"


@lru_cache(maxsize=256)
def _outline(source: str) -> Outline:
    return Outline(source.split("\n"))


def _thoroughness(ran: dict[str, Lines]) -> dict[str, float]:
    """From 0 to 1. A test that runs the file's rarely run lines is the one that is about it."""
    alike = Counter(ran.values())
    runners: Counter[int] = Counter()
    for lines, tests in alike.items():
        runners.update(dict.fromkeys(_numbers(lines), tests))
    weights = {lines: sum(runners[n] ** -0.5 for n in _numbers(lines)) for lines in alike}
    low, high = min(weights.values()), max(weights.values())
    return {test: (weights[lines] - low) / (high - low or 1) for test, lines in ran.items()}


def _numbers(lines: Lines) -> list[int]:
    return [number for number, bit in enumerate(f"{lines:b}"[::-1]) if bit == "1"]


def _code_lines(file: PatchedFile) -> Iterator[int]:
    for row in (row for hunk in file for row in hunk if row.is_added and row.target_line_no):
        if row.value.strip() and not row.value.lstrip().startswith("#"):
            yield row.target_line_no or 0


def _is_named_by_others(file: PatchedFile, diff: list[PatchedFile]) -> bool:
    """So that the change itself may have some test import it."""
    module = paths_of(file)[-1].removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
    package = paths_of(file)[-1].partition("/")[0]
    others = (o for o in diff if o is not file and paths_of(o)[-1].startswith(f"{package}/"))
    added = (row.value for other in others for hunk in other for row in hunk if row.is_added)
    return any(re.search(rf"\b{re.escape(module)}\b", text) for text in added)
