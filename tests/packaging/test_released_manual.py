"""What the manual of 0.1.0 (commit f405183) showed still works.

`released/` holds that manual's examples and its device plugin. Never edit them to get a pass.
"""

import inspect
import pkgutil
import shutil
from pathlib import Path

import pytest

import vhil
import vhil.workload
from rig.runs import VHIL, register_plugin
from vhil.core.engine_spec import Activity, Sent
from vhil.core.toml import read_toml
from vhil.profiles.choose import resolve_target
from vhil.results.folder import read_target
from vhil.supervisor.models import Model, Models
from vhil.supervisor.trainer import Trainer

RELEASED = Path(__file__).with_name("released")
PLUGIN = RELEASED / "vhil-example-device"
NAMES = """Check Device DeviceEvent DevicePlugin DeviceWorker HealthWatch MachineFault Mismatch
    assert_differs assert_matches assert_same_tensors child_context prompts"""
# Each with the arguments that a caller may give by name or by position.
METHODS = {
    Models: {"dense": "seed", "moe": "seed", "get": "role seed"},
    Trainer: {"sync_to": "engine transport bucket_mb extra"},
    vhil.Server: {"ask": "workload args"},
    vhil.Record: {"evidence": "facts", "measure": "name value unit kind limit"},
    vhil.Engine: {
        "generate": "prompts tokens ranks",
        "submit": "prompt tokens rank",
        "on_ranks": "workload args",
        "sleep": "level",
        "wake": "tags",
        **dict.fromkeys(("activity", "weights", "memory", "forget_prefixes"), ""),
        **dict.fromkeys(("wait_until_idle", "close"), ""),
    },
    vhil.DevicePlugin: {
        "environment": "devices log_dir",
        "watch": "devices",
        **dict.fromkeys(("present", "devices", "capabilities", "versions", "checks"), ""),
        "import_environment": "",
    },
    vhil.DeviceWorker: {"select": "position", "graph_class": "", "training_overrides": ""},
}
ATTRIBUTES = {
    Model: "path",
    Sent: "transport buckets",
    Activity: "steps batch_sizes dummy_batches replays",
    vhil.Generation: "cached_tokens",
    vhil.Device: "uid",
    vhil.DevicePlugin: "worker adaptations blocking_environment ray_resource",
    vhil.DeviceWorker: "device_type collective_backend",
}
SUITE = """
def test_fixtures(
    models, start_engine, start_server, trainer, reference, record, target, device_count, seed
):
    assert (target.name, target.dtype, target.profile.device) == ("standin", "float32", "standin")
    assert "float16" in target.capabilities
    assert (device_count, seed) == (1, 0)

@pytest.mark.premerge
@pytest.mark.standin
@pytest.mark.needs("float16")
@pytest.mark.devices(1, up_to=2)
def test_workloads_by_name(on_device, on_devices, device_count):
    assert device_count == 2
    assert on_device("pid", stock=True, timeout=200) != os.getpid()
    assert len(set(on_devices(("pid",), ("pid",)))) == 2

@pytest.mark.parametrize("setup", ["tp1"])
@pytest.mark.parametrize("role", ["dense", "moe"])
def test_role_and_setup(on_device, role, setup):
    assert on_device("pid") != os.getpid()

@pytest.mark.cuda
@pytest.mark.ascend
@pytest.mark.cpu
@pytest.mark.nightly
def test_elsewhere():
    assert False
"""


def test_every_name_is_still_exported():
    assert set(NAMES.split()) <= set(vhil.__all__)
    assert all(getattr(vhil, name) for name in NAMES.split())
    assert pkgutil.resolve_name("vhil.process.hooks:after_import") is vhil.workload.after_import


@pytest.mark.parametrize("owner", METHODS, ids=lambda owner: owner.__name__)
def test_every_method_takes_its_arguments(owner):
    for name, shown in METHODS[owner].items():
        parameters = list(inspect.signature(getattr(owner, name)).parameters.values())[1:]
        count = len(shown.split())

        assert [each.name for each in parameters[:count]] == shown.split(), name
        for added in parameters[count:]:
            assert added.default is not added.empty or added.kind is added.VAR_KEYWORD, name


@pytest.mark.parametrize("owner", ATTRIBUTES, ids=lambda owner: owner.__name__)
def test_every_attribute_is_there(owner):
    assert set(ATTRIBUTES[owner].split()) <= {*dir(owner), *owner.__annotations__}


def test_every_fixture_and_marker_works(rig):
    rig.suite(SUITE)

    run = rig.run("mine", "--tier=nightly", "--", "--strict-markers").ended(0)

    assert run.outcomes == {
        "fixtures": "passed",
        "workloads_by_name": "passed",
        "role_and_setup[dense-tp1]": "passed",
        "role_and_setup[moe-tp1]": "passed",
        "elsewhere": "skipped",
    }


def test_the_profiles_mean_what_they_did():
    runner = resolve_target(str(RELEASED / "runner.toml")).profile
    report = resolve_target(str(RELEASED / "report.toml")).profile

    assert (runner.device, runner.requires.devices) == ("ascend", 8)
    assert "hub" in runner.without
    assert (str(runner.models.moe.path), runner.models.moe.layers) == ("/models/Qwen3-30B-A3B", 4)
    assert 'assert scoring_func == "softmax"' in [known.cause for known in runner.known]
    assert (report.device, report.models.dense.layers) == ("cpu", 2)
    assert report.models.dense.hub == "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def real_stack(rig):
    rig.use_the_real_stack()
    shutil.copytree(RELEASED / "my_suite", rig.root / "my_suite")
    # The stack has its bytecode, and the usual cache its models and kernels.
    del rig.environment["VHIL_CACHE_DIR"]
    return rig


def outcomes(rig, target, *tests):
    run = rig.start(*VHIL, "run", *tests, f"--target={target}", "--report-dir={out}").ended(0)
    return [result.outcome for result in read_target(run.folder / Path(target).stem).results]


def test_the_plugin_runs_the_suite_under_its_own_profile(real_stack):
    project = read_toml(PLUGIN / "pyproject.toml")["project"]
    [(name, reference)] = project["entry-points"]["vhil.devices"].items()
    register_plugin(real_stack.site, name, reference)
    shutil.copy(PLUGIN / "vhil_example_device.py", real_stack.site)
    tests = "my_suite/test_sum.py", "suites/device/test_between_processes.py::test_all_reduce[warm]"

    assert outcomes(real_stack, PLUGIN / "example.toml", *tests) == ["passed", "passed"]


def test_the_engine_example_passes(real_stack):
    assert outcomes(real_stack, "cpu", "my_suite/test_stale_cache.py") == ["passed"]
