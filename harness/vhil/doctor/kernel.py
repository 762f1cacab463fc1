"""Runs one kernel on a leased device, the way a test would."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from vhil.core.deferred import call, deferred_imports
from vhil.core.device_plugin import Check
from vhil.core.errors import CannotAttach, MachineFault, VhilError
from vhil.devices.limits import NoAnswer, excerpt
from vhil.doctor.quick import fault_check
from vhil.process.failures import ChildFailure, ChildRaised
from vhil.profiles.choose import Target
from vhil.supervisor import Supervisor

with deferred_imports():
    from vhil.child.kernel_probe import multiply

NAME = "kernel"
_LEASE_SECONDS = 3.0
# Sums of this many of -1, 0 and 1 are exact even in bfloat16, so no tolerance is needed.
_SIZE = 128
_BROKEN_ADVICE = (
    "Check that torch was built for this driver and toolkit. If it was, reset the device."
)


def kernel_check(target: Target) -> Check:
    try:
        with tempfile.TemporaryDirectory(prefix="vhil-doctor-") as logs:
            supervisor = Supervisor(
                _impatient(target), Path(logs), cold=True, notify=lambda message: None
            )
            try:
                return _attempt(supervisor)
            finally:
                supervisor.close()
    except OSError as error:
        advice = "Free some disk space and memory, and try again."
        return Check(NAME, "fail", f"no child could be started: {error}", advice)


def _impatient(target: Target) -> Target:
    """A busy machine is no reason to keep a person waiting."""
    seconds = min(_LEASE_SECONDS, target.profile.limits.lease_seconds)
    limits = target.profile.limits.model_copy(update={"lease_seconds": seconds})
    return replace(target, profile=target.profile.model_copy(update={"limits": limits}))


def _attempt(supervisor: Supervisor) -> Check:
    trial = supervisor.begin("vhil doctor")
    left, right = np.random.default_rng(0).integers(-1, 2, (2, _SIZE, _SIZE))
    try:
        work = call(multiply, left.tolist(), right.tolist())
        product = supervisor.run(work, supervisor.limits.call_seconds)
    except CannotAttach as error:
        advice = "Install this target's stack, or run vhil in the Python that has it."
        return replace(fault_check(NAME, error), advice=advice)
    except VhilError as error:
        if isinstance(error, MachineFault) and not (trial.devices or isinstance(error, NoAnswer)):
            detail = f"not run: {fault_check(NAME, error).detail}"
            return Check(NAME, "unknown", detail, "Run this again when a device is free.")
        return fault_check(NAME, error)
    except ChildFailure as failure:
        return Check(NAME, "fail", _describe(failure), _BROKEN_ADVICE)
    supervisor.end()

    kernel = f"a {supervisor.target.dtype} matrix product on {trial.devices[0]}"
    if wrong := np.count_nonzero(np.asarray(product) != left @ right):
        return Check(NAME, "fail", f"{kernel} has {wrong} wrong value(s)", _BROKEN_ADVICE)
    if events := [event.description for event in trial.events if event.hardware]:
        detail = f"during {kernel}: {'; '.join(events)}"
        return Check(NAME, "fail", detail, "Reset or replace that device.")
    return Check(NAME, "ok", f"{kernel} is exact")


def _describe(failure: ChildFailure) -> str:
    """The log goes with its folder, so what it adds is quoted here."""
    output = "" if isinstance(failure, ChildRaised) else failure.log.read_text(errors="replace")
    quoted = f'; it printed "{excerpt(output)}"' if output.strip() else ""
    return excerpt(failure.summary) + quoted
