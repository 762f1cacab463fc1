"""A hardware-in-the-loop regression harness for vLLM and verl.

These names, the fixtures, the markers and the device protocol are the public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vhil.checks.logprobs import Mismatch, assert_differs, assert_matches
    from vhil.checks.tensors import assert_same_tensors
    from vhil.child.context import current as child_context
    from vhil.core.device_plugin import Check, Device, DeviceEvent, DevicePlugin, HealthWatch
    from vhil.core.device_worker import DeviceWorker
    from vhil.core.errors import MachineFault
    from vhil.core.generation import prompts

__all__ = [
    "Check",
    "Device",
    "DeviceEvent",
    "DevicePlugin",
    "DeviceWorker",
    "HealthWatch",
    "MachineFault",
    "Mismatch",
    "assert_differs",
    "assert_matches",
    "assert_same_tensors",
    "child_context",
    "prompts",
]

_HOMES = {
    "core.generation": ("prompts",),
    "checks.logprobs": ("Mismatch", "assert_differs", "assert_matches"),
    "checks.tensors": ("assert_same_tensors",),
    "core.device_plugin": ("Check", "Device", "DeviceEvent", "DevicePlugin", "HealthWatch"),
    "core.device_worker": ("DeviceWorker",),
    "core.errors": ("MachineFault",),
    "child.context": ("child_context",),
}


def __getattr__(name: str) -> Any:
    """Lazy, since every child and every pytest run in the environment imports this package."""
    for home, names in _HOMES.items():
        if name in names:
            module = importlib.import_module(f"vhil.{home}")
            return getattr(module, "current" if name == "child_context" else name)
    raise AttributeError(f"module 'vhil' has no attribute {name!r}")
