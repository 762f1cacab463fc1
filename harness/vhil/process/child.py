"""The supervisor's handle on a child."""

import contextlib
import os
import shutil
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil

from vhil.core import secrets
from vhil.core.deferred import call_of
from vhil.core.messages import (
    Call,
    Died,
    Flooded,
    Host,
    Launch,
    OnHosted,
    Raised,
    Request,
    Returned,
    Started,
)
from vhil.process.debugger import is_stopped
from vhil.process.failures import ChildCrashed, ChildFlooded, ChildHung, ChildRaised
from vhil.process.linux import describe_exit, exit_of_zombie
from vhil.process.stacks import collect_stacks

P = ParamSpec("P")
R = TypeVar("R")

_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 60
_LONGEST_TRANSFER_SECONDS = 3600
_PARENT_LOG_BYTES = 1 << 16
# A child that has lost a worker usually knows why, and says so within this time.
_LAST_WORDS_SECONDS = 2.0


class Child:
    def __init__(
        self,
        name: str,
        launch: Launch,
        channel: Connection,
        lifeline: Connection,
        parent: "subprocess.Popen[bytes] | None",
        parent_log: Path,
    ) -> None:
        self.name = name
        self.log = launch.log
        self.scratch = launch.scratch
        self.closed = False
        self.peers: Sequence[Child] = ()
        """Children that this one may be waiting for. If it hangs, their stacks are saved too."""
        self.before_closing: Callable[[], None] = lambda: None
        self._channel = channel
        self._lifeline = lifeline
        self._parent = parent
        self._parent_log = parent_log
        self._keeper: psutil.Process | None = None
        self._workers: list[psutil.Process] = []
        self._doing = ""
        self._calls_hosted = False
        self._death: Died | Flooded | None = None
        self._last_words_until = 0.0

    @property
    def alive(self) -> bool:
        """Whether it, and every worker that it depends on, is still there."""
        return not self.closed and self._look_for_death() is None

    def run(self, call: Call[R], timeout: float) -> R:
        __tracebackhide__ = True
        result: R = gather([(self, call)], timeout)[0]
        return result

    def host(self, call: Call[object], timeout: float) -> None:
        """Builds an object in the child, for `call_hosted`."""
        __tracebackhide__ = True
        gather([(self, Host(call))], timeout)

    def call_hosted(
        self,
        timeout: float,
        method: Callable[Concatenate[Any, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        __tracebackhide__ = True
        result: R = gather([(self, OnHosted(call_of(method, args, kwargs)))], timeout)[0]
        return result

    def processes(self) -> list[psutil.Process]:
        """Its own, and all that it has started."""
        try:
            return self._keeper.children(recursive=True) if self._keeper and self.alive else []
        except psutil.Error:
            return []

    def depend_on(self, pids: Iterable[int]) -> None:
        """From now on, a call fails as soon as one of these workers has gone."""
        self._workers += [psutil.Process(pid) for pid in pids]

    def close(self) -> None:
        """Ends the child's whole tree, and waits until it has gone."""
        if self.closed:
            return
        self.closed = True
        self.before_closing()
        with contextlib.suppress(OSError, EOFError):
            with _as_socket(self._lifeline) as lifeline:
                lifeline.shutdown(socket.SHUT_WR)
            # A keeper that has not spoken by now will start nothing.
            self._hear_keeper()
            while self._keeper and self._lifeline.poll(_CLEAN_UP_SECONDS):
                self._lifeline.recv()
        self._lifeline.close()
        self._channel.close()
        shutil.rmtree(self.scratch, ignore_errors=True)  # In case the keeper was killed.

    def _send(self, request: Request, timeout: float) -> None:
        self._doing = (request if isinstance(request, Call) else request.call).name.rpartition(".")[
            2
        ]
        self._calls_hosted = isinstance(request, OnHosted)
        if self.closed:
            raise ChildCrashed(f"{self.name} was used after it had ended", self.log)
        # A child that stops halfway through a large message must not stop the supervisor.
        limit = struct.pack("ll", int(min(timeout, _LONGEST_TRANSFER_SECONDS)) + 1, 0)
        with _as_socket(self._channel) as channel:
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                channel.setsockopt(socket.SOL_SOCKET, option, limit)
        with contextlib.suppress(ConnectionError, BlockingIOError):  # `gather` will say why.
            self._channel.send(request)

    def _reply(self) -> Returned[Any] | None:
        __tracebackhide__ = True
        try:
            if not self._channel.poll():
                return None
            reply: Returned[Any] | Raised = self._channel.recv()
        except (EOFError, OSError):
            time.sleep(0.02)
            return None
        if isinstance(reply, Returned):
            return reply
        secrets.adopt(reply.secrets)
        if reply.kind:
            raise reply.kind(reply.summary)
        raise ChildRaised(reply.summary, self.log, f"In {self.name}:\n{reply.traceback}")

    def _hear_keeper(self) -> None:
        try:
            while self._lifeline.poll():
                message = self._lifeline.recv()
                if isinstance(message, Started):
                    self._keeper = psutil.Process(message.keeper_pid)
                elif isinstance(message, Died | Flooded):
                    self._note_death(message)
        except (EOFError, ConnectionError, psutil.Error):
            if self._keeper:
                self._note_death(Died("lost its keeper"))
                # Its pid may be a stranger's by now.
                if self._keeper.is_running() or not psutil.pid_exists(self._keeper.pid):
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(self._keeper.pid, signal.SIGKILL)
                self._keeper = None
            elif not (self._death or self.closed):
                self._note_death(self._why_not_started())

    def _why_not_started(self) -> Died:
        """Also copies the end of the parent's log, which has the story, into the child's."""
        code = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._parent.wait(_LAST_WORDS_SECONDS) if self._parent else None
        with contextlib.suppress(OSError):
            self.log.write_bytes(self._parent_log.read_bytes()[-_PARENT_LOG_BYTES:])
        if code is None:
            return Died("could not start")
        why = f"the process that imports the stack {describe_exit(code)}"
        return Died(f"could not start: {why}", code)

    def _note_death(self, death: Died | Flooded, grace: float = 0) -> None:
        if self._death is None:
            self._death, self._last_words_until = death, time.monotonic() + grace

    def _look_for_death(self) -> Died | Flooded | None:
        self._hear_keeper()
        for worker in self._workers:
            if lost := _death_of(worker):
                self._note_death(lost, _LAST_WORDS_SECONDS)
        return self._death

    def _check_alive(self) -> None:
        __tracebackhide__ = True
        death = self._look_for_death()
        if death is None or time.monotonic() < self._last_words_until:
            return
        if isinstance(death, Flooded):
            advice = "If that is intended, raise limits.log_mb."
            raise ChildFlooded(
                f"{self.name} wrote over {death.megabytes} MB of output", self.log, advice
            )
        summary = f"{self.name} {death.description} in {self._doing}"
        raise ChildCrashed(summary, self.log, death.exit_code)

    def _save_stacks(self) -> str:
        self._hear_keeper()
        stacks = f"=== {self.name} ({self.log.name})\n"
        with contextlib.suppress(psutil.Error):
            if self._keeper:
                tree = self._keeper.children(recursive=True)
                stacks += collect_stacks(tree, self.scratch / "stacks")
            elif self._parent and self._parent.poll() is None:
                stacks += "It had not started: the stack was still being imported.\n"
                stacks += collect_stacks([psutil.Process(self._parent.pid)], self._parent_log)
                self._parent.kill()  # Or every later child would queue behind this import.
                self._parent.wait()
        with contextlib.suppress(OSError):
            self.log.with_suffix(".stacks.txt").write_text(stacks, errors="replace")
        return stacks


def gather(calls: Sequence[tuple[Child, Request]], timeout: float) -> list[Any]:
    """Runs a call in each child at once. On a failure, those still busy are ended."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    busy = [child for child, _ in calls]
    results = {}
    try:
        for child, call in calls:
            child._send(call, timeout)
        while busy:
            wait([child._channel for child in busy], _POLL_SECONDS)
            for child in list(busy):
                try:
                    reply = child._reply()
                except ChildRaised:
                    if child._calls_hosted:  # What it hosts may only have refused this one call.
                        busy.remove(child)
                    raise
                if reply:
                    results[child] = reply.value
                    busy.remove(child)
                else:
                    child._check_alive()
            if is_stopped():
                deadline = time.monotonic() + timeout
            if busy and time.monotonic() > deadline:
                summary = f"{busy[0].name} hung: {busy[0]._doing} did not end in {timeout:g} s"
                everyone = dict.fromkeys([*busy, *results, *busy[0].peers])
                stacks = [child._save_stacks() for child in everyone if not child.closed]
                raise ChildHung(summary, busy[0].log, "\n".join(stacks))
    finally:
        for child in busy:
            child.close()
    return [results[child] for child, _ in calls]


def _as_socket(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def _death_of(worker: psutil.Process) -> Died | None:
    """None while it runs. Then how it ended, if that can still be read."""
    lost = f"lost its worker (pid {worker.pid})"
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        if worker.is_running():
            if worker.status() != psutil.STATUS_ZOMBIE:
                return None
            code = exit_of_zombie(worker.pid)
            return Died(f"{lost}, which {describe_exit(code)}", code)
    return Died(lost)
