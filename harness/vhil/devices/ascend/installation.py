"""The driver's and CANN's version files, and how their versions compare."""

import os
import re
from pathlib import Path

ROOT = Path("/usr/local/Ascend")
IPC_DRIVER = "25.3.RC1"
IPC_TOOLKIT = "8.3.RC1"


def parse_version_file(text: str) -> dict[str, str]:
    """`key=value` lines, with the keys in lower case since the two files differ in that."""
    pairs = (line.partition("=") for line in text.splitlines())
    return {key.strip().lower(): value.strip() for key, equals, value in pairs if equals}


def driver_fields() -> dict[str, str]:
    return _read(ROOT / "driver" / "version.info")


def toolkit_home() -> Path:
    # The default path may hold another CANN than the one in use.
    chosen = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    defaults = (ROOT / "ascend-toolkit" / "latest", ROOT / "cann")
    return Path(chosen) if chosen else next(filter(os.path.isdir, defaults), defaults[0])


def toolkit_version() -> str | None:
    home = toolkit_home()
    for folder in (f"{os.uname().machine}-linux", "aarch64-linux", "x86_64-linux", "."):
        if version := _read(home / folder / "ascend_toolkit_install.info").get("version"):
            return version
    return None


def _read(path: Path) -> dict[str, str]:
    try:
        return parse_version_file(path.read_text("utf-8-sig", errors="replace"))
    except OSError:
        return {}


def version_key(version: str) -> tuple[int, int, int, int] | None:
    """Orders Huawei's versions, which are not PEP 440: 25.3.T9 < 25.3.RC1 < 25.3.RC1.2 < 25.3.0."""
    found = re.match(r"(\d+)\.(\d+)(?:\.(t|rc)?(\d+))?", version.strip().lower())
    if not found:
        return None
    stage = {"t": 0, "rc": 1, None: 2}[found[3]]
    return int(found[1]), int(found[2]), stage, int(found[4] or 0)


def is_older(version: str, minimum: str) -> bool | None:
    """None when either cannot be read."""
    have, need = version_key(version), version_key(minimum)
    return None if have is None or need is None else have < need


def firmware_fits(firmware: str, bounds: str) -> bool | None:
    """Whether it is within the driver's `compatible_version_fw`, such as `[7.0.0,7.1.99]`."""
    ranges = re.findall(r"\[([\d.]+),\s*([\d.]+)\]", bounds)
    if not ranges or version_key(firmware) is None:
        return None
    return any(not is_older(firmware, low) and not is_older(high, firmware) for low, high in ranges)
