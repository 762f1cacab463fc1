"""Markers, known issues and reruns, through `vhil run` and plain pytest."""

import shlex

import pytest

from rig.runs import VHIL, until

SUITE = """
import numpy

def test_plain(on_device, record):
    record.evidence(ranks=numpy.arange(2))
    assert on_device("variable", "FROM_PROFILE") == "yes"

@pytest.mark.standin
@pytest.mark.needs("float16")
def test_met(): pass

@pytest.mark.cuda
@pytest.mark.ascend
def test_other_vendors(): pass

@pytest.mark.needs("graphs")
def test_no_graphs(): pass

@pytest.mark.needs("hub")
def test_no_hub(): pass

@pytest.mark.devices(3)
def test_too_many(): pass

@pytest.mark.devices(1, up_to=8)
def test_all_there_are(on_device, device_count):
    assert (device_count, on_device("variable", "STANDIN_VISIBLE")) == (2, "dev0,dev1")

@pytest.mark.nightly
def test_nightly(): pass

@pytest.mark.parametrize("message", ["as listed", "differently", None])
def test_listed(on_device, message):
    if message:
        on_device("fail", message)

def test_fixed_long_ago(on_device):
    on_device("fail", "as listed")

def test_stack_is_not_imported():
    import sys
    assert "torch" not in sys.modules
"""
PROFILE = """
without = ["hub"]
environment = {FROM_PROFILE = "yes"}

[[known]]
test = "mine/test_it.py::test_listed[*]"
link = "https://example.org/1"
package = "torch"
versions = ">=2"
cause = "as listed$"

[[known]]
test = "*::test_fixed_long_ago"
link = "https://example.org/2"
package = "torch"
versions = "<2"
cause = "as listed"
"""
EXPECTED = {
    **dict.fromkeys(["plain", "met", "all_there_are", "stack_is_not_imported"], "passed"),
    **dict.fromkeys(["other_vendors", "no_graphs", "no_hub", "too_many"], "skipped"),
    "listed[as listed]": "known",
    "listed[differently]": "failed",
    "listed[None]": "passed",
    "fixed_long_ago": "failed",
}


@pytest.fixture(scope="module")
def run(shared_rig):
    shared_rig.suite(SUITE)
    shared_rig.profile(PROFILE)
    return shared_rig.run().ended(1)


def test_outcomes(run):
    assert run.outcomes == EXPECTED
    assert run["plain"].evidence == {"ranks": [0, 1]}


def test_a_skip_names_what_is_missing(run):
    assert run["no_graphs"].cause.line.startswith("needs graphs")
    assert run["other_vendors"].cause.line == "runs only on ascend or cuda"
    assert run["too_many"].cause.line == "needs 3 devices, and the machine has 2"


def test_a_known_issue_that_passes_is_flagged(run):
    assert "test_listed[None] passed, though it is listed" in run.text


def test_the_rerun_command_runs_that_test(run, shared_rig):
    program, *arguments = shlex.split(run["listed[as listed]"].rerun)

    again = shared_rig.start(*VHIL, *arguments, "--report-dir={out}")

    assert program == "vhil"
    assert again.ended(0).outcomes == {"listed[as listed]": "known"}


def test_two_workers_give_the_same_outcomes_and_nightly_adds_to_them(run, shared_rig):
    parallel = shared_rig.run("mine", "-n", 2, "--tier", "nightly")

    assert parallel.ended(1).outcomes == EXPECTED | {"nightly": "passed"}


def test_plain_pytest_gives_the_same_outcomes(run, shared_rig):
    plain = shared_rig.pytest("mine", "--rootdir=.").ended(1)

    assert plain.outcomes == EXPECTED
    assert "2 failed, 5 passed, 4 skipped, 1 deselected, 1 xfailed" in plain.text


FLAKY = """
@pytest.fixture
def fresh(tmp_path):
    assert not list(tmp_path.iterdir())
    (tmp_path / "used").touch()

def test_flake(on_device, fresh):
    on_device("litter")
    on_device("fail_once", "failed")
"""


def test_a_rerun_that_passes_is_flaky_and_keeps_both_attempts(rig):
    rig.suite(FLAKY + "def test_broken(): assert False")

    run = rig.run("mine", "--reruns", 2).ended(1)

    assert run.outcomes == {"flake": "flaky", "broken": "failed"}
    assert len(run["broken"].earlier_attempts) == 2
    [first] = run["flake"].earlier_attempts
    assert "only the first time" in (run.stored.folder / first.logs[0]).read_text()
    assert first.logs != run["flake"].logs
    assert "failed and then passed" in run.text
    rig.assert_comes_clean()


def test_flaky_tests_can_be_allowed(rig):
    rig.suite(FLAKY)

    assert rig.run("mine", "--reruns=1", "--allow-flaky").ended(0).outcomes == {"flake": "flaky"}


def test_a_bad_set_up_is_no_verdict_on_the_stack(rig):
    rig.suite("""
        def test_lambda(on_device): on_device(lambda: None)
        def test_hook(on_device): on_device("vhil.core.attach:hook", "torch:absent")
    """)

    run = rig.run().ended(2)

    assert (run["lambda"].cause.kind, run["hook"].cause.kind) == ("bad-setup", "cannot-attach")


def test_an_idle_child_gives_its_devices_up_to_a_run_that_waits(rig):
    rig.environment["STANDIN_COUNT"] = "1"
    rig.suite("def test_it(on_device): on_device('meet', 'served', 'served')", "other/test_it.py")
    rig.suite("""
        def test_leaves_a_child(on_device): on_device("meet", "held", "held")
        def test_next(): pass
    """)
    (rig.root / "mine" / "conftest.py").write_text(
        "import time\n"
        "from standin_device import flag\n"
        "def pytest_runtest_logfinish():\n"
        "    while not flag('served').exists():\n"
        "        time.sleep(0.02)\n"
    )
    holder = rig.run()
    until(rig.flag("held").exists)

    assert rig.run("other").ended(0).outcomes == {"it": "passed"}
    holder.ended(0)
