"""`--coverage` and `--coverage-from`, on a small checkout of verl."""

import json

import pytest

from rig.checkouts import Checkout
from rig.runs import VHIL

SOURCE = """\
def send():
    return 1


def receive():
    return 2


def spawn():
    return 3


def unused():
    return 4
"""
WORKLOADS = """
import multiprocessing, os, subprocess, sys

def call(name):
    from verl import sync
    return getattr(sync, name)()

def call_in_a_fork(name):
    process = multiprocessing.get_context("fork").Process(target=call, args=[name])
    process.start()
    process.join()

def call_in_a_new_interpreter(name):
    subprocess.run([sys.executable, "-c", f"import verl.sync; verl.sync.{name}()"], check=True)
"""
SUITE = """
def test_send(on_device): assert on_device("call", "send") == 1
def test_send_again(on_device): assert on_device("call", "send") == 1
def test_receive(on_device): on_device("call_in_a_fork", "receive")
def test_spawn(on_device): on_device("call_in_a_new_interpreter", "spawn")
"""


@pytest.fixture(scope="module")
def change(shared_rig):
    """Runs what an edit selects, by one record."""
    rig, verl = shared_rig, Checkout(shared_rig.root / "verl-checkout")
    verl.commit(sync=SOURCE)
    rig.environment["PYTHONPATH"] += f":{verl.path}"
    rig.suite(SUITE)
    (rig.root / "mine" / "workloads.py").write_text(WORKLOADS)
    recorded = rig.run("mine", "--coverage", "-n", "2").ended(0)

    def change(edits, *options):
        source = SOURCE
        for old, new in edits.items():
            source = source.replace(old, new)
        (verl.path / "verl" / "sync.py").write_text(source)
        verl.git("diff", f"--output={rig.root}/change.diff")
        return rig.run(
            "mine", "--changed=change.diff", "--coverage-from", recorded.folder, *options
        )

    return change


def gate(rig, run, *options):
    return rig.start(*VHIL, "gate", run.folder, *options)


def untested(run):
    return json.loads((run.folder / "standin" / "run.json").read_text())["untested_changes"]


def test_each_test_of_a_shared_child_has_its_own_lines(change):
    run = change({"return 1": "return 10"}).ended(1)
    assert run.outcomes == {"send": "failed", "send_again": "failed"}
    assert "2 tests ran send" in run.text


def test_lines_count_in_every_process_that_a_test_starts(change, shared_rig):
    run = change({"return 2": "return 20", "return 3": "return 30"}).ended(0)
    assert run.outcomes == {"receive": "passed", "spawn": "passed"}
    assert untested(run) == []
    gate(shared_rig, run, "--require-tested").ended(0)


def test_a_change_that_no_test_runs_is_named_everywhere_and_can_fail_the_gate(change, shared_rig):
    run = change({"return 4": "return 40"}).ended(0)
    assert run.outcomes == {}
    assert untested(run) == [{"file": "verl/sync.py", "lines": [14]}]
    pages = [(run.folder / name).read_text() for name in ("summary.md", "index.html")]
    assert all("verl/sync.py: line 14" in text for text in [run.text, *pages])
    gate(shared_rig, run).ended(0)
    assert "verl/sync.py" in gate(shared_rig, run, "--require-tested").ended(1).text


def test_a_run_with_its_own_record_knows_that_a_new_branch_is_not_taken(change):
    run = change(
        {"    return 1\n": "    if not send:\n        print()\n    return 1\n"}, "--coverage"
    )
    assert untested(run.ended(0)) == [{"file": "verl/sync.py", "lines": [3]}]


@pytest.mark.parametrize(
    ("options", "said"),
    [(["--coverage-from=run0"], "Add --changed"), (["--covering-set"], "needs --coverage-from")],
)
def test_an_option_without_the_one_that_it_needs_is_refused(rig, options, said):
    rig.suite("def test_it(): ...")
    assert said in rig.run("mine", *options).ended(2).text
