"""A keeper's descendants."""

import contextlib
import os
import signal
import time
from collections import Counter

import psutil

from vhil.core.messages import Died
from vhil.process.linux import describe_exit, exit_of_zombie

_FATAL = {
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGKILL,
}
# A parent that means to reap its dead worker has done so by then.
_SURVEYS_UNREAPED = 2
_TRACKER_GRACE_SECONDS = 5.0


class Tree:
    def __init__(self) -> None:
        self._unreaped: Counter[psutil.Process] = Counter()

    def reap(self) -> dict[int, int]:
        """Exit codes by pid, of the child and of orphans that were adopted."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (status := os.waitpid(-1, os.WNOHANG))[0]:
                ended[status[0]] = os.waitstatus_to_exitcode(status[1])
        return ended

    def survey(self) -> list[Died]:
        """Workers that crashed unnoticed."""
        casualties = []
        for process in _descendants():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                is_zombie = process.status() == psutil.STATUS_ZOMBIE
                if is_zombie and -(code := exit_of_zombie(process.pid)) in _FATAL:
                    self._unreaped[process] += 1
                    if self._unreaped[process] == _SURVEYS_UNREAPED:
                        who = f"lost its worker {process.name()} (pid {process.pid})"
                        casualties.append(Died(f"{who}, which {describe_exit(code)}", code))
        return casualties

    def end(self) -> None:
        """Returns only when every descendant has gone, so that the lease is held until then."""
        # Python's resource tracker unlinks semaphores once its clients are dead.
        spare_trackers_until = time.monotonic() + _TRACKER_GRACE_SECONDS
        while remaining := _descendants():
            for process in remaining:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > spare_trackers_until or not _is_tracker(process):
                        process.kill()
            time.sleep(0.01)
            self.reap()


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _is_tracker(process: psutil.Process) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    except psutil.ZombieProcess:
        return False
