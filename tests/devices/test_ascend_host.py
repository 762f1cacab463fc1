import itertools
import os
import sys

import psutil
import pytest

from devices.standins import Npu, board, by_name, info_table
from vhil.core.errors import MachineFault
from vhil.devices.ascend.host import AscendPlugin

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def plugin_with(machine, *npus, **table):
    machine.answer("npu-smi info", info_table(npus, **table))
    return AscendPlugin()


def test_a_machine_without_one_says_what_was_looked_for(machine):
    plugin = AscendPlugin()
    assert not plugin.present()
    with pytest.raises(MachineFault, match="npu-smi is neither on PATH nor in"):
        plugin.devices()
    assert plugin.versions() == {}
    (machine.dev / "davinci3").touch()
    assert plugin.present()


@pytest.mark.parametrize(
    ("output", "then", "cause"),
    [
        ("", "exit 0", "printed nothing"),
        (info_table([]), "exit 0", "a whole device table"),
        (info_table([Npu(0), Npu(0)]), "exit 0", "each chip once"),
        (info_table([Npu(0)]), "kill -TERM $$", "signal 15"),
        (info_table([Npu(0)]).partition("| NPU  Chip")[0], "exit 3", "exit status 3"),
        ("npu-smi: error while loading shared libraries", "exit 127", "LD_LIBRARY_PATH"),
    ],
)
def test_a_broken_tool_is_present_and_never_an_empty_machine(machine, output, then, cause):
    machine.answer("npu-smi info", output, then)
    assert AscendPlugin().present()
    with pytest.raises(MachineFault, match=cause):
        AscendPlugin().devices()


def test_a_hung_tool_is_ended_and_asked_once(machine, monkeypatch):
    monkeypatch.setenv("VHIL_DEVICE_QUERY_SECONDS", "1")
    machine.answer("npu-smi info", then=f"sleep 600 & echo $! > {machine.folder}/pid; wait")
    plugin = AscendPlugin()
    with pytest.raises(MachineFault, match="`npu-smi info` timed out"):
        plugin.devices()
    plugin.versions()
    plugin.checks()
    assert machine.calls() == ["info"]
    pid = int((machine.folder / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_devices_are_listed_when_the_other_queries_hang(machine, monkeypatch):
    monkeypatch.setenv("VHIL_DEVICE_QUERY_SECONDS", "2")
    machine.answer("npu-smi info -m", then="sleep 600")
    plugin = plugin_with(machine, Npu(5), Npu(7, health="Alarm"))
    assert [(d.uid, d.index) for d in plugin.devices()] == [("ascend-5", 0), ("ascend-7", 1)]
    assert "`npu-smi info -m` timed out" in by_name(plugin.checks())["npu-smi"].detail
    assert machine.calls() == ["info", "info -m"]


@pytest.mark.parametrize(
    ("word", "health"),
    [
        ("Warning", "degraded"),
        ("Alarm", "bad"),
        ("Critical", "bad"),
        ("UNKNOWN", "unknown"),
        ("Fine?", "unknown"),
        ("", "unknown"),
    ],
)
def test_only_ok_is_healthy(machine, word, health):
    machine.answer("npu-smi info -t health -i 2 -c 0", "Error Code : 80E01801\n")
    (device,) = plugin_with(machine, Npu(2, health=word)).devices()
    assert device.health == health
    assert "80E01801" in device.health_notes


def test_unreadable_memory_is_not_healthy(machine):
    (device,) = plugin_with(machine, Npu(0, used="NA")).devices()
    assert (device.health, device.memory_used_mb, device.usable) == ("unknown", None, False)


def test_in_use_goes_by_processes_and_by_memory(machine):
    npus = [
        Npu(0, 0, 0, used=4200),
        Npu(0, 1, 1, processes=((9, "", 110),)),
        Npu(1, 0, 2, used=9000),
    ]
    devices = plugin_with(machine, *npus, layout="a3").devices()
    assert [device.in_use for device in devices] == [False, True, True]


@pytest.mark.parametrize(
    ("value", "uids", "status"),
    [
        ("1", ["ascend-5"], "ok"),
        ("0,2", ["ascend-4", "ascend-7"], "ok"),
        ("2,0", ["ascend-4", "ascend-7"], "warn"),
        ("1,1", ["ascend-5"], "warn"),
        ("0, 1", ["ascend-4"], "warn"),
        ("0 ,1", ["ascend-4"], "warn"),
        ("1,7,2", ["ascend-5"], "warn"),
    ],
)
def test_an_inherited_variable_holds_logical_ids(machine, monkeypatch, value, uids, status):
    monkeypatch.setenv(VISIBLE, value)
    plugin = plugin_with(machine, Npu(4), Npu(5), Npu(7))
    assert [device.uid for device in plugin.devices()] == uids
    assert by_name(plugin.checks())["visibility"].status == status


@pytest.mark.parametrize("value", ["5,7", "", "all", "-1"])
def test_a_variable_that_hides_everything_is_named(machine, monkeypatch, value):
    monkeypatch.setenv(VISIBLE, value)
    with pytest.raises(MachineFault, match=rf"{VISIBLE}='{value}'.*logical ids \(0 to 1 here\)"):
        plugin_with(machine, Npu(5), Npu(7)).devices()


def test_npu_smi_is_not_given_the_variable(machine, monkeypatch):
    monkeypatch.setenv(VISIBLE, "0")
    machine.answer("npu-smi info", info_table([Npu(0)]), f'[ -z "${VISIBLE}" ] || kill $$')
    assert len(AscendPlugin().devices()) == 1


def test_a_child_gets_ascending_logical_ids_and_its_own_plog(machine, tmp_path):
    plugin = plugin_with(machine, *map(Npu, range(4, 16)))
    devices = plugin.devices()
    environment = plugin.environment([devices[10], devices[2]], tmp_path)
    assert environment[VISIBLE] == "2,10"
    assert environment["ASCEND_PROCESS_LOG_PATH"].startswith(f"{tmp_path}{os.sep}")
    assert environment["HCCL_IF_IP"] == "127.0.0.1"
    assert plugin.environment([], tmp_path)[VISIBLE] == ""


def test_two_containers_logical_zeros_share_no_port(machine, tmp_path):
    taken = []
    for card in range(16):
        plugin = plugin_with(machine, Npu(card))
        environment = plugin.environment(plugin.devices(), tmp_path)
        first, last = map(int, environment["HCCL_HOST_SOCKET_PORT_RANGE"].split("-"))
        assert environment[VISIBLE] == "0"
        assert 1024 <= first == int(environment["HCCL_IF_BASE_PORT"]) <= last - 31 < 65489
        taken.append(set(range(first, last + 1)))
    assert not any(one & other for one, other in itertools.combinations(taken, 2))


@pytest.mark.parametrize(("nodes", "physical"), [((1, 2), "1"), ((0, 1), "0")])
def test_a_worker_is_told_whether_ids_are_the_device_nodes(machine, tmp_path, nodes, physical):
    for name in ("_manager", *nodes):
        (machine.dev / f"davinci{name}").touch()
    plugin = plugin_with(machine, Npu(1), Npu(2))
    environment = plugin.environment(plugin.devices(), tmp_path)
    assert environment["VHIL_ASCEND_IDS_ARE_PHYSICAL"] == physical


@pytest.mark.parametrize(
    ("driver", "cann", "status", "named"),
    [
        ("25.2.0", "8.3.RC1", "warn", "driver 25.3.RC1 or later"),
        ("25.3.rc1", "8.2.RC1", "warn", "CANN 8.3.RC1 or later"),
        ("25.3.rc1", "8.3.RC1", "ok", "25.3.rc1"),
        ("25.5.t3.b001", "9.0.1", "ok", "25.5.t3.b001"),
        ("x.x.x", "9.0.1", "unknown", "25.3.RC1"),
    ],
)
def test_device_ipc_goes_by_driver_and_cann(machine, driver, cann, status, named):
    machine.install_cann(cann)
    plugin = plugin_with(machine, Npu(0), version=driver)
    check = by_name(plugin.checks())["device IPC"]
    assert check.status == status
    assert named in check.detail
    assert ("device_ipc" in plugin.capabilities()) == (status == "ok")


def test_a_310p_lacks_bfloat16_and_sleep(machine):
    wanted = {"bfloat16", "sleep", "mla"}
    assert not wanted & plugin_with(machine, Npu(6), layout="310p").capabilities()
    assert wanted <= plugin_with(machine, Npu(6)).capabilities()


def test_the_cann_in_use_outranks_the_default_path(machine, monkeypatch):
    machine.install_cann("8.0.RC1")
    machine.install_cann("8.3.RC1", machine.folder / "mine")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(machine.folder / "mine"))
    machine.answer("npu-smi info -t board -i 5", board("25.2.3", "7.7.0.9"))
    versions = plugin_with(machine, Npu(5)).versions()
    assert versions == {"driver": "25.2.3", "firmware": "7.7.0.9", "toolkit": "8.3.RC1"}


@pytest.mark.parametrize(
    ("answer", "status", "named"),
    [
        (board(), "ok", "7.8.0.5.216"),
        (board(firmware="7.1.0.5", compatibility="INCOMPATIBLE"), "warn", "7.1.0.5"),
        (board(firmware="6.4.0.4", compatibility="NA"), "warn", "[7.0.0,7.9.99]) on NPU 1"),
        (board(firmware="NA", compatibility="NA"), "unknown", "NPU 1"),
        ("Invalid card id.", "unknown", "NPU 1"),
    ],
)
def test_a_firmware_mismatch_on_any_card_is_named(machine, answer, status, named):
    machine.write(machine.ascend / "driver/version.info", "compatible_version_fw=[7.0.0,7.9.99]")
    machine.answer("npu-smi info -t board -i 0", board())
    machine.answer("npu-smi info -t board -i 1", answer)
    check = by_name(plugin_with(machine, Npu(0), Npu(1)).checks())["driver and firmware"]
    assert check.status == status
    assert named in check.detail
    assert ("mismatch" in check.detail) == (status == "warn")


def test_a_card_missing_from_the_table_is_noticed(machine):
    machine.answer("npu-smi info -l", "Total Count : 2\n")
    assert "counts 2 cards" in by_name(plugin_with(machine, Npu(0)).checks())["chips"].detail


def test_a_container_without_card_1_is_told_what_verl_needs(machine, monkeypatch):
    plugin = plugin_with(machine, Npu(5), Npu(7))
    assert "ASCEND_VISIBLE_DEVICES=5,7" in by_name(plugin.checks())["verl's driver probe"].advice
    monkeypatch.setenv("ASCEND_VISIBLE_DEVICES", "5,7")
    assert "verl's driver probe" not in by_name(plugin.checks())


def test_vllm_without_its_ascend_plugin_is_named(machine, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(machine.folder)])
    machine.write(machine.folder / "vllm.py", "")
    assert by_name(plugin_with(machine, Npu(0)).checks())["vllm_ascend"].status == "warn"
    machine.write(machine.folder / "site/vllm_ascend.py", "")
    sys.path.append(str(machine.folder / "site"))
    assert "vllm_ascend" not in by_name(plugin_with(machine, Npu(0)).checks())


def test_a_watch_sees_a_chip_turn_bad_or_vanish(machine):
    plugin = plugin_with(machine, Npu(0), Npu(1), Npu(2))
    watch = plugin.watch(plugin.devices())
    assert watch.events() == []
    machine.answer("npu-smi info", info_table([Npu(0, health="Critical"), Npu(2)]))
    assert [(e.uid, e.hardware) for e in watch.events()] == [("ascend-0", True), ("ascend-1", True)]
