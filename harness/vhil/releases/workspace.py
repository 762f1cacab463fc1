"""Folders in the cache that are built anew, and removed only if they bear vhil's mark."""

import contextlib
import os
import shutil
from pathlib import Path

from vhil.core.errors import UsageError

MARK = "made-by-vhil"


def renew(folder: Path) -> None:
    discard(folder)
    if os.path.lexists(folder):
        raise UsageError(
            f"{folder} is in the way, and is not vhil's to remove. "
            "Move it, or set VHIL_CACHE_DIR to another folder."
        )
    folder.mkdir(parents=True)
    (folder / MARK).touch()


def discard(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not folder.is_symlink() and (folder / MARK).is_file():
            for entry in set(folder.iterdir()) - {folder / MARK}:
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
            # Last, so that a removal that is cut short can be finished.
            (folder / MARK).unlink()
        folder.rmdir()
