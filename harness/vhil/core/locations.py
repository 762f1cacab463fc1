"""Where vhil's own files are, in a checkout and in a wheel."""

import errno
import os
import tempfile
from itertools import takewhile
from pathlib import Path

from vhil.core.errors import MachineFault, UsageError, VhilError

PACKAGE = Path(__file__).resolve().parents[1]
# Test ids are relative to this, so they are the same from a checkout and a wheel.
ROOT = PACKAGE if (PACKAGE / "suites").is_dir() else PACKAGE.parents[1]
SUITES = ROOT / "suites"
TARGETS = ROOT / "targets"
_LONGEST_SCRATCH_ROOT = 16


def expanded(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise UsageError(f"no home folder is known for {path[:200]!r}. Give a full path.") from None


def cache_dir() -> Path:
    if chosen := os.environ.get("VHIL_CACHE_DIR"):
        return expanded(chosen).absolute()
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache").absolute() / "vhil"


def require_writable(folder: Path, variable: str) -> None:
    """`variable` is the one that moves this cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise cache_error(error, folder, variable) from None


def cache_error(error: OSError, folder: Path, variable: str) -> VhilError:
    machine = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)
    return (MachineFault if machine else UsageError)(
        f"cannot write the cache {folder}: {error.strerror}. Set {variable} to another folder."
    )


def lease_dir() -> Path:
    # Not $TMPDIR: every user and job on the host must arrive at the same folder.
    return expanded(os.environ.get("VHIL_LEASE_DIR") or "/tmp/vhil-leases").absolute()


def top_package(file: Path) -> Path | None:
    """The outermost of the packages that hold this file, found as pytest finds it."""

    def is_package(folder: Path) -> bool:
        return folder.name.isidentifier() and (folder / "__init__.py").is_file()

    return next(reversed(list(takewhile(is_package, file.parents))), None)


def suite_names() -> list[str]:
    return sorted({test.parent.name for test in SUITES.glob("*/test_*.py")})


def scratch_root() -> Path:
    """Short, since sockets are made under it, and a socket's path holds 107 bytes."""
    root = tempfile.gettempdir()
    return Path(root if len(root) <= _LONGEST_SCRATCH_ROOT else "/tmp")
