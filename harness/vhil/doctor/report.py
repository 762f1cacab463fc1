"""An examination as JSON or text, either of which can be pasted into a bug report."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from vhil.core.device_plugin import Device
from vhil.core.records import Package
from vhil.core.secrets import redact
from vhil.core.text import printable
from vhil.doctor.examination import Examination


def as_fields(examination: Examination) -> dict[str, Any]:
    fields = {"target": examination.target, "fit": examination.fit, **asdict(examination)}
    fields["packages"] = {name: each.model_dump() for name, each in examination.packages.items()}
    return fields


def as_text(examination: Examination) -> str:
    facts = {
        "target": examination.target + (f" ({examination.note})" if examination.note else ""),
        "system": examination.system,
        "python": examination.python,
        **examination.driver,
        **{name: _package(package) for name, package in examination.packages.items()},
        "capabilities": ", ".join(examination.capabilities) or "unknown",
    }
    checks: list[tuple[str, str, str]] = []
    for check in examination.checks:
        checks.append((check.status, check.name, check.detail))
        if check.advice:
            checks.append(("", "", f"-> {check.advice}"))
    failed = [check.name for check in examination.checks if check.status == "fail"]
    verdict = f"not fit to test on (see: {', '.join(failed)})" if failed else "fit to test on"
    tables: list[Sequence[Sequence[str]]] = [
        list(facts.items()),
        [_device(device) for device in examination.devices],
        checks,
        [(f"This machine is {verdict}.",)],
    ]
    return "\n\n".join("\n".join(_aligned(rows)) for rows in tables if rows)


def _package(package: Package) -> str:
    commit = f" at {package.commit[:12]}" if package.commit else ""
    state = {True: f", edited ({package.edits})", False: ", not edited", None: ""}[package.edited]
    return package.version + commit + state + (f", in {package.path}" if package.path else "")


def _device(device: Device) -> tuple[str, ...]:
    known = device.memory_used_mb is not None
    memory = f"{device.memory_used_mb} / {device.memory_total_mb} MB" if known else ""
    use = "in use" if device.in_use else ""
    return f"device {device.index}", device.uid, device.name, device.health, memory, use


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[" ".join(printable(redact(cell)).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
