"""Turns the suites that a user names into paths for pytest."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.core.locations import ROOT, SUITES, suite_names
from vhil.core.spelling import suggest


def locate_suite(argument: str) -> str:
    """`argument` is a built-in suite's name, a path, or a test id."""
    if argument in suite_names():
        return str(SUITES / argument)
    name, separator, test = argument.partition("::")
    here, built_in = Path(os.path.expanduser(name)).resolve(), ROOT / name  # noqa: PTH111
    if name and os.path.exists(here):  # noqa: PTH110 (a name may be too long)
        return f"{here}{separator}{test}"
    if built_in.is_relative_to(SUITES) and os.path.exists(built_in):  # noqa: PTH110
        return f"{built_in}{separator}{test}"
    raise UsageError(f"{name!r} is neither a suite nor a path. {suggest(name, suite_names())}")


def whole_suites(paths: Sequence[str], folders: Mapping[str, Path]) -> list[str]:
    """`folders` are those that the profile requires."""
    built_in = [name for name in suite_names() if {str(SUITES), str(SUITES / name)} & set(paths)]
    return built_in + [name for name, folder in folders.items() if str(folder) in paths]


def touched_suites(paths: Sequence[str], folders: Mapping[str, Path]) -> list[str]:
    """The built-in suites and the `folders` that these paths or test ids take any part of."""
    chosen = [Path(path.partition("::")[0]).resolve() for path in paths]
    built_in = [
        name
        for name in suite_names()
        if any(p.is_relative_to(SUITES / name) or p in (SUITES, ROOT) for p in chosen)
    ]
    return built_in + [
        name
        for name, folder in folders.items()
        if any(p.is_relative_to(folder) or folder.is_relative_to(p) for p in chosen)
    ]


def shadowed_folders(arguments: Sequence[str]) -> list[str]:
    """A note for each name that is both a built-in suite's and a folder of tests here."""
    return [
        f"{name} is the built-in suite, so the tests in ./{name} did not run. "
        f"To run those, name ./{name}"
        for name in dict.fromkeys(arguments)
        if name in suite_names()
        and Path(name).resolve() != SUITES / name
        and any(Path(name).rglob("*test*.py"))
    ]
