"""Parsers for what `npu-smi` prints. Each raises `MachineFault` on output that it cannot read."""

import re
from dataclasses import dataclass

from vhil.core.errors import MachineFault
from vhil.devices.limits import excerpt

_MEMORY = re.compile(r"(\d+)\s*/\s*(\d+)$")
_ADVICE_BY_SYMPTOM = {
    "-8020": "Another container holds the device. Stop it, or give this one other devices.",
    "-8005": "Usually another container holds the device; otherwise check that /dev/davinci_manager"
    ", /dev/devmm_svm, /dev/hisi_hdc and the driver's folder are mounted.",
    "shared libraries": "Add the driver's lib64/common and lib64/driver to LD_LIBRARY_PATH.",
}


@dataclass(frozen=True)
class Chip:
    card: int
    chip: int
    name: str
    health: str
    memory_used_mb: int | None
    memory_total_mb: int | None
    physical: int | None
    """The N of /dev/davinciN. The 310P's table does not give it."""
    logical: int | None
    """Only the 310P's table gives it."""


@dataclass(frozen=True)
class ChipProcess:
    card: int
    chip: int
    pid: int
    name: str
    memory_mb: int | None


@dataclass(frozen=True)
class Table:
    version: str | None
    chips: tuple[Chip, ...]
    processes: tuple[ChipProcess, ...] | None
    """None when the output has no process table."""


@dataclass(frozen=True)
class MappedChip:
    card: int
    chip: int
    logical: int | None
    name: str


def unreadable(what: str, output: str) -> MachineFault:
    advice = next(
        (advice for symptom, advice in _ADVICE_BY_SYMPTOM.items() if symptom in output),
        "Run it by hand, and check the driver.",
    )
    said = f'it printed "{excerpt(output)}"' if output.strip() else "it printed nothing"
    return MachineFault(f"cannot read {what} from npu-smi: {said}. {advice}")


def parse_info(output: str) -> Table:
    """`npu-smi info`: two rows a chip, and then the processes."""
    lines = [line.strip() for line in output.splitlines()]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line[:1] == "|"]
    header = next((n for n, row in enumerate(rows) if "Bus-Id" in row), None)
    if header is None:
        raise unreadable("the device table", output)
    end = next((n for n, row in enumerate(rows) if "Process id" in row), len(rows))
    body = rows[header + 1 : end]
    if not body or len(body) % 2:
        raise unreadable("a whole device table", output)
    chips = tuple(_chip(rows[header], *pair) for pair in zip(body[::2], body[1::2], strict=True))
    if len({(chip.card, chip.chip) for chip in chips}) < len(chips):
        raise unreadable("a device table that lists each chip once", output)
    version = re.search(r"\|\s*npu-smi\s.*Version:\s*([^\s|]+)", output)
    processes = tuple(_process(row) for row in rows[end + 1 :] if row[0][:1].isdigit())
    return Table(version[1] if version else None, chips, processes if end < len(rows) else None)


def _chip(header: list[str], first: list[str], second: list[str]) -> Chip:
    # Every whole row has the header's cells, the last being the nothing after its closing bar.
    whole = len(first) == len(second) == len(header) >= 4
    label = re.fullmatch(r"(\d+)\s+(\S.*)", " ".join(first[:-3]))
    ids = " ".join(second[:-3]).split()
    id_names = " ".join(header[:-3]).split()
    if not (whole and label and len(ids) == len(id_names) and all(map(str.isdecimal, ids))):
        raise unreadable("a chip's rows", " | ".join(first + second))
    card = int(label[1])
    numbers = dict(zip(id_names, map(int, ids), strict=True))
    memory = _MEMORY.search(second[-2])
    used, total = (int(memory[1]), int(memory[2])) if memory and int(memory[2]) else (None, None)
    return Chip(
        card=card,
        chip=numbers.get("Chip", 0),
        name=label[2],
        health=first[-3],
        memory_used_mb=used,
        memory_total_mb=total,
        physical=numbers.get("Phy-ID", None if "Device" in numbers else card),
        logical=numbers.get("Device"),
    )


def _process(row: list[str]) -> ChipProcess:
    ids = re.fullmatch(r"(\d+)(?:\s+(\d+))?", row[0])
    if not (ids and len(row) > 4 and row[1].isdecimal()):
        raise unreadable("a process's row", " | ".join(row))
    memory = int(row[3]) if row[3].isdecimal() else None
    return ChipProcess(int(ids[1]), int(ids[2] or 0), int(row[1]), row[2], memory)


def parse_mapping(output: str) -> list[MappedChip]:
    """`npu-smi info -m`, less each card's management controller."""
    rows = [re.split(r"\s{2,}|\t", line.strip()) for line in output.splitlines() if line.strip()]
    header = next((row for row in rows if {"NPU ID", "Chip ID", "Chip Name"} <= set(row)), None)
    if header is None:
        raise unreadable("the chip mapping", output)
    chips = []
    for row in rows[rows.index(header) + 1 :]:
        cells = dict(zip(header, row, strict=False))
        if cells.get("Chip Name", "").lower() == "mcu":
            continue
        logical = cells.get("Chip Logic ID")
        ids = (cells.get("NPU ID", ""), cells.get("Chip ID", ""), logical or "0")
        if len(row) != len(header) or not all(map(str.isdecimal, ids)):
            raise unreadable("the chip mapping", output)
        number = None if logical is None else int(logical)
        chips.append(MappedChip(int(ids[0]), int(ids[1]), number, cells["Chip Name"]))
    if not chips:
        raise unreadable("the chip mapping", output)
    return chips


def parse_fields(output: str, required: str) -> dict[str, str]:
    """The `name : value` lines of `npu-smi info -t ...`. A line with no name goes on the last."""
    fields: dict[str, str] = {}
    name = ""
    for line in output.splitlines():
        key, colon, value = (part.strip() for part in line.partition(":"))
        if colon and key:
            name = key
            fields[name] = value
        elif colon and name:
            fields[name] += f"; {value}"
    if not fields.get(required):
        raise unreadable(f"`{required}`", output)
    return fields


def parse_cards(output: str) -> tuple[int, list[int]]:
    """`npu-smi info -l`: how many cards it declares, and the ids of those that it lists."""
    declared = re.search(r"(?:Total|Card) Count\s*:\s*(\d+)", output)
    if not declared:
        raise unreadable("the card count", output)
    return int(declared[1]), [int(card) for card in re.findall(r"NPU ID\s*:\s*(\d+)", output)]


def soc_name(board: dict[str, str]) -> str:
    """From the fields of `npu-smi info -t board -i CARD -c CHIP`."""
    name = board["Chip Name"]
    name = name if name.startswith("Ascend") else f"Ascend{name}"
    model = board.get("NPU Name", "NA")
    return name if model == "NA" else f"{name}_{model}"
