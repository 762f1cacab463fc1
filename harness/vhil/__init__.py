"""A hardware-in-the-loop regression harness for vLLM and verl.

These names are the public API for tests and device plugins. `vhil.workload` has that for children.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vhil.checks.evidence import assert_ran_as
    from vhil.checks.logprobs import assert_differs, assert_matches
    from vhil.checks.modules import assert_modules_match
    from vhil.checks.record import Record
    from vhil.checks.routing import Routed, assert_routed
    from vhil.checks.tensors import assert_same_tensors
    from vhil.child.context import current as child_context
    from vhil.contract import Kind as ContractKind
    from vhil.contract import check_contract, describe_drift
    from vhil.core.deferred import deferred_imports
    from vhil.core.device_plugin import Check, Device, DeviceEvent, DevicePlugin, HealthWatch
    from vhil.core.device_worker import DeviceWorker, Routing, Unsupported
    from vhil.core.engine_spec import CAPTURE_SIZES
    from vhil.core.errors import MachineFault, Mismatch, UsageError
    from vhil.core.generation import Completion, Generation, Logits, prompts
    from vhil.plugin import activate
    from vhil.process.failures import ChildRaised
    from vhil.supervisor.engine import Engine
    from vhil.supervisor.fit import require_model_fits
    from vhil.supervisor.server import Server
    from vhil.supervisor.workloads import OnDevice
else:

    def __getattr__(name: str) -> object:
        from vhil.core.exports import exported

        return exported(__name__, name)


__all__ = [
    "CAPTURE_SIZES",
    "Check",
    "ChildRaised",
    "Completion",
    "ContractKind",
    "Device",
    "DeviceEvent",
    "DevicePlugin",
    "DeviceWorker",
    "Engine",
    "Generation",
    "HealthWatch",
    "Logits",
    "MachineFault",
    "Mismatch",
    "OnDevice",
    "Record",
    "Routed",
    "Routing",
    "Server",
    "Unsupported",
    "UsageError",
    "activate",
    "assert_differs",
    "assert_matches",
    "assert_modules_match",
    "assert_ran_as",
    "assert_routed",
    "assert_same_tensors",
    "check_contract",
    "child_context",
    "deferred_imports",
    "describe_drift",
    "prompts",
    "require_model_fits",
]
