"""Keeps the Python source of wheels."""

import hashlib
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from vhil.contract.source import COMPILED
from vhil.core.errors import UsageError
from vhil.core.locations import cache_dir
from vhil.releases.download import download


def unpack(wheel: Path) -> Path:
    with _open(wheel) as archive:
        listing = [(item.filename, item.CRC, item.file_size) for item in archive.infolist()]
    digest = hashlib.sha256(repr(listing).encode()).hexdigest()[:24]
    return _cached(f"wheel-{digest}", lambda _, into: _extract(wheel, into))


def fetch(name: str, version: str) -> Path:
    return _cached(
        f"release-{name}-{version}", lambda work, into: _fetch(name, version, work, into)
    )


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


def _fetch(name: str, version: str, work: Path, into: Path) -> None:
    wheel = download(name, version, work / "wheel")
    if wheel.is_file():
        _extract(wheel, into)
        return
    for path in wheel.rglob("*"):
        if path.is_file() and not _is_read(str(path)):
            # Unlinked first, since uv links files to its own cache.
            path.unlink()
            if path.name.endswith(COMPILED):
                path.touch()
    wheel.replace(into)
