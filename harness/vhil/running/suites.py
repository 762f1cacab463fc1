"""Turns the suites that a user names into paths for pytest."""

from pathlib import Path

from vhil.errors import UsageError
from vhil.locations import ROOT, SUITES, suite_names
from vhil.spelling import suggest


def locate_suite(argument: str) -> str:
    """`argument` is a built-in suite's name, a path, or a test id."""
    if argument in suite_names():
        return str(SUITES / argument)
    name, separator, test = argument.partition("::")
    here, built_in = Path(name).expanduser().resolve(), ROOT / name
    if name and here.exists():
        return f"{here}{separator}{test}"
    if built_in.is_relative_to(SUITES) and built_in.exists():
        return f"{built_in}{separator}{test}"
    raise UsageError(f"{name!r} is neither a suite nor a path. {suggest(name, suite_names())}")


def whole_suites(paths: list[str]) -> list[str]:
    return [name for name in suite_names() if {str(SUITES), str(SUITES / name)} & set(paths)]
