"""Where vhil's own files are, in a checkout and in a wheel."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# Test ids are relative to this, so they are the same from a checkout and a wheel.
ROOT = PACKAGE if (PACKAGE / "suites").is_dir() else PACKAGE.parents[1]
SUITES = ROOT / "suites"
TARGETS = ROOT / "targets"


def cache_dir() -> Path:
    if chosen := os.environ.get("VHIL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vhil"


def lease_dir() -> Path:
    # Not $TMPDIR: every user and job on the host must arrive at the same folder.
    return Path(os.environ.get("VHIL_LEASE_DIR") or "/tmp/vhil-leases").expanduser().absolute()


def suite_names() -> list[str]:
    return sorted({test.parent.name for test in SUITES.glob("*/test_*.py")})
