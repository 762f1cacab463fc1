"""Downloads the wheel of one release. Nothing in it is built or run."""

import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.tags import platform_tags

from vhil.core.errors import UsageError
from vhil.releases import settings, uv

# Source is the same in every wheel of a release, so one for another machine will do.
_USUAL_PYTHON = "--python-version=3.11"
_USUAL_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 44))]
_ONE_WHEEL = ("--no-deps", "--only-binary=:all:")


def download(name: str, version: str, folder: Path) -> Path:
    """Gives the wheel's file, or where uv fetched it the folder that it is unpacked in."""
    print(f"vhil: downloading {name}=={version}", file=sys.stderr)
    pip = _pip()
    try:
        if pip and not (settings.uv_has_a_source() and uv.located()):
            return _by_pip(pip, name, version, folder)
        return _by_uv(name, version, folder)
    except uv.CannotInstall as error:
        raise UsageError(
            f"cannot download a wheel of {name}=={version}: {error}\n"
            "Check the version and your index settings, or give a wheel file or a folder."
        ) from None


def _by_uv(name: str, version: str, folder: Path) -> Path:
    def install(*options: str) -> None:
        where = ("--python", sys.executable, "--target", folder)
        uv.call("pip", "install", *_ONE_WHEEL, *where, *options, f"{name}=={version}")

    _here_or_usual(install, "--python-platform=x86_64-manylinux_2_39")
    uv.as_asked(name, SpecifierSet(f"=={version}"), uv.versions_in(folder, name))
    return folder


def _by_pip(pip: list[str], name: str, version: str, folder: Path) -> Path:
    def fetch(*options: str) -> None:
        # Only its log at this level tells of an index that refused.
        command = [*pip, "download", "-vv", "--no-input", "--ignore-requires-python", *_ONE_WHEEL]
        command += ["--dest", str(folder), *options, f"{name}=={version}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            said = "pip said:\n" + "\n".join(done.stderr.strip().splitlines()[-4:])
            statuses = re.findall(r"\b(40[13]) Client Error", done.stdout)
            raise uv.Refused(int(min(statuses)), said) if statuses else uv.CannotInstall(said)

    _here_or_usual(fetch, *(f"--platform={tag}" for tag in (*platform_tags(), *_USUAL_PLATFORMS)))
    return next(folder.glob("*.whl"))


def _here_or_usual(fetch: Callable[..., None], *usual: str) -> None:
    """Asks for this machine's wheel, and failing that for the usual machine's."""
    try:
        fetch()
    except uv.CannotInstall as first:
        if isinstance(first, uv.Refused) and first.status == 401:
            raise
        try:
            fetch(*usual, _USUAL_PYTHON)
        except uv.CannotInstall:
            raise first from None


def _pip() -> list[str] | None:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # An environment made by uv has no pip, but Python ships one that runs from its wheel.
    for wheel in Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl"):
        return [sys.executable, str(wheel / "pip")]
    found = shutil.which("pip3") or shutil.which("pip")
    return [found] if found else None
