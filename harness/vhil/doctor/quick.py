"""The checks that open every run."""

from collections.abc import Mapping, Sequence

from vhil.core.device_plugin import Check, Device, DevicePlugin
from vhil.core.errors import MachineFault
from vhil.core.records import Package
from vhil.doctor.host import host_checks
from vhil.doctor.versions import version_checks


def quick_checks(
    plugin: DevicePlugin, devices: Sequence[Device], packages: Mapping[str, Package]
) -> list[Check]:
    """Only a machine on which nothing can be tested gets a `fail`."""
    return [*device_checks(devices), *setup_checks(plugin, packages)]


def setup_checks(plugin: DevicePlugin, packages: Mapping[str, Package]) -> list[Check]:
    """Those that still say something when the devices cannot be listed."""
    try:
        checks, versions = plugin.checks(), plugin.versions()
    except MachineFault as fault:
        checks, versions = [fault_check("driver", fault)], {}
    return [*checks, *version_checks(packages, versions), *host_checks(plugin.accelerator)]


def fault_check(name: str, error: Exception) -> Check:
    """vhil's errors end with a sentence that says what to do."""
    cause, _, advice = str(error).rpartition(". ")
    if cause:
        return Check(name, "fail", cause, advice)
    return Check(name, "fail", advice, "Check the devices and their driver, then try again.")


def device_checks(devices: Sequence[Device]) -> list[Check]:
    usable = [device for device in devices if device.usable]
    detail = f"{len(usable)} of {len(devices)} usable"
    if usable:
        checks = [Check("devices", "ok", detail)]
    else:
        causes = "; ".join(map(_condition, devices))
        advice = "Reset or replace them, or test on another machine."
        checks = [Check("devices", "fail", f"{detail}: {causes}" if causes else detail, advice)]
    for device in devices if usable else ():
        if device.health != "ok":
            advice = (
                "It is still used. Have it looked at if its tests fail."
                if device.usable
                else "No test is given this device. Reset or replace it."
            )
            checks.append(Check("health", "warn", _condition(device), advice))
    if busy := [device.uid for device in usable if device.in_use]:
        advice = "Tests wait for a device that is in use. If no job should be there, end it."
        checks.append(Check("other tenants", "warn", f"in use: {', '.join(busy)}", advice))
    return checks


def _condition(device: Device) -> str:
    notes = f" ({'; '.join(device.health_notes)})" if device.health_notes else ""
    return f"the health of {device.uid} is {device.health}{notes}"
