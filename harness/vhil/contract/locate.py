"""Finds a package's source from what the user typed, without importing it."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vhil.contract import wheels
from vhil.contract.source import Release
from vhil.core.errors import UsageError
from vhil.core.packages import UNKNOWN_VERSION, version_in_source, version_of

_FORMS = "Give an installed package's name, a folder, a wheel file or name==version."
_NOT_THE_PRODUCT = {"benchmarks", "docs", "examples", "recipe", "scripts", "test", "tests", "tools"}


def locate(given: str, usual: str | None = None) -> Release:
    """`usual` names the package to choose in a folder that holds several."""
    # A bare name means the installed package even beside a folder of that name, as in a checkout.
    if re.fullmatch(r"[^\W\d][\w-]*", given) and (folder := _installed(given)):
        return _release(folder)
    with suppress(OSError, RuntimeError):  # Not a usable path.
        if given and (path := Path(given).expanduser()).exists():
            return _release(
                _package_in(path.resolve() if path.is_dir() else wheels.unpack(path), usual)
            )
    try:
        wanted = Requirement(given)
    except InvalidRequirement:
        wanted = None
    if wanted is None or wanted.url or given.endswith(".whl"):
        raise UsageError(f"there is no file or folder {given!r}. {_FORMS}")
    match list(wanted.specifier):
        case []:
            raise UsageError(f"{given} is not installed, nor a folder. {_FORMS}")
        case [pin] if pin.operator == "==" and "*" not in pin.version:
            unpacked = wheels.fetch(canonicalize_name(wanted.name), pin.version)
            return _release(_package_in(unpacked, _import_name(wanted.name)))
    raise UsageError(f"{given!r} does not name one version. Write {wanted.name}==VERSION.")


def _import_name(distribution: str) -> str:
    return canonicalize_name(distribution).replace("-", "_")


def _installed(name: str) -> Path | None:
    spec = find_spec(name.replace("-", "_")) or find_spec(_import_name(name))
    for location in map(Path, (spec and spec.submodule_search_locations) or ()):
        # Run from above a checkout, Python takes the checkout's top folder for a package.
        if location.is_dir():
            return _package_in(location.absolute(), location.name)
    return None


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()


def _package_in(folder: Path, usual: str | None) -> Path:
    """The folder itself, or the package that it holds as a checkout or an unpacked wheel does."""
    if _is_package(folder):
        return folder
    inside = [*folder.glob("*"), *folder.glob("src/*")]
    found = {p.name: p for p in inside if _is_package(p) and p.name not in _NOT_THE_PRODUCT}
    for name in (usual, _import_name(folder.name)):
        if name in found:
            return found[name]
    if len(found) == 1:
        return next(iter(found.values()))
    if not found:
        raise UsageError(
            f"{folder} holds no Python package: no folder with an __init__.py. {_FORMS}"
        )
    names = sorted(found)
    raise UsageError(
        f"{folder} holds {len(names)} packages ({', '.join(names[:5])}). "
        f"Name one, as in {found[names[0]]}."
    )


def _release(folder: Path) -> Release:
    origin = folder / "__init__.py"
    # The source goes first, since `__version__` is what a consumer's version checks compare.
    version = version_in_source(origin) or version_of(folder.name, origin)
    return Release(folder, None if version == UNKNOWN_VERSION else version)
