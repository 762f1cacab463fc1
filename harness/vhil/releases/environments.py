"""Builds and keeps an environment for a release. The user's own is only read."""

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vhil.core.errors import UsageError
from vhil.core.locations import cache_dir
from vhil.releases import uv, workspace
from vhil.releases.plan import Plan, make_plan, resolve_rest
from vhil.releases.running import CPU_REBUILD, Member, module_name

# Written last: a folder without it is the remains of an interrupted build.
_RECORD = "vhil-environment.json"
# Compiling everything costs minutes, and compiling nothing doubles every start. So bytecode is
# written on first import, and kept here even for code that is linked in.
_BYTECODE = "import sys; sys.dont_write_bytecode = False; sys.pycache_prefix = {!r}\n"


def environment(package: str, version: str, beside: Mapping[str, str] | None = None) -> Path:
    """The python of an environment with that release, and the releases in `beside`.

    The running vhil, device plugins, vLLM and verl are linked in where not replaced; everything
    else stays at the running version where that resolves. A verl that cannot share the
    environment is left out, as `left_out` tells.
    """
    plan = make_plan({**(beside or {}), package: version})
    interpreter = (Path(sys.executable).resolve(), sys.version)
    digest = hashlib.sha256(repr((interpreter, plan)).encode()).hexdigest()[:12]
    folder = cache_dir() / "environments" / f"{package}-{Version(version).public}-{digest}"
    python = folder / "bin" / "python"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ((folder / _RECORD).exists() and python.exists()):
                print(f"vhil: installing {package} {version} into {folder}", file=sys.stderr)
                _build_or_remove(plan, folder, lock.fileno())
    except uv.CannotInstall as error:
        raise uv.CannotInstall(f"cannot install {package} {version}. {error}") from None
    except OSError as error:
        raise UsageError(
            f"cannot build {folder}: {error}. "
            "Set VHIL_CACHE_DIR to a writable folder with free space."
        ) from None
    return python


def left_out(python: Path) -> dict[str, str]:
    """The running stack's packages that an environment lacks, each with the reason."""
    return dict(_record(python)["left_out"])


def variables(python: Path) -> dict[str, str]:
    """This process's variables, for running `python -m vhil` in an environment."""
    modules = _record(python)["modules"]
    # A checkout on PYTHONPATH would be tested in the release's place.
    search_path = [
        entry
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry and not any(Path(entry, module, "__init__.py").exists() for module in modules)
    ]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(search_path),
        # The stack's build tools, such as ninja, are found by name.
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)]),
        "VIRTUAL_ENV": str(python.parents[1]),
    }


def _record(python: Path) -> Any:
    return json.loads((python.parents[1] / _RECORD).read_text())


def _build_or_remove(plan: Plan, folder: Path, lock: int) -> None:
    if (folder / _RECORD).is_file() and not folder.is_symlink():
        # An earlier vhil left no mark but this, which must not outlast the rest.
        (folder / _RECORD).replace(folder / workspace.MARK)
    workspace.renew(folder)
    try:
        _build(plan, folder, lock)
    except BaseException:
        workspace.discard(folder)
        raise


def _build(plan: Plan, folder: Path, lock: int) -> None:
    def install(pins: list[str]) -> None:
        options = ("--no-deps", uv.WHEELS_ONLY, "--python", folder / "bin" / "python")
        uv.call("pip", "install", *options, "--requirements", "-", lines=pins, holding=[lock])

    options = ("--no-project", "--allow-existing", "--python", sys.executable)
    uv.call("venv", *options, folder, holding=[lock])
    [site_packages] = folder.glob("lib/python*/site-packages")
    install([name + specifier for name, specifier in plan.wanted.items()])
    for name, specifier in plan.wanted.items():
        uv.as_asked(name, SpecifierSet(specifier), uv.versions_in(site_packages, name))
    released = [_released(name, site_packages) for name in plan.wanted]
    kept, absent = plan.kept, {}
    scratch = folder / "requirements.txt"
    try:
        pins = resolve_rest(plan, released + kept, scratch)
    except uv.NoSolution as error:
        kept, absent = [member for member in kept if member.name != "verl"], {"verl": str(error)}
        if kept == plan.kept:
            raise
        pins = resolve_rest(plan, released + kept, scratch)
    if pins:
        install(pins)
    for member in kept:
        for path in member.code:
            (site_packages / path.name).symlink_to(path)
        _declare(site_packages, member.name, member.version, member.records)
    for member in released + kept:
        if member.name == CPU_REBUILD:
            # verl refuses to import unless a distribution is named vllm.
            _declare(site_packages, "vllm", f"{Version(member.version).public}+cpu", {})
    # First by name, so that it acts before another .pth file imports anything.
    (site_packages / "00-vhil.pth").write_text(_BYTECODE.format(str(folder / "bytecode")))
    partial = folder / f"{_RECORD}.partial"
    modules = [module_name(name) for name in plan.wanted]
    partial.write_text(json.dumps({"left_out": absent, "modules": modules}))
    partial.rename(folder / _RECORD)


def _released(name: str, site_packages: Path) -> Member:
    [found] = metadata.distributions(name=name, path=[str(site_packages)])
    return Member(name, found.version, (), {}, tuple(found.requires or ()))


def _declare(site_packages: Path, name: str, version: str, records: Mapping[str, str]) -> None:
    """Metadata that owns no file, so that no installer removes anything through a link."""
    folder = site_packages / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    plain = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", "RECORD": ""}
    for file, text in {**plain, **records}.items():
        (folder / file).write_text(text, "utf-8")
