"""The real `device` suite, with real torch, on plugins that vhil knows nothing of."""

import ast
import importlib.util
import json
import shutil

import pytest

from rig.runs import HERE, VHIL, register_plugin
from vhil.core.toml import read_toml
from vhil.results.folder import read_target

EXAMPLE = HERE.parents[1] / "examples" / "vhil-example-device"


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.fixture
def rig(rig):
    rig.use_the_real_stack()
    shutil.copy(EXAMPLE / "vhil_example_device.py", rig.site)
    return rig


def test_the_example_is_small_and_uses_only_the_public_names():
    files = [file for file in EXAMPLE.iterdir() if file.is_file()]
    nodes = ast.walk(ast.parse((EXAMPLE / "vhil_example_device.py").read_text()))

    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}

    assert sum(len(file.read_text().splitlines()) for file in files) < 100
    assert {module for module in modules if module.startswith("vhil")} == {"vhil"}


@needs("torch")
def test_the_example_runs_the_device_suite(rig):
    project = read_toml(EXAMPLE / "pyproject.toml")["project"]
    [(name, reference)] = project["entry-points"]["vhil.devices"].items()
    register_plugin(rig.site, name, reference)
    rig.suite("""
        def test_pytest_has_not_imported_torch():
            import sys
            assert "torch" not in sys.modules
    """)
    target = f"--target={EXAMPLE / 'example.toml'}"

    run = rig.start(*VHIL, "run", "device", "mine", target, "--report-dir={out}").ended(0)

    results = read_target(run.folder / "example").results
    passed = " ".join(result.nodeid for result in results if result.outcome == "passed")
    for test in ("[attention-float16]", "each_write[host]", "all_reduce[warm]"):
        assert test in passed
    assert (results[-1].suite, results[-1].outcome) == ("mine", "passed")


@needs("transformers")
@pytest.mark.slow
def test_graphs_are_replayed_and_a_stale_replay_is_caught(rig):
    shutil.copy(HERE / "graph_device.py", rig.site)
    register_plugin(rig.site, "graphs", "graph_device:Plugin")
    (rig.root / "graphs.toml").write_text('device = "graphs"\ndtype = "float32"')
    prove = ("prove", "graph-replays-stale-input", "--target=graphs.toml", "--report-dir={out}")

    run = rig.start(*VHIL, *prove).ended(0)

    [control] = read_target(run.folder / "without-faults" / "graphs").results
    [proof] = json.loads((run.folder / "proofs.json").read_text())
    assert (control.outcome, control.evidence["replays"]) == ("passed", 4)
    assert proof["verdict"] == "caught"
    assert "replay 2 is" in proof["reason"]
