"""Runs that are interrupted or killed while a child holds processes, a socket and shared memory."""

import os
import signal

import pytest
from junitparser import JUnitXml

from rig.runs import VHIL, until
from vhil.results.folder import read_target

SUITE = """
def test_before(on_device):
    on_device("pid")

def test_during(on_device):
    on_device("litter")
    flag("draft").write_text(str(os.getpid()))
    flag("draft").rename(flag("pytest"))
    on_device("hang")

def test_after(on_device):
    on_device("pid")
"""
CUT_SHORT = {"before": "passed", "during": "not-run", "after": "not-run"}


@pytest.fixture(autouse=True)
def _suite(rig):
    rig.suite(SUITE)


def runner_once_busy(rig, run):
    journal = run.folder / "standin" / "results.jsonl"
    until(lambda: rig.flag("pytest").exists() and journal.exists() and journal.stat().st_size)
    return int(rig.flag("pytest").read_text())


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_a_signal_ends_with_a_whole_report_of_every_target(rig, number, workers):
    rig.profile(name="later")
    run = rig.run("mine", "--target", "later.toml", "-n", workers)
    runner_once_busy(rig, run)

    run.process.send_signal(number)

    assert run.ended(128 + number).outcomes == CUT_SHORT
    assert "Traceback" not in run.text
    assert JUnitXml.fromfile(str(run.stored.folder / "junit.xml")).errors >= 2
    assert f"later: stopped by {number.name}" in run.text
    rig.assert_comes_clean()


@pytest.mark.parametrize("workers", [0, 1])
def test_sigkill_of_vhil_keeps_finished_results_and_hides_no_target(rig, workers):
    rig.profile(name="later")
    run = rig.run("mine", "--target", "later.toml", "-n", workers)
    runner_once_busy(rig, run)

    run.process.kill()

    rig.assert_comes_clean()
    assert run.outcomes == CUT_SHORT
    assert read_target(run.folder / "later").info.finished is None
    assert "later: the run in" in rig.start(*VHIL, "gate", run.folder).ended(1).text


def test_sigkill_of_pytest_fails_the_run(rig):
    run = rig.run()

    os.kill(runner_once_busy(rig, run), signal.SIGKILL)

    assert run.ended(1).outcomes == CUT_SHORT
    assert "pytest was killed by SIGKILL" in run.text
    rig.assert_comes_clean()


def test_sigkill_of_an_xdist_worker_costs_one_test(rig):
    run = rig.run("mine", "-n", 1)

    os.kill(runner_once_busy(rig, run), signal.SIGKILL)

    assert run.ended(1).outcomes == {"before": "passed", "during": "failed", "after": "passed"}
    assert (run["during"].cause.kind, run["during"].suite) == ("crash", "mine")
    rig.assert_comes_clean()


def test_an_xdist_worker_that_dies_after_reporting_leaves_one_result(rig):
    rig.suite("def test_before(): pass\ndef test_after(): pass")
    (rig.root / "mine" / "conftest.py").write_text(
        "import os\n"
        "def pytest_runtest_logfinish(nodeid):\n"
        "    if 'PYTEST_XDIST_WORKER' in os.environ and nodeid.endswith('before'):\n"
        "        os._exit(1)\n"
    )

    assert rig.run("mine", "-n", 1).outcomes == {"before": "passed", "after": "passed"}


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_of_plain_pytest_writes_the_report(rig, workers):
    run = rig.pytest("mine", "-n", workers)
    runner_once_busy(rig, run)

    run.process.terminate()

    assert run.ended(pytest.ExitCode.INTERRUPTED).outcomes == CUT_SHORT
    assert (run.stored.folder / "junit.xml").exists()
    rig.assert_comes_clean()
