"""Describes the machine and the stack, and checks them, before any test runs."""

import platform
from collections.abc import Iterator
from datetime import datetime, timezone

from vhil.core.device_plugin import most_together
from vhil.core.errors import ExitCode, VhilError
from vhil.core.packages import stack_packages
from vhil.core.records import AcceptedChange, DeviceRecord, Problem, RunInfo
from vhil.core.secrets import redact_arguments
from vhil.doctor import quick_checks
from vhil.profiles.choose import Target
from vhil.profiles.schema import KnownIssue, Quarantine, has_expired
from vhil.run.settings import Settings


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def describe_run(target: Target, settings: Settings) -> RunInfo:
    needed = suites = target.profile.requires.suites_at(settings.tier)
    if (affected := settings.affected_suites) is not None:
        needed = [suite for suite in affected if suite in {*suites, *settings.whole_suites}]
        # Nothing says what a user's suite depends on, so every change calls for it.
        needed += [suite for suite in suites if suite in target.folders]
    whole = [] if settings.pytest_arguments else settings.whole_suites
    return RunInfo(
        target=target.name,
        command=redact_arguments(settings.command),
        tier=settings.tier,
        started=now(),
        required_suites=[suite for suite in needed if suite in whole],
        profile_suites=suites,
        needed_suites=needed,
        warnings=[*settings.notes, *_expired(target, now())],
        selection_reasons=settings.selection_reasons,
        coverage=settings.coverage,
        host=platform.node(),
        python=platform.python_version(),
        dtype=target.dtype,
        emulation=target.profile.device if target.plugin.emulation else None,
        packages=stack_packages(target.profile.environment.get("PYTHONPATH")),
        adaptations=dict(target.plugin.adaptations),
        measurement_limits=target.profile.measurement_limits,
        fail_on_worse=target.profile.fail_on_worse,
        accepted=[
            AcceptedChange(**dict(each) | {"since": each.since.isoformat()})
            for each in target.profile.accepted
        ],
    )


def _expired(target: Target, started: str) -> Iterator[str]:
    entries: list[KnownIssue | Quarantine] = [*target.profile.known, *target.profile.quarantine]
    for entry in entries:
        if has_expired(entry, started):
            what = "quarantine" if isinstance(entry, Quarantine) else "known issue"
            owner = f" Its owner is {entry.owner}." if entry.owner else ""
            yield (
                f"the {what} for {entry.test} expired on {entry.expires}, and excuses nothing."
                f"{owner} Remove it, or give it a later date."
            )


def inspect_machine(target: Target, info: RunInfo) -> None:
    """Fills in the devices. Whatever should stop the run goes into `info.problems`."""
    try:
        devices = target.plugin.devices()
        info.driver = target.plugin.versions()
        info.capabilities = sorted(target.capabilities)
        checks = quick_checks(target.plugin, devices, info.packages)
    except VhilError as error:
        info.problems.append(Problem(message=str(error), exit_code=error.exit_code))
        return
    info.devices = [DeviceRecord.model_validate(device, from_attributes=True) for device in devices]
    for check in checks:
        finding = f"{check.name}: {check.detail.rstrip('.')}. {check.advice}".strip()
        if check.status == "fail":
            info.problems.append(Problem(message=finding, exit_code=ExitCode.MACHINE))
        elif check.status == "warn":
            info.warnings.append(finding)

    requires, usable = target.profile.requires, most_together([d for d in devices if d.usable])
    wanted = f"the profile {target.name} requires"
    if (together := most_together(devices)) < requires.devices <= len(devices):
        message = f"{wanted} {requires.devices} devices; {together} can be used in one test"
        info.problems.append(Problem(message=message, exit_code=ExitCode.REGRESSION))
    elif usable < requires.devices:
        message = f"{wanted} {requires.devices} device(s); {usable} of {len(devices)} are healthy"
        unfit = len(devices) >= requires.devices
        code = ExitCode.MACHINE if unfit else ExitCode.REGRESSION
        info.problems.append(Problem(message=message, exit_code=code))
    if lacking := sorted(set(requires.capabilities) - target.capabilities):
        message = f"{wanted} {', '.join(lacking)}, which this machine lacks"
        info.problems.append(Problem(message=message, exit_code=ExitCode.REGRESSION))
