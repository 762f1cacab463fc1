"""Physical ids key the leases; logical ids go into the visibility variable."""

import re
from collections.abc import Sequence

from vhil.core.device_plugin import Device
from vhil.devices.ascend.smi import Chip, MappedChip

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
# Tells a worker that npu-smi's ids are the device nodes'. A PCIe card's id can be its slot's.
IDS_ARE_PHYSICAL = "VHIL_ASCEND_IDS_ARE_PHYSICAL"


def is_310(chip_name: str) -> bool:
    return chip_name.removeprefix("Ascend").strip().startswith("310")


def is_950(chip_name: str) -> bool:
    return chip_name.removeprefix("Ascend").strip().startswith("950")


def uid(chip: Chip) -> str:
    """From `npu-smi info` alone, so that all jobs agree whichever other queries answer them."""
    if chip.physical is None:
        return f"ascend-card{chip.card}-chip{chip.chip}"
    return f"ascend-{chip.physical}"


def physical_id(device_uid: str) -> int | None:
    number = device_uid.removeprefix("ascend-")
    return int(number) if number.isdecimal() else None


def logical_ids(chips: Sequence[Chip], mapping: Sequence[MappedChip] | None) -> list[int]:
    """One for each chip. The runtime numbers what it can reach from 0, with no gaps."""
    mapped = {(row.card, row.chip): row.logical for row in mapping or () if row.logical is not None}
    if all((chip.card, chip.chip) in mapped for chip in chips):
        order = sorted(mapped, key=mapped.__getitem__)
    else:
        ranked = sorted(chips, key=lambda c: (c.logical or c.physical or 0, c.card, c.chip))
        order = [(chip.card, chip.chip) for chip in ranked]
    return [order.index((chip.card, chip.chip)) for chip in chips]


def visible_value(devices: Sequence[Device]) -> str:
    return ",".join(map(str, sorted(device.index for device in devices)))


def visible_ids(value: str, count: int) -> list[int]:
    """The ids that CANN would read: those before a stray character or an id out of range."""
    ids = []
    for entry in value.split(","):
        number = re.match(r"[0-9]{1,9}", entry)
        if not number or int(number[0]) >= count:
            break
        ids.append(int(number[0]))
        if number[0] != entry:
            break
    return ids
