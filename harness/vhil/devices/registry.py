"""Finds device plugins by entry point."""

from importlib.metadata import entry_points

from vhil.core.device_plugin import DevicePlugin
from vhil.core.errors import UsageError

GROUP = "vhil.devices"


def plugin_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def load_plugin(name: str) -> DevicePlugin:
    if name not in plugin_names():
        raise UsageError(
            f"no device plugin is named {name!r}; installed: {', '.join(plugin_names())}. "
            f"Install a package that registers it under the entry-point group {GROUP}."
        )
    entry = entry_points(group=GROUP)[name]
    try:
        plugin = entry.load()()
    except Exception as error:
        raise UsageError(
            f"the device plugin {name!r} ({entry.value}) cannot be loaded: {error!r}. "
            "Reinstall or remove its package."
        ) from error
    if not isinstance(plugin, DevicePlugin):
        raise UsageError(f"the device plugin {name!r} ({entry.value}) must extend DevicePlugin.")
    return plugin
