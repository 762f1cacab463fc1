"""Turns the faults and suites that a user names into faults."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.core.locations import ROOT, SUITES, expanded
from vhil.core.spelling import suggest
from vhil.faults.declaration import Fault
from vhil.faults.loading import FILE, built_in_faults, load_faults
from vhil.process.pythonpath import search_last
from vhil.run.config_files import config_file_of, pythonpath_in


def choose_faults(names: Sequence[str], required: Iterable[Path] = ()) -> list[Fault]:
    """The faults in the `required` folders are known by name, as the built-in ones are."""
    known = built_in_faults() + [fault for folder in required for fault in _faults_in(folder)]
    chosen = [fault for name in names for fault in _named(name, known)] if names else known
    unique = {(fault.file, fault.name): fault for fault in chosen}
    return sorted(unique.values(), key=lambda fault: fault.suite)


def shown_test(fault: Fault) -> str:
    start = ROOT if fault.file.is_relative_to(SUITES) else Path.cwd()
    return f"{os.path.relpath(fault.file.parent, start)}/{fault.test}"


def _named(name: str, known: list[Fault]) -> list[Fault]:
    if found := [fault for fault in known if name in (fault.name, fault.suite)]:
        return found
    folder, _, only = name.partition("::")
    if not (folder and os.path.exists(path := expanded(folder).resolve())):  # noqa: PTH110
        valid = {each for fault in known for each in (fault.name, fault.suite)}
        raise UsageError(
            f"no fault, suite or folder is named {name!r}. {suggest(name, valid)} "
            "For a fault of your own, name its suite's folder."
        )
    if path.is_file() and path.name != FILE:
        raise UsageError(f"{folder} is a file. Name the suite's folder, which has its {FILE}.")
    if not (faults := _faults_in(path.parent if path.is_file() else path)):
        raise UsageError(f"{folder} has no {FILE} with a function under @fault. Write one there.")
    if only and only not in (valid := {fault.name for fault in faults}):
        raise UsageError(f"{folder} has no fault named {only!r}. {suggest(only, valid)}")
    return [fault for fault in faults if only in ("", fault.name)]


def _faults_in(folder: Path) -> list[Fault]:
    faults = []
    for file in sorted({*folder.glob(FILE), *folder.glob(f"*/{FILE}")}):
        # As in a child, where it is loaded again.
        if settings := config_file_of(str(file)):
            for entry in pythonpath_in(settings):
                search_last(str(settings.parent / entry))
        faults += load_faults(file)
    return faults
