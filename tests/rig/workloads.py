"""What the rig's suites run in children."""

import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing import shared_memory

from standin_device import flag

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
_kept = []
_WORKER = """
import time
def wait_in_a_collective():
    print(flush=True)
    while True:
        time.sleep(1)
wait_in_a_collective()
"""


def pid(*ignored):
    return os.getpid()


def variable(name):
    return os.environ.get(name)


def mark(condition, then_raise=None, only_on=None):
    """Puts this child's devices into a condition, such as `bad`."""
    for uid in os.environ["STANDIN_VISIBLE"].split(","):
        if only_on in (None, uid):
            flag(f"{uid}.{condition}").touch()
            if then_raise:
                raise RuntimeError(then_raise)


def fail(message):
    raise RuntimeError(message)


def fail_once(name):
    if not flag(name).exists():
        flag(name).touch()
        raise RuntimeError("only the first time")


def bare_assertion(scoring):
    assert scoring == "softmax"


def say(text):
    print(text, flush=True)


def segfault():
    ctypes.string_at(0)


def leave(status):
    os._exit(status)


def hang():
    threading.Event().wait()


def flood():
    while True:
        os.write(1, b"noise " * 1000 + b"\n")


def start_worker():
    """In a session of its own, as Ray's are."""
    command = [sys.executable, "-c", _WORKER]
    _kept.append(
        worker := subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    )
    worker.stdout.readline()
    return worker.pid


def kill_worker_and_wait_for_it():
    os.kill(start_worker(), signal.SIGKILL)
    hang()


def litter(socket_folder="/tmp"):
    """Holds what a killed engine would leave behind, and lists it for the test."""
    worker, segment = start_worker(), shared_memory.SharedMemory(create=True, size=4096)
    address = f"{socket_folder or tempfile.gettempdir()}/vhil-test-{segment.name}.sock"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    _kept.extend([segment, listener])
    paths = [f"/dev/shm/{segment.name}", address, tempfile.gettempdir()]
    draft = flag(f"{os.getpid()}.draft")
    draft.write_text(json.dumps(paths))
    draft.rename(draft.with_suffix(".litter"))
    return worker


def wait_for(name):
    while not flag(name).exists():
        time.sleep(0.02)


def meet(own, other):
    flag(own).touch()
    wait_for(other)


def occupy(seconds):
    time.sleep(seconds)


def mismatch(message):
    from vhil import Mismatch

    raise Mismatch(message)


globals()[" was killed by "] = leave
