"""Runs that must not be green, and projects that the plugin must leave alone."""

from types import SimpleNamespace

import pytest

from rig.runs import PYTEST, VHIL
from vhil.core.errors import UsageError
from vhil.core.locations import SUITES, suite_names
from vhil.devices.registry import load_plugin
from vhil.plugin.markers import read_demands


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message"),
    [
        *[("devices", (n,), {}, "whole number from 1") for n in (0, "2", 1.5, True)],
        ("devices", (), {}, "whole number from 1"),
        ("devices", (4,), {"up_to": 2}, "whole number from 1"),
        ("devices", (2,), {"most": 4}, "whole number from 1"),
        ("needs", (), {}, "takes capabilities"),
        ("needs", ("graph",), {}, "Did you mean 'graphs'"),
        ("needs", (["graphs"],), {}, "no capability"),
        ("nightly", (False,), {}, "takes no arguments"),
        ("cuda", (2,), {}, "takes no arguments"),
    ],
)
def test_a_wrong_marker_argument_is_explained(name, args, kwargs, message):
    marker = SimpleNamespace(name=name, args=args, kwargs=kwargs)
    item = SimpleNamespace(
        nodeid="test_it",
        iter_markers=lambda wanted=name: [marker] * (wanted == name),
        get_closest_marker=lambda wanted: marker if wanted == name else None,
    )

    with pytest.raises(UsageError, match=message):
        read_demands(item)


@pytest.mark.parametrize(
    ("source", "arguments", "code", "message"),
    [
        ("@pytest.mark.devices(0)\ndef test_it(): pass", ["-n2"], 2, "whole number from 1"),
        ("import absent", ["-n1"], 2, "No module named 'absent'"),
        ("@pytest.mark.nightly\ndef test_it(): pass", [], 2, "Add --tier nightly"),
        ("def test_it(): pass", ["--", "--nonsense"], 2, "--nonsense"),
        ("def test_it(): pass", ["-n1", "mine/test_it.py::test_absent"], 2, "test_absent"),
        ("def test_it(): pass", ["--", "-k", "absent"], 1, "no test was selected"),
        ("@pytest.mark.cuda\ndef test_it(): pass", [], 1, "every test was skipped"),
    ],
    ids=["marker", "import", "tier", "option", "test-id", "empty", "skipped"],
)
@pytest.mark.slow
def test_a_run_of_nothing_says_why(rig, source, arguments, code, message):
    rig.suite(source)
    paths = [] if "::" in "".join(arguments) else ["mine"]

    run = rig.run(*paths, *arguments).ended(code)

    assert message in run.text


def test_plain_pytest_is_not_green_when_everything_is_skipped(rig):
    rig.suite("@pytest.mark.cuda\ndef test_it(): pass")

    assert "nothing ran" in rig.pytest("mine").ended(1).text


def test_a_machine_that_lacks_what_the_profile_requires_fails(rig):
    rig.suite("def test_it(): pass")
    rig.profile('requires = {devices = 4, capabilities = ["graphs"]}')

    run = rig.run().ended(1)

    assert "requires 4 device(s)" in run.text
    assert "requires graphs" in run.text
    assert run.outcomes == {}


def test_a_target_whose_device_is_absent_exits_75_and_says_what_it_looked_for(rig):
    sought = {"cuda": "libnvidia-ml.so", "ascend": "npu-smi"}
    absent = [name for name in sought if not load_plugin(name).present()]

    run = rig.start(*VHIL, "run", *(f"--target={name}" for name in absent)).ended(75)

    assert all(sought[name] in run.text for name in absent)
    assert "Traceback" not in run.text
    assert (rig.root / "reports" / "latest" / absent[0] / "junit.xml").exists()


def test_a_project_that_does_not_use_vhil_is_left_alone(rig):
    rig.suite("""
        def test_it(request):
            assert not request.config.pluginmanager.has_plugin("vhil-planner")
    """)

    rig.start(*PYTEST, "mine").ended(0)

    assert not (rig.root / "reports").exists()


def test_vhil_run_ignores_the_settings_of_the_folder_that_it_runs_in(rig):
    (rig.root / "pytest.ini").write_text("[pytest]\naddopts = --nonsense")
    (rig.root / "conftest.py").write_text("raise SystemExit('loaded')")
    rig.environment["PYTEST_ADDOPTS"] = "--nonsense"

    assert "test_all_reduce" in rig.run("device", "--", "--co").ended(0).text


def test_collecting_every_suite_imports_no_part_of_the_stack(rig):
    (rig.site / "spy.py").write_text(
        "import sys\n"
        "def pytest_unconfigure():\n"
        "    stack = {'torch', 'vllm', 'verl', 'ray', 'transformers'}\n"
        "    print('imported:', sorted(stack & sys.modules.keys()))\n"
    )

    run = rig.pytest(SUITES, "--co", "-q", "-p", "spy", "--vhil-tier=nightly").ended(0)

    assert "imported: []" in run.text
    assert all(f"suites/{suite}/" in run.text for suite in suite_names())
