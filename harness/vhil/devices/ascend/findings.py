"""What `vhil doctor` says about an Ascend machine."""

import importlib.util
import os
from collections.abc import Mapping

from vhil.core.device_plugin import Check
from vhil.devices.ascend import ids, installation
from vhil.devices.ascend.installation import IPC_DRIVER, IPC_TOOLKIT, is_older
from vhil.devices.ascend.smi import Table


def chips(table: Table, cards: tuple[int, list[int]] | None, soc_name: str | None) -> Check:
    shown = len({chip.card for chip in table.chips})
    detail = f"{len(table.chips)} x {soc_name or table.chips[0].name} on {shown} card(s)"
    if cards and cards[0] > shown:
        return Check(
            "chips",
            "warn",
            f"{detail}, but `npu-smi info -l` counts {cards[0]} cards",
            "A card may have dropped out. Look for it in the kernel log, and reset or reseat it.",
        )
    return Check("chips", "ok", detail)


def firmware(boards: Mapping[int, Mapping[str, str] | None]) -> Check:
    """`boards` has each card's answer to `npu-smi info -t board`, or None."""
    name = "driver and firmware"
    bounds = installation.driver_fields().get("compatible_version_fw", "")
    mismatches: dict[str, list[str]] = {}
    matches, unread = set(), []
    for card, board in boards.items():
        board = board or {}
        version = board.get("Firmware Version", "NA")
        pair = f"driver {board.get('Software Version')} with firmware {version}"
        verdict = board.get("Compatibility", "NA")
        fits = installation.firmware_fits(version, bounds)
        # How npu-smi spells a mismatch is undocumented, so any verdict but OK counts as one.
        if verdict.upper() not in ("OK", "NA", "N/A", "-", ""):
            mismatches.setdefault(f"{pair} (Compatibility: {verdict})", []).append(str(card))
        elif verdict.upper() == "OK" or fits:
            matches.add(pair)
        elif fits is False:
            mismatches.setdefault(f"{pair} (the driver needs {bounds})", []).append(str(card))
        else:
            unread.append(str(card))
    if mismatches:
        listed = "; ".join(f"{what} on NPU {', '.join(on)}" for what, on in mismatches.items())
        advice = "Install the driver and firmware from the same Ascend HDK release, and reboot."
        return Check(name, "warn", f"mismatch: {listed}", advice)
    if unread or not matches:
        return Check(
            name,
            "unknown",
            f"npu-smi does not say whether they match on NPU {', '.join(unread) or 'any'}",
            "On the host, look at `Compatibility` in `npu-smi info -t board -i NPU`.",
        )
    return Check(name, "ok", "; ".join(sorted(matches)))


def toolkit(versions: Mapping[str, str]) -> Check:
    if "toolkit" in versions:
        return Check("toolkit", "ok", f"CANN {versions['toolkit']}")
    return Check(
        "toolkit",
        "warn",
        f"no ascend_toolkit_install.info was found under {installation.toolkit_home()}",
        "Install CANN and source its set_env.sh, which sets ASCEND_HOME_PATH.",
    )


def device_ipc(versions: Mapping[str, str]) -> Check:
    name = "device IPC"
    driver, cann = versions.get("driver", ""), versions.get("toolkit", "")
    too_old = [
        (f"{part} {have}", f"{part} {need} or later")
        for part, have, need in (("driver", driver, IPC_DRIVER), ("CANN", cann, IPC_TOOLKIT))
        if is_older(have, need)
    ]
    if too_old:
        have, need = (" and ".join(parts) for parts in zip(*too_old, strict=True))
        return Check(
            name,
            "warn",
            f"there is no device IPC with {have}; it needs {need}",
            f"Upgrade to {need}. Until then verl sends weights through host shared memory, and "
            "tests that need device_ipc cannot run.",
        )
    if is_older(driver, IPC_DRIVER) is None:
        return Check(
            name,
            "unknown",
            f"the driver's version ({driver or 'not found'}) cannot be read, so device IPC, which "
            f"needs {IPC_DRIVER} or later, is taken to be absent",
            f"Mount {installation.ROOT / 'driver/version.info'} into this container.",
        )
    return Check(name, "ok", f"driver {driver} has device IPC")


def vllm_plugin() -> list[Check]:
    if importlib.util.find_spec("vllm_ascend") or not importlib.util.find_spec("vllm"):
        return []
    advice = "Install the release of vllm-ascend that goes with this vLLM."
    return [Check("vllm_ascend", "warn", "not found, and vLLM needs it to use an NPU", advice)]


def verl_probe(table: Table) -> list[Check]:
    """verl reads the driver's version from card 1, or one named in a variable, or else raises."""
    cards = {chip.card for chip in table.chips}
    first = os.environ.get("ASCEND_VISIBLE_DEVICES", "").partition(",")[0].strip()
    tried = {1, int(first), int(first) // 2} if first.isdecimal() else {1}
    if cards & tried:
        return []
    return [
        Check(
            "verl's driver probe",
            "warn",
            "verl asks npu-smi about NPU 1, which is not here, and fails before it sends weights",
            f"If you test verl, set ASCEND_VISIBLE_DEVICES={','.join(map(str, sorted(cards)))}.",
        )
    ]


def visibility(value: str, count: int) -> Check:
    read = ids.visible_ids(value, count)
    used = ",".join(map(str, sorted(set(read))))
    if used == value:
        return Check("visibility", "ok", f"{ids.VISIBLE}={value}")
    why = "drops the rest" if read == sorted(set(read)) else "refuses a repeat or a descent"
    return Check(
        "visibility",
        "warn",
        f"{ids.VISIBLE}={value!r} is taken as {used}; CANN itself {why}",
        visibility_advice(count),
    )


def visibility_advice(count: int) -> str:
    return (
        f"Unset it, or list logical ids (0 to {count - 1} here) in ascending order, with no "
        "spaces. In a container these are not the NPU ids that npu-smi shows."
    )
