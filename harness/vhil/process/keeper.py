"""One keeper stands over each child. It outlives the supervisor, and leaves nothing behind."""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from vhil.core.messages import Died, Flooded, Launch, Started
from vhil.process.created import CREATED_VARIABLE, remove_created
from vhil.process.lines import resume_recording
from vhil.process.linux import adopt_orphans, describe_exit, die_with_parent
from vhil.process.serve import serve
from vhil.process.startup import STACKS_VARIABLE, enable_stack_dumps
from vhil.process.tree import Tree

_POLL_SECONDS = 0.1
_POLLS_A_SURVEY = 10
_CREATED = "created"


def keep(launch: Launch, channel: int, lifeline: Connection) -> None:
    """Runs the child until the lifeline closes, as it does when the supervisor is killed."""
    os.setsid()
    adopt_orphans()
    for path in launch.hold:
        held = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        fcntl.flock(held, fcntl.LOCK_SH)
        os.set_inheritable(held, True)
    lifeline.send(Started(os.getpid()))
    if lifeline.poll():
        return  # The supervisor has gone already, so its devices may be another's by now.
    tree = Tree()
    launch.scratch.mkdir(mode=0o700)
    try:
        if (child := os.fork()) == 0:
            lifeline.close()
            _become_child(launch, channel)
        os.close(channel)
        with contextlib.suppress(ConnectionError):
            _watch(child, tree, launch, lifeline)
    finally:
        tree.end()
        remove_created(launch.scratch / _CREATED)
        shutil.rmtree(launch.scratch, ignore_errors=True)


def _watch(child: int, tree: Tree, launch: Launch, lifeline: Connection) -> None:
    polls = 0
    while not lifeline.poll(_POLL_SECONDS):
        if (code := tree.reap().get(child)) is not None:
            lifeline.send(Died(describe_exit(code), code))
        if launch.log.exists() and launch.log.stat().st_size > launch.log_limit:
            lifeline.send(Flooded(launch.log_limit >> 20))
            return
        polls += 1
        if polls % _POLLS_A_SURVEY == 0:
            for casualty in tree.survey():
                lifeline.send(casualty)


def _become_child(launch: Launch, channel: int) -> NoReturn:
    try:
        die_with_parent()
        log = os.open(launch.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(launch.scratch)
        os.environ.update(launch.environment, TMPDIR=str(launch.scratch))
        os.environ[STACKS_VARIABLE] = str(launch.scratch / "stacks")
        os.environ[CREATED_VARIABLE] = str(launch.scratch / _CREATED)
        if launch.fresh:
            os.set_inheritable(channel, True)
            os.execv(sys.executable, [sys.executable, "-m", "vhil.process.serve", str(channel)])
        tempfile.tempdir = None
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        enable_stack_dumps()
        resume_recording()
        serve(channel)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)
