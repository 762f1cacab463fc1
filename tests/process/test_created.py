"""What is removed when a child ends. The test's own process is the other program."""

import secrets
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest

from rig.runs import PATIENCE
from vhil.core.deferred import call
from vhil.core.messages import Launch
from vhil.process.failures import ChildCrashed
from vhil.process.launcher import Launcher, new_scratch_path

WORKLOADS = """
import mmap, os, socket, subprocess, sys, time, types
from multiprocessing.shared_memory import SharedMemory

def run(code, path):
    globals().update(path=path, name=os.path.basename(path))
    exec(code, globals())
"""
CREATE = "kept = SharedMemory(name, create=True, size=64)"
BIND = "kept = socket.socket(socket.AF_UNIX); kept.bind(path)"
RANK = """
from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed
group = _CPUSHMDistributed()
group.group_name, group.communicator = name[:-2], types.SimpleNamespace(rank=0)
group._init_cpu_shm()
"""
COMMUNICATOR = """
class _CPUSHMDistributed:
    def _init_cpu_shm(self):
        open(f"/dev/shm/{self.group_name}_0", "a").close()
"""


@pytest.fixture
def path():
    path = Path("/dev/shm", f"vhil-test-{secrets.token_hex(4)}_0")
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(params=["killed", "crashes"])
def child(request, rig, path):
    """Runs code in a child, which ends when it is given none."""
    (rig.root / "making.py").write_text(WORKLOADS)
    module = rig.root / "stack/vllm/distributed/device_communicators/cpu_communicator.py"
    module.parent.mkdir(parents=True)
    module.write_text(COMMUNICATOR)
    (rig.root / "stack/vllm/__init__.py").touch()
    rig.environment["PYTHONPATH"] = f"{rig.root / 'stack'}:{rig.environment['PYTHONPATH']}"
    launcher = Launcher(rig.environment, [], rig.root / "parent.log")
    started = launcher.start("engine", Launch(rig.root / "child.log", new_scratch_path(), 1 << 20))

    def run(code=None):
        if code:
            return started.run(call(f"{rig.root}/making.py:run", code, str(path)), PATIENCE)
        if request.param == "crashes":
            with pytest.raises(ChildCrashed):
                started.run(call("os:_exit", 1), PATIENCE)
        return started.close()

    run("pass")
    yield run
    started.close()
    launcher.close()


@pytest.mark.parametrize(
    "code",
    [
        "kept = mmap.mmap(os.open(path, os.O_RDWR), 0)",
        "kept = mmap.mmap(os.open(path, os.O_RDWR | os.O_CREAT), 0)",
        "kept = SharedMemory(name)",
        pytest.param(RANK, id="rank"),
    ],
)
def test_anothers_segment_is_left(child, path, code):
    path.write_bytes(b"theirs")

    child(code)
    child()

    assert path.read_bytes() == b"theirs"


@pytest.mark.parametrize(
    "code",
    [
        CREATE,
        BIND,
        "os.close(os.open(path, os.O_RDWR | os.O_CREAT))",
        "subprocess.run([sys.executable, '-c', f'import os; os.open({path!r}, os.O_CREAT)'])",
        pytest.param(RANK, id="rank"),
        pytest.param(
            "import zmq; kept = zmq.Context().socket(zmq.REP); kept.bind(f'ipc://{path}')",
            marks=pytest.mark.skipif(not find_spec("zmq"), reason="needs pyzmq"),
        ),
    ],
)
def test_what_the_tree_made_is_removed(child, path, code):
    child(code)
    assert path.exists()

    child()

    assert not path.exists()


@pytest.mark.parametrize("code", [CREATE, BIND])
def test_anothers_socket_that_takes_the_name_is_left(child, path, code):
    child(code)
    path.unlink()
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(path))

        child()

    assert path.is_socket()
