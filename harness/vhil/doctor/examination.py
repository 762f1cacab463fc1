"""Everything that `vhil doctor` looks at."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vhil.core.device_plugin import CAPABILITIES, Check, Device, most_together
from vhil.core.errors import ExitCode, MachineFault
from vhil.core.packages import stack_packages
from vhil.core.records import Package
from vhil.doctor.kernel import kernel_check
from vhil.doctor.quick import device_checks, fault_check, setup_checks
from vhil.profiles.choose import Target


@dataclass(frozen=True)
class Examination:
    target: str
    note: str
    system: str
    python: str
    driver: Mapping[str, str]
    packages: Mapping[str, Package]
    devices: Sequence[Device]
    capabilities: Sequence[str]
    checks: Sequence[Check]

    @property
    def fit(self) -> bool:
        return all(check.status != "fail" for check in self.checks)

    @property
    def exit_code(self) -> ExitCode:
        """A retry may find a better machine, but never a stack that was not installed."""
        failed = {check.name for check in self.checks if check.status == "fail"}
        return ExitCode.MACHINE if failed - {"stack"} else ExitCode.USAGE if failed else ExitCode.OK


def examine(target: Target) -> Examination:
    packages = stack_packages(target.profile.environment.get("PYTHONPATH"))
    devices: list[Device] = []
    capabilities: list[str] = []
    try:
        devices = target.plugin.devices()
        capabilities = sorted(target.capabilities)
        checks = device_checks(devices)
    except MachineFault as fault:
        checks = [fault_check("devices", fault)]
    can_run = checks[0].status != "fail"
    if can_run:
        checks.append(_profile_check(target, devices))
    checks += [_stack_check(target, packages), *setup_checks(target.plugin, packages)]
    if can_run and "torch" in packages:
        checks.append(kernel_check(target))
    else:
        detail = "not run: it needs torch and a usable device"
        checks.append(Check("kernel", "unknown", detail, "Fix what failed above."))
    try:
        driver = target.plugin.versions()
    except MachineFault:  # `setup_checks` has reported it.
        driver = {}
    system, python = platform.platform(), platform.python_version()
    return Examination(
        target.name, target.note, system, python, driver, packages, devices, capabilities, checks
    )


def _profile_check(target: Target, devices: Sequence[Device]) -> Check:
    requires = target.profile.requires
    lacking = [
        f"{name} ({CAPABILITIES[name]})"
        for name in requires.capabilities
        if name not in target.capabilities
    ]
    if (usable := most_together([d for d in devices if d.usable])) < requires.devices:
        lacking.append(f"{requires.devices} devices, of which {usable} can be used")
    if not lacking:
        return Check("profile", "ok", f"this machine has what {target.name} requires")
    return Check(
        "profile",
        "fail",
        f"{target.name} requires {'; '.join(lacking)}",
        "Test on a machine that has that, or with a profile whose [requires] suits this one.",
    )


def _stack_check(target: Target, packages: Mapping[str, Package]) -> Check:
    profile = target.profile
    needed = [name for name in ("torch", "vllm", "verl") if name not in profile.without]
    missing = [name for name in needed if name not in packages]
    if not missing:
        return Check("stack", "ok", f"{', '.join(needed)} found")
    # Without verl, the suites that are about vLLM alone still run.
    tolerable = missing == ["verl"] and "verl" not in profile.requires.capabilities
    advice = "Install what is missing, or run vhil in the Python that has it."
    if "verl" in missing:
        advice += ' A runner that has no verl says `without = ["verl"]` in its profile.'
    return Check(
        "stack", "warn" if tolerable else "fail", f"not found: {', '.join(missing)}", advice
    )
