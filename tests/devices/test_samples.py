"""Real tool output, against the answers recorded beside it."""

import csv
import re
from pathlib import Path

import pytest

from devices.standins import Card, by_name
from vhil.core.errors import MachineFault
from vhil.devices.ascend import ids, installation, smi
from vhil.devices.ascend.host import AscendPlugin
from vhil.devices.cuda.host import CudaPlugin
from vhil.devices.cuda.messages import parse_kernel_log, parse_smi_error

SAMPLES = Path(__file__).parents[2].parent / "shared" / "samples" / "devices"
if not SAMPLES.is_dir():
    pytest.skip("the samples are not on this machine", allow_module_level=True)

with (SAMPLES / "expected.tsv").open() as table:
    ROWS = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
HEALTH = {"OK": "ok", "Warning": "degraded", "Alarm": "bad"}


def info(machine, text, row):
    machine.answer("npu-smi info", text)
    plugin = AscendPlugin()
    devices = plugin.devices()
    assert [device.index for device in devices] == list(range(int(row["logical_devices"])))
    assert len({device.uid for device in devices}) == len(devices)
    assert {device.name for device in devices} == {row["chip_name"]}
    assert [device.health for device in devices] == [HEALTH[h] for h in row["health"].split(",")]
    memory = ",".join(f"{device.memory_used_mb}/{device.memory_total_mb}" for device in devices)
    assert memory == row["memory_used/total_MB"]
    assert plugin.versions().get("driver", "unknown") == row["driver_version"]
    processes = smi.parse_info(text).processes
    listed = ",".join(f"{p.card}.{p.chip}:{p.pid}:{p.name}:{p.memory_mb}" for p in processes or ())
    shown = "unknown" if processes is None else listed or "none"
    assert shown == row["processes(npu.chip:pid:name:MB)"]
    busy = [device.memory_used_mb > 8000 for device in devices]
    assert [device.in_use for device in devices] == busy


def mapping(machine, text, row):
    chips = smi.parse_mapping(text)
    assert len(chips) == int(row["logical_devices"])
    assert {chip.name for chip in chips} == {row["chip_name"]}
    expected = [None] if "no Chip Logic ID" in row["shows"] else list(range(len(chips)))
    assert [chip.logical for chip in chips] == expected


def cards(machine, text, row):
    declared, listed = smi.parse_cards(text)
    assert f"{declared} declared, {len(listed)} listed" == row["logical_devices"]


def chip_board(machine, text, row):
    fields = smi.parse_fields(text, "Chip Name")
    assert fields["Chip Name"] == row["chip_name"]
    assert row["shows"].endswith(f"SoC name is {smi.soc_name(fields)}")


def board_error(machine, text, row):
    with pytest.raises(MachineFault, match="Invalid card id"):
        smi.parse_fields(text, "Software Version")


def board(machine, text, row):
    fields = smi.parse_fields(text, "Software Version")
    assert fields["Software Version"] == row["driver_version"]
    assert f"firmware {fields['Firmware Version']}, Compatibility OK" in row["shows"]
    assert fields["Compatibility"] == "OK"
    assert fields.get("Chip Count", "") == row["logical_devices"]
    assert installation.is_older(fields["Software Version"], installation.IPC_DRIVER)


def health(machine, text, row):
    fields = smi.parse_fields(text, "Error Code")
    assert fields["Health Status"] == row["health"]
    assert f"codes {fields['Error Code']};" in row["shows"]
    assert fields["Error Information"].count("; node type=") == 2


def driver_file(machine, text, row):
    machine.write(machine.ascend / "driver" / "version.info", text)
    assert AscendPlugin().versions() == {"driver": row["driver_version"]}


def toolkit_file(machine, text, row):
    machine.write(machine.folder / "x86_64-linux" / "ascend_toolkit_install.info", text)
    machine.monkeypatch.setenv("ASCEND_HOME_PATH", str(machine.folder))
    expected = re.match(r"CANN version ([^,]+)", row["shows"])[1]
    assert AscendPlugin().versions() == {"toolkit": expected}


def npu_smi_error(machine, text, row):
    assert row["logical_devices"] == "error"
    machine.answer("npu-smi info", text)
    with pytest.raises(MachineFault, match=rf"ret is {row['file'][-9:-4]}.*nother container"):
        AscendPlugin().devices()


def nvidia_smi_error(machine, text, row):
    assert row["logical_devices"] == "error"
    machine.answer("nvidia-smi -L", text, then="exit 18")
    with pytest.raises(MachineFault) as fault:
        CudaPlugin().devices()
    assert parse_smi_error(text) in str(fault.value)
    assert all(line.strip() in str(fault.value) for line in text.splitlines())


def dmesg(machine, text, row):
    (report,) = set(parse_kernel_log(text))
    assert report.kind == row["health"]
    assert report.address in row["shows"]
    assert report.xid is None or f"Xid {report.xid} on PCI {report.address}," in row["shows"]
    assert (report.xid is None) == ("no Xid" in row["shows"])
    assert report.pid is None or row["shows"].endswith(f"pid {report.pid}")
    machine.nvml.install(Card("GPU-a"))
    machine.answer("dmesg", text)
    assert row["health"] in by_name(CudaPlugin().checks())["kernel log"].detail


READERS = {
    "npu-smi-info_": info,
    "npu-smi-info-m_": mapping,
    "npu-smi-info-l_": cards,
    "npu-smi-board-chip_": chip_board,
    "npu-smi-board_error": board_error,
    "npu-smi-board_": board,
    "npu-smi-health_": health,
    "driver-version": driver_file,
    "ascend_toolkit": toolkit_file,
    "npu-smi_error": npu_smi_error,
    "nvidia-smi_error": nvidia_smi_error,
    "dmesg_": dmesg,
}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "  \n", " \t \r\n"], ids=repr)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_sample_gives_the_recorded_answer(machine, row, ending):
    text = (SAMPLES / row["file"]).read_text().replace("\n", ending)
    read = next(reader for start, reader in READERS.items() if row["file"].startswith(start))
    read(machine, text, row)


def test_every_sample_has_a_recorded_answer():
    assert {path.name for path in SAMPLES.glob("*.txt")} == {row["file"] for row in ROWS}


def test_a_container_with_chips_5_and_7_calls_them_0_and_1():
    (path,) = SAMPLES.glob("*container-ids-5-7*")
    chips = smi.parse_info(path.read_text()).chips
    assert [ids.uid(chip) for chip in chips] == ["ascend-5", "ascend-7"]
    assert ids.logical_ids(chips, None) == [0, 1]
