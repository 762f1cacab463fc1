"""Makes a work tree ready to import: the user's build command, and bytecode."""

import contextlib
import importlib.util
import os
import py_compile
import shlex
import site
import sys
import venv
import warnings
from pathlib import Path

from vhil.bisect.history import Unusable
from vhil.bisect.tethered import last_line, run_tethered
from vhil.process.linux import describe_exit
from vhil.results.folder import writing

# These would send an install past the build's own environment.
_REDIRECTING = {
    *("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_PYTHON"),
    *("UV_SYSTEM_PYTHON", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT"),
}
# The flags in the header of a .pyc file that Python checks against its source's hash.
_CHECKED_HASH = (0b11).to_bytes(4, "little")


def overlay(folder: Path, variables: dict[str, str]) -> tuple[Path, dict[str, str]]:
    """A new environment that sees the running one's packages, and takes a build's installs."""
    python = folder / "bin" / "python"
    seen = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    with writing(python):
        venv.create(folder, clear=True, symlinks=True)
        [packages] = folder.glob("lib/python*/site-packages")
        # Last by name, so that what a build installs goes first.
        (packages / "~vhil.pth").write_text(
            "".join(f"import site; site.addsitedir({path!a})\n" for path in seen)
        )
        for name in ("pip", "pip3"):
            script = python.with_name(name)
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} -m pip "$@"\n')
            script.chmod(0o755)
    path = [str(python.parent), str(Path(sys.executable).parent), variables.get("PATH", os.defpath)]
    kept = {name: value for name, value in variables.items() if name not in _REDIRECTING}
    return python, kept | {"PATH": os.pathsep.join(path), "VIRTUAL_ENV": str(folder)}


def build(command: str, tree: Path, variables: dict[str, str], log: Path) -> None:
    if status := run_tethered(["/bin/sh", "-c", command], variables, log, cwd=tree):
        raise Unusable(f"the build {describe_exit(status)}: {last_line(log)}")


def drop_orphaned_bytecode(tree: Path) -> None:
    """A removed package's folder, kept by its bytecode, would import as a namespace package."""
    for cache in sorted(tree.rglob("__pycache__"), reverse=True):
        if not _is_inside(cache, tree):
            continue
        with contextlib.suppress(OSError):
            for file in cache.glob("*.pyc"):
                if not (cache.parent / f"{file.name.partition('.')[0]}.py").exists():
                    file.unlink()
            os.removedirs(cache)


def compile_changed(package: Path) -> None:
    """Checked by hash: by time and size, two commits checked out in one second can look alike."""
    for source in package.rglob("*.py"):
        if not _is_inside(source.parent / "__pycache__", package.parent):
            continue
        cached = Path(importlib.util.cache_from_source(str(source)))
        # A file that does not compile is for the test to meet.
        with contextlib.suppress(OSError, py_compile.PyCompileError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            header = _CHECKED_HASH + importlib.util.source_hash(source.read_bytes())
            if not cached.exists() or cached.read_bytes()[4:16] != header:
                cached.unlink(missing_ok=True)
                mode = py_compile.PycInvalidationMode.CHECKED_HASH
                py_compile.compile(str(source), doraise=True, invalidation_mode=mode)


def _is_inside(path: Path, tree: Path) -> bool:
    """A commit or a build may link to a folder of the user's."""
    return Path(os.path.realpath(path)).is_relative_to(tree.resolve())
