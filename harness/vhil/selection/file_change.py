"""Of one edited file: which functions changed, and which of its changes no test runs."""

import re
from collections.abc import Collection, Iterator
from functools import reduce
from operator import or_

from vhil.selection.coverage_record import CoverageRecord, Lines, as_mask
from vhil.selection.diffs import Edit
from vhil.selection.outline import Function, Outline, own_lines, statements_around


class FileChange:
    """Raises `SyntaxError` if either version is not Python."""

    def __init__(self, path: str, edit: Edit, ran: dict[str, Lines]) -> None:
        self.path, self.ran = path, ran
        self._edit, self._old, self._new = edit, Outline(edit.old), Outline(edit.new)
        self._recorded = self._new if edit.is_recorded_new else self._old
        self._by_anyone = reduce(or_, ran.values(), 0)
        self.imported = {
            name.partition(".")[0] for name, _ in self._old.imports ^ self._new.imports
        }
        """The names that imports now bind otherwise, or newly, or no longer."""
        old, new = self._old.functions, self._new.functions
        self.changed = {
            name
            for name in old | new
            if name not in old
            or name not in new
            or old[name].code != new[name].code
            or new[name].names & self.imported
        }

    def changes_module_level(self, record: CoverageRecord) -> bool:
        """An import is followed to the functions that use it, if nothing else can depend on it."""
        if self._old.rest != self._new.rest:
            return True
        used = set().union(*(each.names for each in self._new.functions.values()))
        added = {name.partition(".")[0] for name, _ in self._new.imports - self._old.imports}
        if added - used - self._new.names_in_rest:  # It is there for its effects, or for others.
            return True
        was_used = set().union(*(each.names for each in self._old.functions.values()))
        lost = {name for name, _ in self._old.imports - self._new.imports}
        if lost & self._new.names_in_rest or lost - was_used - self._old.names_in_rest:
            return True
        module = self.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        return any(
            re.search(rf"\b{module} import (\([^)]*|.*)\b{name}\b|\b{module}\.{name}\b", source)
            for name in lost
            for path, source in record.sources.items()
            if path != self.path and module in source and name in source
        )

    @property
    def bodies(self) -> Lines:
        """Of the changed functions, in the recorded version."""
        functions = self._recorded.functions
        return reduce(or_, (functions[name].body for name in self.changed if name in functions), 0)

    @property
    def lines(self) -> Lines:
        """The changed lines themselves, or what stands for them, in the recorded version."""
        return reduce(or_, (lines for _, _, lines in self._changed_lines()), 0)

    @property
    def unrecorded(self) -> dict[str, Function]:
        """The changed functions that the recorded version lacks."""
        other = self._old if self._edit.is_recorded_new else self._new
        return {name: other.functions[name] for name in self.changed - {*self._recorded.functions}}

    def names_in_use(self) -> set[str]:
        """What the changed functions that tests run will mention."""
        recorded, new = self._recorded.functions, self._new.functions
        run = (n for n in self.changed if n in recorded and recorded[n].body & self._by_anyone)
        return set().union(*(new[name].names for name in run if name in new))

    def untested(self, reached: Collection[str]) -> list[int]:
        """By the diff's numbers. `reached` has the names of new functions that tests will call."""
        return sorted(
            {
                number
                for number, function, lines in self._changed_lines()
                if not (lines & self._by_anyone if lines else function.node.name in reached)
            }
        )

    def _changed_lines(self) -> Iterator[tuple[int, Function, Lines]]:
        """Each with the recorded lines that ran if it does; none in a function that is new."""
        edit = self._edit
        for line, number in edit.added.items():
            found = self._new.function_at(line)
            if found and found[0] in self.changed and _is_code(edit.new[line - 1]):
                name, function = found
                if name not in self._recorded.functions:
                    yield number, function, 0
                elif line < function.node.body[0].lineno:
                    yield number, function, self._recorded.functions[name].body
                else:
                    lines = self._standing_for(function, line)
                    yield number, function, lines or self._recorded.functions[name].body
        for line, number in edit.removed.items():
            found = self._old.function_at(line)
            if found and found[0] in self.changed and found[0] in self._new.functions:
                name, function = found
                lines = 0 if edit.is_recorded_new else _statement_at(function, line)
                if _is_code(edit.old[line - 1]):
                    yield number, function, lines or self._recorded.functions[name].body

    def _standing_for(self, function: Function, line: int) -> Lines:
        """An inserted statement runs if the one before it does, or else the one around it."""
        if self._edit.is_recorded_new:
            return _statement_at(function, line)
        for statement, block in statements_around(function.node, line):
            place = block.index(statement)
            for each in (*block[place::-1], *block[place + 1 :]):
                for old in filter(None, map(self._edit.origin.get, own_lines(each))):
                    if (found := self._old.function_at(old)) and (
                        ran := _statement_at(found[1], old)
                    ):
                        return ran
        return 0


def _statement_at(function: Function, line: int) -> Lines:
    innermost = next(statements_around(function.node, line), None)
    return as_mask(own_lines(innermost[0])) if innermost else 0


def _is_code(text: str) -> bool:
    return bool(text.strip()) and not text.lstrip().startswith("#")
