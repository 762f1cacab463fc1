"""A hardware-in-the-loop regression harness for vLLM and verl.

These names, the fixtures, the markers and the device protocol are the public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vhil.checks.generation import prompts
    from vhil.checks.logprobs import Mismatch, assert_differs, assert_matches
    from vhil.checks.tensors import assert_same_tensors
    from vhil.devices.protocol import Check, Device, DeviceEvent, DevicePlugin, HealthWatch
    from vhil.devices.worker import DeviceWorker
    from vhil.errors import MachineFault
    from vhil.stack.context import current as child_context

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
    "checks.generation": ("prompts",),
    "checks.logprobs": ("Mismatch", "assert_differs", "assert_matches"),
    "checks.tensors": ("assert_same_tensors",),
    "devices.protocol": ("Check", "Device", "DeviceEvent", "DevicePlugin", "HealthWatch"),
    "devices.worker": ("DeviceWorker",),
    "errors": ("MachineFault",),
    "stack.context": ("child_context",),
}


def __getattr__(name: str) -> Any:
    """Lazy, since every child and every pytest run in the environment imports this package."""
    for home, names in _HOMES.items():
        if name in names:
            module = importlib.import_module(f"vhil.{home}")
            return getattr(module, "current" if name == "child_context" else name)
    raise AttributeError(f"module 'vhil' has no attribute {name!r}")
