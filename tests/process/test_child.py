import os
import signal
import sys

import pytest

from rig.runs import HERE, PATIENCE, until
from vhil.core.deferred import call
from vhil.core.errors import MachineFault
from vhil.core.messages import Launch
from vhil.process.failures import ChildCrashed, ChildFlooded, ChildHung
from vhil.process.launcher import Launcher, new_scratch_path

WORKLOADS = HERE / "workloads.py"


@pytest.fixture
def start(rig):
    children = []

    def start(preload=(), **options):
        launcher = start.launcher = Launcher(rig.environment, [], rig.root / "parent.log", preload)
        launch = Launch(rig.root / "child.log", new_scratch_path(), 1 << 20, **options)
        children.append(launcher.start("engine", launch))
        return children[-1]

    yield start
    for child in children:
        child.close()
    start.launcher.close()


def test_a_worker_that_is_depended_on_is_missed_however_it_ends(start):
    child = start()
    worker = child.run(call(f"{WORKLOADS}:start_worker"), PATIENCE)
    child.depend_on([worker])

    os.kill(worker, signal.SIGTERM)

    with pytest.raises(ChildCrashed, match=rf"pid {worker}\), which was killed by SIGTERM"):
        child.run(call(f"{WORKLOADS}:hang"), PATIENCE)


def test_a_hung_import_shows_its_stack_and_is_ended(rig, start):
    rig.torch.write_text(f"open({str(rig.flag('in'))!r}, 'w')\nimport time\ntime.sleep(3000)")
    child = start(preload=("torch",))
    until(rig.flag("in").exists)

    with pytest.raises(ChildHung, match=r"torch\.py"):
        child.run(call("os:getpid"), 0.1)

    assert not start.launcher.alive


def test_a_flood_between_calls_is_stopped(start):
    child = start()
    noise = [sys.executable, "-c", "while True: print('noise' * 1000)"]
    child.run(call("os:spawnv", os.P_NOWAIT, sys.executable, noise), PATIENCE)

    until(lambda: not child.scratch.exists())

    with pytest.raises(ChildFlooded):
        child.run(call("os:getpid"), PATIENCE)


def test_a_killed_keeper_takes_its_child_and_scratch_folder_along(start):
    child = start()

    os.kill(child.run(call("os:getppid"), PATIENCE), signal.SIGKILL)

    with pytest.raises(ChildCrashed, match="lost its keeper"):
        child.run(call(f"{WORKLOADS}:hang"), PATIENCE)
    assert not child.scratch.exists()


def test_a_kind_of_machine_fault_is_still_one_in_the_supervisor(rig, start):
    child = start(environment={"VHIL_DEVICE_QUERY_SECONDS": "0.05"})

    with pytest.raises(MachineFault, match="timed out"):
        child.run(call("vhil.devices.limits:run_tool", ["sleep", "600"]), PATIENCE)


def test_a_new_interpreter_serves_calls_too(start):
    child = start(fresh=True, environment={"GREETING": "hello"})

    assert child.run(call("os:getenv", "GREETING"), PATIENCE) == "hello"
