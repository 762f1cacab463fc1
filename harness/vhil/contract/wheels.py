"""Downloads wheels and keeps their Python source. Nothing in them is built or run."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from packaging.tags import platform_tags

from vhil.contract.source import COMPILED
from vhil.core.errors import UsageError
from vhil.core.locations import cache_dir

_UV_INDEX_SETTINGS = (
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_CONFIG_FILE",
    "UV_FIND_LINKS",
)
# Source is the same in every wheel of a release, so one for another machine will do.
_USUAL_PYTHON = "3.11"
_USUAL_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 44))]


def unpack(wheel: Path) -> Path:
    with _open(wheel) as archive:
        listing = [(item.filename, item.CRC, item.file_size) for item in archive.infolist()]
    digest = hashlib.sha256(repr(listing).encode()).hexdigest()[:24]
    return _cached(f"wheel-{digest}", lambda _, into: _extract(wheel, into))


def fetch(name: str, version: str) -> Path:
    return _cached(f"{name}-{version}", lambda work, into: _download(name, version, work, into))


def _cached(key: str, fill: Callable[[Path, Path], None]) -> Path:
    """Fills a folder aside and renames it, so that an interrupted run leaves no half entry."""
    entry = cache_dir() / "contract" / key
    if entry.is_dir():
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=entry.parent) as work:
            filled = Path(work, "source")
            filled.mkdir()
            fill(Path(work), filled)
            filled.rename(entry)
    except OSError as error:
        if not entry.is_dir():  # Otherwise another run got there first.
            raise UsageError(
                f"cannot write to {entry.parent}: {error.strerror}. "
                "Set VHIL_CACHE_DIR to a writable folder with free space."
            ) from None
    return entry


def _open(wheel: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(wheel)
    except (zipfile.BadZipFile, OSError) as error:
        raise UsageError(
            f"cannot read {wheel} as a wheel: {error}. Give a whole .whl file, or a folder."
        ) from None


def _is_read(name: str) -> bool:
    return name.endswith((".py", ".dist-info/METADATA"))


def _extract(wheel: Path, into: Path) -> None:
    with _open(wheel) as archive:
        for name in archive.namelist():
            if _is_read(name):
                try:
                    archive.extract(name, into)
                except (zipfile.BadZipFile, zlib.error) as error:
                    raise UsageError(f"{wheel} is damaged: {error}. Download it again.") from None
            elif name.endswith(COMPILED) and (into / name).resolve().is_relative_to(into.resolve()):
                # Only its name matters.
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                (into / name).touch()


def _download(name: str, version: str, work: Path, into: Path) -> None:
    pin = f"{name}=={version}"
    print(f"vhil: downloading {pin}", file=sys.stderr)
    pip, uv = _pip(), os.environ.get("UV") or shutil.which("uv")
    if uv and (pip is None or _uv_is_configured()):
        command = [uv, "pip", "install", "--python", sys.executable, "--target", str(into)]
        _run(pin, command, ["--python-platform", "x86_64-manylinux_2_39"])
        for path in into.rglob("*"):
            if path.is_file() and not _is_read(str(path)):
                # Unlinked first, since uv links files to its own cache.
                path.unlink()
                if path.name.endswith(COMPILED):
                    path.touch()
    elif pip:
        platforms = [f"--platform={tag}" for tag in (*platform_tags(), *_USUAL_PLATFORMS)]
        _run(pin, [*pip, "download", "--ignore-requires-python", "--dest", str(work)], platforms)
        _extract(next(work.glob("*.whl")), into)
    else:
        raise UsageError(f"downloading {pin} needs pip or uv. Install one, or give a wheel file.")


def _run(pin: str, command: list[str], elsewhere: list[str]) -> None:
    """Asks for this machine's wheel, and failing that for the usual machine's."""
    command = [*command, "--no-deps", "--only-binary", ":all:", pin]
    errors = []
    for options in ([], [*elsewhere, "--python-version", _USUAL_PYTHON]):
        done = subprocess.run(
            [*command, *options], capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode == 0:
            return
        errors.append("\n".join(done.stderr.strip().splitlines()[-4:]))
    raise UsageError(
        f"cannot download a wheel of {pin}. Check the version and your index settings, "
        f"or give a wheel file or a folder. The installer said:\n{errors[0]}"
    )


def _pip() -> list[str] | None:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # An environment made by uv has no pip, but Python ships one that runs from its wheel.
    for wheel in Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl"):
        return [sys.executable, str(wheel / "pip")]
    found = shutil.which("pip3") or shutil.which("pip")
    return [found] if found else None


def _uv_is_configured() -> bool:
    """Whether the user's index settings are uv's, which pip would not read."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = (Path("uv.toml"), home / "uv" / "uv.toml", Path("/etc/uv/uv.toml"))
    return any(map(os.environ.get, _UV_INDEX_SETTINGS)) or any(file.is_file() for file in files)
