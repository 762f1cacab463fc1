from types import SimpleNamespace

import pynvml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from devices.standins import Card, by_name
from vhil.core.errors import MachineFault, UsageError
from vhil.core.locations import ROOT
from vhil.core.toml import read_toml
from vhil.devices.cuda.host import CudaPlugin
from vhil.devices.cuda.messages import Report, parse_kernel_log
from vhil.profiles.loading import find_profile, load_profile
from vhil.supervisor.leased_devices import LeasedDevices
from vhil.triage import triage_files

VISIBLE = "CUDA_VISIBLE_DEVICES"
LOST = pynvml.NVML_ERROR_GPU_IS_LOST


def plugin_with(machine, *cards):
    machine.nvml.install(*cards)
    return CudaPlugin()


def test_a_machine_without_one_says_what_was_looked_for(machine):
    plugin = CudaPlugin()
    assert not plugin.present()
    with pytest.raises(MachineFault, match="libnvidia-ml"):
        plugin.devices()
    assert (plugin.versions(), plugin.checks()) == ({}, [])


@pytest.mark.parametrize(("error", "advice"), [(18, "upgraded"), (9, "Load"), (4, "access")])
def test_a_broken_driver_is_present(machine, error, advice):
    machine.nvml.init_error = error
    assert CudaPlugin().present()
    with pytest.raises(MachineFault, match=advice):
        CudaPlugin().devices()


@pytest.mark.parametrize(("old_driver", "used"), [(False, 0), (True, 615)])
def test_the_drivers_reserve_is_left_out_where_it_can_be(machine, old_driver, used):
    card = Card("GPU-a", used=0, reserved=615, old_driver=old_driver)
    [device] = plugin_with(machine, card).devices()
    assert (device.memory_used_mb, device.in_use) == (used, False)


def test_no_gpus_is_a_fault(machine):
    with pytest.raises(MachineFault, match="lists no NVIDIA GPU"):
        plugin_with(machine).devices()


def test_hung_nvml_is_a_fault_until_it_answers_again(machine, monkeypatch):
    monkeypatch.setenv("VHIL_DEVICE_QUERY_SECONDS", "1")
    plugin = plugin_with(machine, Card("GPU-a"))
    machine.nvml.responsive.clear()
    with pytest.raises(MachineFault, match="NVML timed out"):
        plugin.devices()
    assert plugin.versions() == {}
    assert plugin.present()
    machine.nvml.responsive.set()
    plugin._nvml._limited._stuck.join()
    assert len(plugin.devices()) == 1
    assert plugin.versions() == {"driver": "580.65.06", "toolkit": "12.8", "firmware": "96.00.74"}


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_named(machine, monkeypatch, value):
    monkeypatch.setenv("VHIL_DEVICE_QUERY_SECONDS", value)
    with pytest.raises(UsageError, match="VHIL_DEVICE_QUERY_SECONDS"):
        plugin_with(machine, Card("GPU-a")).devices()


@pytest.mark.parametrize(
    ("state", "health", "note"),
    [
        ({"rows": (4, 2, 0, 0)}, "ok", ""),
        ({"rows": None, "ecc": None, "total": None}, "ok", ""),
        ({"ecc": 2}, "degraded", "2 uncorrected"),
        ({"rows": (0, 1, 1, 0)}, "bad", "reset"),
        ({"rows": (0, 9, 0, 1)}, "bad", "replacing"),
        ({"rows": None, "retirement_pending": 1}, "bad", "reset"),
        ({"recovery_action": 2}, "bad", "reboot"),
        ({"compute_mode": 2}, "bad", "Prohibited"),
        ({"mig": []}, "bad", "no instance"),
        ({"error": LOST}, "bad", "lost"),
        ({"error": 999}, "bad", "Unknown Error"),
    ],
)
def test_health(machine, state, health, note):
    device, neighbour = plugin_with(machine, Card("GPU-a", **state), Card("GPU-b")).devices()
    assert (device.health, neighbour.health) == (health, "ok")
    assert note in " ".join(device.health_notes)


@pytest.mark.parametrize(
    ("state", "in_use"),
    [
        ({}, False),
        ({"computing": [None]}, True),
        ({"used": 4000}, True),
        ({"used": 2500, "drawing": [1900]}, False),
        ({"used": 4000, "numa_node": 1}, False),
        ({"used": 4000, "numa_node": -1}, True),
        ({"computing": [None], "numa_node": 1}, True),
    ],
)
def test_in_use_goes_by_processes_and_by_memory(machine, state, in_use):
    (device,) = plugin_with(machine, Card("GPU-a", **state)).devices()
    assert device.in_use == in_use


@pytest.mark.parametrize(("numa_node", "leaks"), [(None, 1), (0, 0)])
def test_pages_that_the_kernel_keeps_are_no_leak(machine, monkeypatch, tmp_path, numa_node, leaks):
    monkeypatch.setattr("vhil.supervisor.leased_devices._SETTLE_SECONDS", 0)
    card = Card("GPU-a", numa_node=numa_node)
    profile = load_profile(find_profile("cuda"))
    target = SimpleNamespace(plugin=plugin_with(machine, card), profile=profile, granted=None)
    leased = LeasedDevices(target, tmp_path / "set-aside", print)
    leased.take(1, "a test")

    card.used += 9000

    assert len(leased.leaks()) == leased.is_set_aside("GPU-a") == leaks
    leased.release()


def test_no_binding_is_allowed_that_misreads_processes_or_lacks_numa_nodes():
    needs = map(Requirement, read_toml(ROOT / "pyproject.toml")["project"]["dependencies"])
    [binding] = [need for need in needs if need.name == "nvidia-ml-py"]

    assert list(binding.specifier.filter(["12.535.77", "12.535.161", "12.550.52"])) == ["12.550.52"]


@pytest.mark.parametrize(
    ("value", "indices", "status"),
    [
        ("2,0", [2, 0], "ok"),
        ("GPU-b,GPU-aa1", [2, 0], "ok"),
        ("1, 2,", [1, 2], "ok"),
        ("0,7,1", [0], "warn"),
        ("2,GPU-aa,0", [2], "warn"),
        ("1,1", [1], "warn"),
    ],
)
def test_an_inherited_variable_is_honoured(machine, monkeypatch, tmp_path, value, indices, status):
    monkeypatch.setenv(VISIBLE, value)
    plugin = plugin_with(machine, Card("GPU-aa1"), Card("GPU-aa2"), Card("GPU-b"))
    devices = plugin.devices()
    assert [device.index for device in devices] == indices
    assert plugin.environment(devices, tmp_path)[VISIBLE] == ",".join(map(str, indices))
    assert by_name(plugin.checks())["visibility"].status == status


@pytest.mark.parametrize("value", ["", "-1", "3", "GPU-z"])
def test_a_variable_that_hides_everything_is_named(machine, monkeypatch, value):
    monkeypatch.setenv(VISIBLE, value)
    with pytest.raises(MachineFault, match=f"{VISIBLE}='{value}'"):
        plugin_with(machine, Card("GPU-a")).devices()


def test_indices_among_mixed_models_are_ambiguous(machine, monkeypatch):
    monkeypatch.setenv(VISIBLE, "0")
    plugin = plugin_with(machine, Card("GPU-a", name="T4"), Card("GPU-b"))
    assert by_name(plugin.checks())["visibility"].status == "warn"
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert by_name(plugin.checks())["visibility"].status == "ok"


def test_no_devices_hides_all_without_asking_the_driver(machine, tmp_path):
    assert CudaPlugin().environment([], tmp_path)[VISIBLE] == ""


def test_uuids_are_exported_once_a_gpu_is_lost(machine, tmp_path):
    plugin = plugin_with(machine, Card("GPU-a", error=LOST), Card("GPU-b"))
    assert plugin.environment(plugin.devices()[1:], tmp_path)[VISIBLE] == "GPU-b"


def test_mig_instances_are_devices(machine, monkeypatch, tmp_path):
    instances = [Card("MIG-1", total=9984, used=12), Card("MIG-2", total=9984, computing=[5])]
    plugin = plugin_with(machine, Card("GPU-a", mig=instances))
    devices = plugin.devices()
    assert [(d.uid, d.memory_total_mb, d.in_use) for d in devices] == [
        ("MIG-1", 9984, False),
        ("MIG-2", 9984, True),
    ]
    assert plugin.environment(devices[:1], tmp_path)[VISIBLE] == "MIG-1"
    assert "expert_parallel" not in plugin.capabilities()
    monkeypatch.setenv(VISIBLE, "MIG-2")
    assert [device.uid for device in plugin.devices()] == ["MIG-2"]


@pytest.fixture
def split(machine):
    instances = [Card(f"MIG-{gi}x{ci}", instance=(gi, ci)) for gi, ci in [(1, 0), (1, 1), (10, 0)]]
    card = Card("GPU-aa", mig=instances)
    return card, plugin_with(machine, card, Card("GPU-b", bus_id="00000000:1A:00.0"))


def test_a_mig_instance_works_alone(split):
    assert [device.alone for device in split[1].devices()] == [True, True, True, False]


@pytest.mark.parametrize(
    ("entry", "uids"),
    [("MIG-GPU-aa/1/1", ["MIG-1x1"]), ("MIG-GPU-a/10/0", ["MIG-10x0"]), ("MIG-GPU-aa/2/0", [])],
)
def test_a_mig_instance_can_be_named_by_its_ids(split, monkeypatch, entry, uids):
    monkeypatch.setenv(VISIBLE, f"GPU-b,{entry}")
    assert [device.uid for device in split[1].devices()] == ["GPU-b", *uids]


@pytest.mark.parametrize("privileged", [True, False])
@pytest.mark.parametrize(
    ("instance", "ours"), [((), 1), ((1,), 1), ((1, 0), 1), ((1, 1), 0), ((10,), 0), ((0, 0), 0)]
)
def test_an_xid_goes_to_its_own_mig_instance(
    machine, split, monkeypatch, privileged, instance, ours
):
    card, plugin = split
    monkeypatch.setenv(VISIBLE, "MIG-1x0,GPU-b")
    machine.answer("dmesg", "")
    watch = plugin.watch(plugin.devices())

    if privileged or not instance:
        machine.nvml.raise_xid(card, 94, *instance)
    ids = "".join(f" GPU-{kind}:{n:02}" for kind, n in zip(("I", "CI"), instance, strict=False))
    machine.answer("dmesg", f"[1.0] NVRM: Xid (PCI:0000:9b:00{ids}): 94, pid=7, Contained\n")

    assert [(event.uid, event.hardware) for event in watch.events()] == [("MIG-1x0", True)] * ours
    assert by_name(plugin.checks())["kernel log"].status == ("warn" if ours else "ok")


@pytest.mark.parametrize(
    ("generations", "expected"),
    [
        ([7], set()),
        ([8], {"bfloat16"}),
        ([9, 10], {"bfloat16", "sparse_attention"}),
        ([12], {"bfloat16"}),
        ([9, 7], set()),
    ],
)
def test_capabilities_are_those_of_every_gpu(machine, monkeypatch, generations, expected):
    monkeypatch.setattr("vhil.devices.cuda.host.find_compiler", lambda: "nvcc")
    cards = [Card(f"GPU-{major}", capability=(major, 0)) for major in generations]
    plugin = plugin_with(machine, *cards, Card("GPU-lost", error=LOST))
    assert plugin.capabilities() & {"bfloat16", "sparse_attention"} == expected


@pytest.fixture
def watched(machine):
    ours, other = Card("GPU-a", ecc=1), Card("GPU-b", bus_id="00000000:1A:00.0")
    plugin = plugin_with(machine, ours, other)
    return ours, other, lambda: plugin.watch(plugin.devices()[:1])


@pytest.mark.parametrize(
    ("xid", "hardware"),
    [(13, False), (31, False), (43, False), (45, False), (9999, False), (48, True), (94, True)],
)
def test_only_a_hardware_xid_blames_the_machine(machine, watched, xid, hardware):
    ours, other, start = watched
    watch = start()
    machine.nvml.raise_xid(other, 79)
    assert watch.events() == []
    machine.nvml.raise_xid(ours, xid)
    (event,) = watch.events()
    assert (event.uid, event.hardware) == ("GPU-a", hardware)
    assert event.description.startswith(f"Xid {xid}:")
    assert watch.events() == [event]
    watch.close()
    assert machine.nvml.event_sets == []


@pytest.mark.parametrize(
    ("change", "description"),
    [
        ({"ecc": 3}, "2 new uncorrected ECC"),
        ({"rows": (0, 1, 0, 0)}, "1 newly remapped"),
        ({"recovery_action": 1}, "GPU reset"),
        ({"error": LOST}, "lost"),
    ],
)
def test_a_watch_sees_the_gpu_change(watched, change, description):
    ours, _, start = watched
    watch = start()
    vars(ours).update(change)
    (event,) = watch.events()
    assert event.hardware
    assert description in event.description


def test_the_xid_of_a_gpu_that_no_longer_answers_is_kept(machine, watched):
    ours, _, start = watched
    watch = start()
    machine.nvml.raise_xid(ours, 79)
    ours.error = LOST
    assert "Xid 79" in watch.events()[0].description


def test_without_events_new_xids_come_from_the_kernel_log(machine, watched):
    machine.nvml.offers_events = False
    log = "[1.0] NVRM: Xid (PCI:0000:9b:00): 48, pid=7, old\n"
    machine.answer("dmesg", log)
    watch = watched[2]()
    log += "[2.0] NVRM: Xid (PCI:0000:1a:00): 79, pid=8\n[3.0] NVRM: Xid (PCI:0000:9b:00): 31, x\n"
    machine.answer("dmesg", log)
    assert [(e.description, e.hardware) for e in watch.events()] == [("Xid 31: page fault", False)]
    assert machine.nvml.event_sets == []


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 170), st.integers(0, 255), st.integers(1, 2**22))),
    st.text(),
    st.sampled_from(["\n", " \r\n"]),
)
def test_any_xids_read_back_from_among_other_lines(xids, noise, ending):
    lines = [f"[9.1] NVRM: Xid (PCI:0000:{bus:02X}:00): {xid}, pid={pid}" for xid, bus, pid in xids]
    log = f"{ending}{noise}{ending}".join(["", *lines, ""])
    assert parse_kernel_log(log) == [
        Report(xid, f"0000:{bus:02x}:00", pid) for xid, bus, pid in xids
    ]


@pytest.mark.parametrize(
    ("error", "known"),
    [
        ("invalid configuration argument", True),
        ("invalid argument", True),
        ("an illegal memory access was encountered", False),
        ("no kernel image is available for execution on the device", False),
    ],
)
def test_only_a_refused_launch_is_known_for_zero_tokens(tmp_path, error, known):
    log = tmp_path / "operators.log"
    log.write_text(
        'Traceback (most recent call last):\n  File "workloads.py", line 1, in call\n'
        f"torch.AcceleratorError: CUDA error: {error}\n"
    )
    [issue] = [i for i in load_profile(find_profile("cuda")).known if "zero_tokens" in i.test]

    assert issue.explains(triage_files([log], {}).message) == known
