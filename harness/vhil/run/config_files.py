"""Finds the pytest configuration file of a user's suite, as pytest does."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest
from _pytest.config.findpaths import load_config_dict_from_file

from vhil.core.errors import UsageError
from vhil.core.locations import ROOT, SUITES

_NAMES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)


def config_file_of(test: str) -> Path | None:
    """`test` is an absolute path or test id. None stands for vhil's own settings."""
    path = Path(test.partition("::")[0])
    if path.is_relative_to(SUITES) or path == ROOT:
        return None
    files = (folder / name for folder in (path, *path.parents) for name in _NAMES)
    return next((file for file in files if _read(file) is not None), None)


def by_config_file(tests: Sequence[str]) -> dict[Path | None, list[str]]:
    """A pytest reads one file, so each entry needs its own. Outer files precede nested ones."""
    found: dict[Path | None, list[str]] = {}
    for test in tests:
        found.setdefault(config_file_of(test), []).append(test)
    return dict(sorted(found.items(), key=lambda each: each[0].parent.parts if each[0] else ()))


def pythonpath_in(file: Path) -> list[str]:
    value = (_read(file) or {}).get("pythonpath", [])
    value = getattr(value, "value", value)  # pytest 9 wraps it.
    try:
        entries = value if isinstance(value, list) else shlex.split(str(value))
    except ValueError as error:
        raise UsageError(f"{file}: cannot read `pythonpath`: {error}. Correct it.") from None
    return [str(entry) for entry in entries]


def _read(file: Path) -> Mapping[str, object] | None:
    try:
        return load_config_dict_from_file(file) if file.is_file() else None
    except (Exception, pytest.fail.Exception) as error:
        reason = str(error).removeprefix(f"{file}:").strip().rstrip(".")
        raise UsageError(
            f"cannot read pytest's settings in {file}: {reason}. "
            "Correct that file, or give the suite a pytest.ini of its own."
        ) from None
