"""Ascend NPUs, as `npu-smi` and the version files describe them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.core.device_plugin import Check, Device, DevicePlugin, Health
from vhil.core.errors import MachineFault
from vhil.devices.ascend import findings, ids, installation
from vhil.devices.ascend.smi import Chip, Table
from vhil.devices.ascend.tool import NpuSmi, find_npu_smi

DEVICE_NODES = Path("/dev")

_HEALTH: dict[str, Health] = {"ok": "ok", "warning": "degraded", "alarm": "bad", "critical": "bad"}
# Above Linux's ephemeral ports and HCCL's default 60000-60031, so strangers are not there either.
_FIRST_PORT = 61000
_PORTS_A_CHIP = 64
_PORT_BLOCKS = 64


class AscendPlugin(DevicePlugin):
    worker = "vhil.devices.ascend.worker:AscendWorker"
    block_size = 128
    ray_resource = "NPU"
    blocking_environment: Mapping[str, str] = {"ASCEND_LAUNCH_BLOCKING": "1"}
    blocking_needs_eager = True

    def __init__(self) -> None:
        self._smi = NpuSmi()

    def present(self) -> bool:
        return bool(find_npu_smi()) or any(DEVICE_NODES.glob("davinci*"))

    def devices(self) -> list[Device]:
        table = self._smi.read()
        chips = self._visible(table)
        if not chips:
            raise MachineFault(
                f"{ids.VISIBLE}={os.environ.get(ids.VISIBLE)!r} leaves no device visible. "
                f"{findings.visibility_advice(len(table.chips))}"
            )
        return [self._device(table, chip, index) for index, chip in chips.items()]

    def _visible(self, table: Table) -> dict[int, Chip]:
        logical = ids.logical_ids(table.chips, self._smi.mapping())
        chips = dict(zip(logical, table.chips, strict=True))
        inherited = os.environ.get(ids.VISIBLE)
        allowed = logical if inherited is None else ids.visible_ids(inherited, max(logical) + 1)
        return {index: chips[index] for index in sorted(chips) if index in allowed}

    def _device(self, table: Table, chip: Chip, index: int) -> Device:
        health = _HEALTH.get(chip.health.lower(), "unknown")
        notes = []
        if health != "ok":
            notes.append(f"npu-smi says {chip.health or 'nothing'}")
            if faults := self._smi.faults(chip):
                notes.append(
                    f"{faults['Error Code']} {faults.get('Error Information', '')}".strip()
                )
        if chip.memory_total_mb is None:
            notes.append("npu-smi's memory figures cannot be read")
            health = "bad" if health == "bad" else "unknown"
        busy = any((p.card, p.chip) == (chip.card, chip.chip) for p in table.processes or ())
        return Device(
            uid=ids.uid(chip),
            index=index,
            name=chip.name,
            health=health,
            health_notes=tuple(notes),
            memory_used_mb=chip.memory_used_mb,
            memory_total_mb=chip.memory_total_mb,
            in_use=busy or (chip.memory_used_mb or 0) > _idle_memory_mb(chip),
        )

    def capabilities(self) -> set[str]:
        table = self._smi.latest() or self._smi.read()
        # No `compile`: vllm-ascend turns compiling off along with graphs.
        capabilities = {"float16", "graphs", "expandable_segments"}
        if ids.is_310(table.chips[0].name):
            return capabilities
        capabilities |= {"bfloat16", "sleep", "deep_sleep", "expert_parallel"}
        capabilities |= {"mla", "sparse_attention", "async_scheduling", "w8a8"}
        if ids.is_950(table.chips[0].name):
            capabilities.add("mxfp8")
        if findings.device_ipc(self.versions()).status == "ok":
            capabilities.add("device_ipc")
        return capabilities

    def import_environment(self) -> dict[str, str]:
        return {
            # Graph capture refuses 2, which tuning guides recommend.
            **({"TASK_QUEUE_ENABLE": "1"} if os.environ.get("TASK_QUEUE_ENABLE") == "2" else {}),
            # 1 would move the error codes out of the exception, where triage reads them.
            "TORCH_NPU_COMPACT_ERROR_OUTPUT": "0",
            # Before `weight_nz_mode`, this was what let vllm-ascend wake up and take new weights.
            "VLLM_ASCEND_ENABLE_NZ": "0",
        }

    def environment(self, devices: Sequence[Device], log_dir: Path) -> dict[str, str]:
        environment = {
            ids.VISIBLE: ids.visible_value(devices),
            "ASCEND_PROCESS_LOG_PATH": str(log_dir.absolute() / "ascend"),
            "HCCL_IF_IP": "127.0.0.1",
            "HCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        # Each chip has a block of ports, so the lease on the chip covers its ports too.
        if blocks := sorted({_first_port(device) for device in devices}):
            ranges = ",".join(f"{first}-{first + _PORTS_A_CHIP - 1}" for first in blocks)
            environment["HCCL_IF_BASE_PORT"] = str(blocks[0])
            environment["HCCL_HOST_SOCKET_PORT_RANGE"] = ranges
            environment["HCCL_NPU_SOCKET_PORT_RANGE"] = ranges
            table = self._smi.latest()
            environment[ids.IDS_ARE_PHYSICAL] = "1" if table and _ids_are_physical(table) else "0"
        return environment

    def versions(self) -> dict[str, str]:
        table = self._smi.latest()
        board = (self._smi.board(table.chips[0].card) if table else None) or {}
        found = {
            "driver": board.get("Software Version")
            or (table.version if table else None)
            or installation.driver_fields().get("version"),
            "firmware": board.get("Firmware Version"),
            "toolkit": installation.toolkit_version(),
        }
        return {name: value for name, value in found.items() if value and value != "NA"}

    def checks(self) -> list[Check]:
        versions = self.versions()
        table = self._smi.latest()
        if not table:
            return [findings.toolkit(versions)] if self.present() else []
        cards = sorted({chip.card for chip in self._visible(table).values()})
        checks = [
            findings.chips(table, self._smi.cards(), self._smi.soc_name(table.chips[0])),
            findings.firmware({card: self._smi.board(card) for card in cards}),
            findings.toolkit(versions),
        ]
        if not ids.is_310(table.chips[0].name):
            checks.append(findings.device_ipc(versions))
        checks += [*findings.vllm_plugin(), *findings.verl_probe(table)]
        if (inherited := os.environ.get(ids.VISIBLE)) is not None and cards:
            checks.append(findings.visibility(inherited, len(table.chips)))
        if self._smi.hang:
            advice = "Devices are listed from `npu-smi info` alone. Check the driver."
            checks.append(Check("npu-smi", "warn", str(self._smi.hang), advice))
        return checks


def _ids_are_physical(table: Table) -> bool:
    nodes = {node.name for node in DEVICE_NODES.glob("davinci[0-9]*")}
    return nodes == {f"davinci{chip.physical}" for chip in table.chips}


def _idle_memory_mb(chip: Chip) -> int:
    """The driver's own share is up to 1.9 GB on a 310P, 4.2 GB on A2 and A3, 4.4 GB on a 950."""
    return 3072 if ids.is_310(chip.name) else max(5120, (chip.memory_total_mb or 0) * 8 // 100)


def _first_port(device: Device) -> int:
    physical = ids.physical_id(device.uid)
    block = device.index if physical is None else physical
    return _FIRST_PORT + block % _PORT_BLOCKS * _PORTS_A_CHIP
