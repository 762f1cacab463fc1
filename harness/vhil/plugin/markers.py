"""Reads what a test asks of its target."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import pytest

from vhil.core.device_plugin import CAPABILITIES
from vhil.core.errors import UsageError
from vhil.core.spelling import suggest
from vhil.devices.registry import plugin_names

_MARKERS = (
    "devices(n, up_to=n): lease n devices, or as many as the machine has up to `up_to`",
    "needs(*capabilities): skip where the target lacks one",
    "shares_engine(*parameters): run the file's tests with equal values of these one after another",
    "exploratory: tries new inputs in each run, so a failure is newly found, not newly failing",
    "survey: one row of a table; with a baseline in which it passed, to skip is a regression",
    "reads_source: reads the stack's files without running them, so coverage never leaves it out",
    "premerge: run in both tiers, as an unmarked test does",
    "nightly: run in the nightly tier only",
)
_IMPLIED_BY_FIXTURE = {"start_engine": "vllm", "start_server": "vllm", "trainer": "verl"}
_device_markers = cache(plugin_names)


def register_markers(config: pytest.Config) -> None:
    for line in (*_MARKERS, *(f"{name}: run on {name} only" for name in _device_markers())):
        config.addinivalue_line("markers", line)


@dataclass(frozen=True)
class Demands:
    only_on: tuple[str, ...]
    capabilities: tuple[str, ...]
    fewest_devices: int
    most_devices: int
    nightly: bool

    def device_count(self, available: int) -> int:
        return max(self.fewest_devices, min(self.most_devices, available))

    def unmet(self, device: str, capabilities: Collection[str], devices: int) -> str | None:
        """Why the test cannot run on such a target."""
        if self.only_on and device not in self.only_on:
            return f"runs only on {' or '.join(self.only_on)}"
        if lacking := [name for name in self.capabilities if name not in capabilities]:
            return "needs " + ", ".join(f"{name} ({CAPABILITIES[name]})" for name in lacking)
        if self.fewest_devices > devices:
            return f"needs {self.fewest_devices} devices, and the machine has {devices}"
        return None


DEMANDS = pytest.StashKey[Demands]()


def read_demands(item: pytest.Item) -> Demands:
    fewest, most = _devices(item)
    fixtures = getattr(item, "fixturenames", ())
    needs = [need for fixture, need in _IMPLIED_BY_FIXTURE.items() if fixture in fixtures]
    needs += [name for marker in item.iter_markers("needs") for name in _needs(item, marker)]
    if "verl" in needs:
        needs.append("vllm")
    bare = [m for m in item.iter_markers() if m.name in ("premerge", "nightly", *_device_markers())]
    if wrong := [marker.name for marker in bare if marker.args or marker.kwargs]:
        raise UsageError(f"{item.nodeid}: the marker `{wrong[0]}` takes no arguments.")
    names = [marker.name for marker in bare]
    tier = next((name for name in names if name in ("premerge", "nightly")), "premerge")
    only_on = tuple(name for name in _device_markers() if name in names)
    return Demands(only_on, tuple(dict.fromkeys(needs)), fewest, most, tier == "nightly")


def _devices(item: pytest.Item) -> tuple[int, int]:
    marker = item.get_closest_marker("devices")
    if marker is None:
        return 1, 1
    if len(marker.args) == 1 and marker.kwargs.keys() <= {"up_to"}:
        fewest, most = marker.args[0], marker.kwargs.get("up_to", marker.args[0])
        if type(fewest) is type(most) is int and 1 <= fewest <= most:
            return fewest, most
    raise UsageError(
        f"{item.nodeid}: `devices` takes a whole number from 1, as in devices(2) or "
        f"devices(2, up_to=8), not {marker.args + tuple(marker.kwargs.items())}."
    )


def shared_values(item: pytest.Item) -> list[object]:
    """Of the parameters that decide which engine the test asks for."""
    marker = item.get_closest_marker("shares_engine")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if marker and (marker.kwargs or not marker.args):
        raise UsageError(f'{item.nodeid}: name parameters, as in shares_engine("model").')
    for name in marker.args if marker else ():
        if not isinstance(name, str) or name not in parameters:
            advice = suggest(str(name), parameters) if parameters else "Parametrize the test."
            raise UsageError(
                f"{item.nodeid}: `shares_engine` finds no parameter {name!r}. {advice}"
            )
    return [parameters[name] for name in marker.args] if marker else []


def _needs(item: pytest.Item, marker: pytest.Mark) -> tuple[str, ...]:
    if not marker.args or marker.kwargs:
        raise UsageError(f'{item.nodeid}: `needs` takes capabilities, as in needs("graphs").')
    for name in marker.args:
        if not isinstance(name, str) or name not in CAPABILITIES:
            advice = suggest(str(name), CAPABILITIES)
            raise UsageError(f"{item.nodeid}: no capability is named {name!r}. {advice}")
    return marker.args
