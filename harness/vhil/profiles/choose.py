"""Turns a target's name, or the lack of one, into a profile and its device plugin."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vhil.core.device_plugin import DevicePlugin
from vhil.core.errors import UsageError
from vhil.core.locations import TARGETS
from vhil.core.secrets import remember
from vhil.devices.registry import load_plugin, plugin_names
from vhil.profiles.loading import find_profile, load_profile, required_folders
from vhil.profiles.schema import Profile

_DECLARED_BY_PROFILE = {"vllm", "verl", "hub", "exclusive"}
_NO_FOLDER_NAMES = (".", "..", "summary.md", "index.html")


@dataclass(frozen=True)
class Target:
    name: str
    argument: str
    """What to pass to `--target` to get this one again, from any folder."""
    profile: Profile
    plugin: DevicePlugin
    note: str = ""
    """How it was chosen, if the user named none."""
    granted: Collection[str] | None = None
    """The uids of the only devices that may be leased, where a scheduler has chosen them."""
    folders: Mapping[str, Path] = field(default_factory=dict)
    """The user's suites that the profile requires, by the names that it gives them."""

    def __post_init__(self) -> None:
        remember({**self.profile.environment, **self.profile.engine})

    @property
    def dtype(self) -> str:
        return self.profile.dtype

    @property
    def block_size(self) -> int:
        return int(self.profile.engine.get("block_size", self.plugin.block_size))

    @cached_property
    def capabilities(self) -> frozenset[str]:
        offered = self.plugin.capabilities() | _DECLARED_BY_PROFILE
        return frozenset(offered - set(self.profile.without))


def resolve_target(
    name: str | None, profile: Profile | None = None, granted: Collection[str] | None = None
) -> Target:
    """A `profile` is one that another machine has read already."""
    if name and profile:
        return Target(Path(name).stem, name, profile, load_plugin(profile.device), granted=granted)
    note = ""
    if name is None:
        name, note = _choose()
    path = find_profile(name)
    if path.stem in _NO_FOLDER_NAMES:
        raise UsageError(
            f"a target is named after its file, and cannot be {path.stem!r}. Rename {path}."
        )
    profile = load_profile(path)
    argument = path.stem if path.parent == TARGETS else str(path)
    folders = required_folders(path, profile)
    return Target(path.stem, argument, profile, load_plugin(profile.device), note, folders=folders)


def _choose() -> tuple[str, str]:
    plugins = {name: load_plugin(name) for name in plugin_names()}
    found = [name for name, plugin in plugins.items() if plugin.accelerator and plugin.present()]
    if not found:
        return "cpu", "no --target was given and no accelerator was found, so the target is cpu"
    if len(found) > 1 or not (TARGETS / f"{found[0]}.toml").exists():
        raise UsageError(
            f"this machine has {' and '.join(found)} devices. "
            "Choose with --target, which takes a built-in target or a profile's path."
        )
    return found[0], f"no --target was given, so the target is the accelerator found: {found[0]}"
