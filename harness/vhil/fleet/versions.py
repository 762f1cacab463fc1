"""What must be the same on the driver and on every node."""

import hashlib
from collections.abc import Callable, Mapping

from vhil.core.locations import PACKAGE, SUITES

Versions = Mapping[str, str]


def source_digest() -> str:
    """Two commits share a version number, and a node runs its own copy of the suites."""
    digest = hashlib.sha256()
    own = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(SUITES)]
    for top, files in ((PACKAGE, own), (SUITES, list(SUITES.rglob("*.py")))):
        for file in sorted(files):
            digest.update(bytes(file.relative_to(top)) + b"\0" + file.read_bytes())
    return digest.hexdigest()[:8]


def make_probe() -> Callable[[], Versions]:
    """Ray sends a nested function whole, so this one runs on a node that has no vhil too."""

    def probe() -> "Versions":
        import importlib.metadata
        import sys

        import ray

        found = {"Python": "{}.{}".format(*sys.version_info), "Ray": ray.__version__}
        try:
            found["vhil"] = importlib.metadata.version("vhil")
            source = importlib.import_module("vhil.fleet.versions").source_digest()
            found["vhil"] += f" (source {source})"
        except ImportError as error:
            if "vhil" in found:
                found["vhil"] += f" ({error})"
        return found

    return probe


def differences(ours: Versions, theirs: Versions) -> list[str]:
    return [
        f"{f'{name} {theirs[name]}' if name in theirs else f'no {name}'} where this machine has "
        f"{version}"
        for name, version in ours.items()
        if theirs.get(name) != version
    ]
