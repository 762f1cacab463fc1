"""Compares the installed versions with the table in versions.toml."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vhil.core.device_plugin import Check
from vhil.core.packages import UNKNOWN_VERSION
from vhil.core.records import Package
from vhil.core.toml import read_toml

TABLE = Path(__file__).with_name("versions.toml")


def version_checks(packages: Mapping[str, Package], machine: Mapping[str, str]) -> list[Check]:
    """One for each installed package that the table covers. `machine` is the plugin's versions."""
    installed = {name: package.version for name, package in packages.items()} | dict(machine)
    return [
        _check(name, releases, installed)
        for name, releases in read_toml(TABLE).items()
        if name in packages
    ]


def _check(name: str, releases: Mapping[str, Any], installed: Mapping[str, str]) -> Check:
    title, subject = f"{name} versions", f"{name} {installed[name]}"
    row = next((row for release, row in releases.items() if _fits(installed[name], release)), None)
    if row is None:
        advice = f"That need not be wrong. If tests fail, check what {subject} requires."
        return Check(title, "unknown", f"{subject} is not in vhil's table", advice)
    untried = row.get("untried", {})
    known = {other: versions for other, versions in row.items() if other != "untried"}

    def have(names: Iterable[str]) -> str:
        return ", ".join(f"{other} {installed.get(other, 'not found')}" for other in names)

    def want(names: Iterable[str]) -> str:
        return ", ".join(f"{other} {' or '.join(known[other])}" for other in names)

    wrong, unknown = [], []
    for other, versions in known.items():
        version = installed.get(other, UNKNOWN_VERSION)
        if any(_fits(version, each) for each in versions):
            continue
        if not _is_release(version) or (other in untried and _fits(version, untried[other])):
            unknown.append(other)
        else:
            wrong.append(other)
    if wrong:
        detail = f"mismatch: {subject} goes with {want(wrong)}, but this is {have(wrong)}"
        return Check(title, "warn", detail, f"Install {want(wrong)}, unless this mix is the test.")
    if unknown:
        detail = f"{subject} with {have(unknown)} is not in vhil's table"
        advice = f"That need not be wrong. If tests fail, try {want(unknown)}."
        return Check(title, "unknown", detail, advice)
    return Check(title, "ok", f"{subject} with {have(known)}")


def _parsed(version: str) -> Version | None:
    try:
        return Version(version.partition("+")[0])
    except InvalidVersion:
        return None


def _is_release(version: str) -> bool:
    """A build from source is numbered after the nearest tag, if any, so it proves no mismatch."""
    parsed = _parsed(version)
    from_source = parsed is not None and parsed.is_devrelease and "+g" in version
    return version != UNKNOWN_VERSION and not from_source


def _fits(version: str, known: str) -> bool:
    parsed = _parsed(version)
    if parsed is None:
        return version.lower() == known.lower()
    if known.startswith(("<", ">")):
        return SpecifierSet(known).contains(parsed, prereleases=True)
    return parsed == _parsed(known)
