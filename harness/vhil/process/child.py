"""The supervisor's handle on a child."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from vhil import errors
from vhil.process.failures import ChildCrashed, ChildFlooded, ChildHung, ChildRaised
from vhil.process.messages import Call, Died, Launch, Raised, Started, load_plain
from vhil.process.stacks import collect_stacks

_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 60
# A child that has lost a worker usually knows why, and says so within this time.
_LAST_WORDS_SECONDS = 2.0


class Child:
    def __init__(
        self, name: str, launch: Launch, channel: Connection, lifeline: Connection, log_limit: int
    ) -> None:
        self.name = name
        self.log = launch.log
        self.scratch = launch.scratch
        self.closed = False
        self._channel = channel
        self._lifeline = lifeline
        self._log_limit = log_limit
        self._keeper: psutil.Process | None = None
        self._workers: list[psutil.Process] = []
        self._doing = ""
        self._death: tuple[str, float] | None = None

    def call(self, function: str, *args: Any, timeout: float, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return gather([(self, Call(function, args, kwargs))], timeout)[0]

    def host(self, factory: str, *args: Any, timeout: float) -> None:
        """Builds an object in the child, whose methods are then called as `.name`."""
        __tracebackhide__ = True
        gather([(self, Call(factory, args, {}, host=True))], timeout)

    def depend_on(self, pids: Iterable[int]) -> None:
        """From now on, a call fails as soon as one of these workers has gone."""
        self._workers += [psutil.Process(pid) for pid in pids]

    def close(self) -> None:
        """Ends the child's whole tree, and waits until it has gone."""
        if self.closed:
            return
        self.closed = True
        with contextlib.suppress(OSError, EOFError):
            with socket.socket(fileno=os.dup(self._lifeline.fileno())) as lifeline:
                lifeline.shutdown(socket.SHUT_WR)
            while self._keeper and self._lifeline.poll(_CLEAN_UP_SECONDS):
                self._lifeline.recv()
        self._lifeline.close()
        self._channel.close()

    def _send(self, call: Call) -> None:
        self._doing = call.function.rpartition(":")[2].lstrip(".")
        if self.closed:
            raise ChildCrashed(f"{self.name} was used after it had ended", self.log)
        with contextlib.suppress(ConnectionError):  # The keeper will say how it died.
            self._channel.send(call)

    def _reply(self) -> list[Any]:
        """Empty while there is none."""
        __tracebackhide__ = True
        self._hear_keeper()
        try:
            if not self._channel.poll():
                return []
            reply = load_plain(self._channel.recv_bytes())
        except (EOFError, ConnectionError):
            time.sleep(0.02)
            return []
        if not isinstance(reply, Raised):
            return [reply]
        if reply.vhil_error:
            raise getattr(errors, reply.vhil_error, errors.UsageError)(reply.summary)
        raise ChildRaised(reply.summary, self.log, f"In {self.name}:\n{reply.traceback}")

    def _hear_keeper(self) -> None:
        try:
            while self._lifeline.poll():
                message = self._lifeline.recv()
                if isinstance(message, Started):
                    self._keeper = psutil.Process(message.keeper_pid)
                elif isinstance(message, Died):
                    self._note_death(message.description, grace=0)
        except (EOFError, ConnectionError, psutil.Error):
            self._note_death("lost its keeper" if self._keeper else "could not start", grace=0)
            if self._keeper:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._keeper.pid, signal.SIGKILL)
                self._keeper = None

    def _note_death(self, description: str, grace: float) -> None:
        self._death = self._death or (description, time.monotonic() + grace)

    def _check_alive(self) -> None:
        __tracebackhide__ = True
        for worker in self._workers:
            if not _running(worker):
                self._note_death(f"lost its worker (pid {worker.pid})", _LAST_WORDS_SECONDS)
        if self._death and time.monotonic() >= self._death[1]:
            self.close()
            raise ChildCrashed(f"{self.name} {self._death[0]} in {self._doing}", self.log)
        if self.log.exists() and self.log.stat().st_size > self._log_limit:
            self.close()
            summary = f"{self.name} wrote over {self._log_limit >> 20} MB of output"
            raise ChildFlooded(summary, self.log, "If that is intended, raise limits.log_mb.")

    def _save_stacks(self) -> str:
        if self._keeper is None:
            return f"=== {self.name} had not started: the stack was still being imported"
        stacks = f"=== {self.name}\n{collect_stacks(self._keeper, self.scratch / 'stacks')}"
        with contextlib.suppress(OSError):
            self.log.with_suffix(".stacks.txt").write_text(stacks)
        return stacks


def gather(calls: Sequence[tuple[Child, Call]], timeout: float) -> list[Any]:
    """Runs a call in each child at once. On a failure, those still busy are ended."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    busy = [child for child, _ in calls]
    results = {}
    try:
        for child, call in calls:
            child._send(call)
        while busy:
            wait([child._channel for child in busy], _POLL_SECONDS)
            for child in list(busy):
                if reply := child._reply():
                    results[child] = reply[0]
                    busy.remove(child)
                else:
                    child._check_alive()
            if busy and time.monotonic() > deadline:
                summary = f"{busy[0].name} hung: {busy[0]._doing} did not end in {timeout:g} s"
                raise ChildHung(summary, busy[0].log, "\n".join(c._save_stacks() for c in busy))
    finally:
        for child in busy:
            child.close()
    return [results[child] for child, _ in calls]


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
