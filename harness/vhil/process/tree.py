"""A keeper's descendants, and the files that they would leave if killed."""

import contextlib
import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

import psutil

from vhil.process.linux import describe_exit, exit_of_zombie

_SHARED_MEMORY = Path("/dev/shm")
_MAPPED_SEGMENT = re.compile(rb" (/dev/shm/\S+)$", re.MULTILINE)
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
        self._segments_before = set(_SHARED_MEMORY.glob("*"))
        self._leftovers: dict[Path, int] = {}
        self._unreaped: Counter[psutil.Process] = Counter()

    def reap(self) -> dict[int, int]:
        """Exit codes by pid, of the child and of orphans that were adopted."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (status := os.waitpid(-1, os.WNOHANG))[0]:
                ended[status[0]] = os.waitstatus_to_exitcode(status[1])
        return ended

    def survey(self) -> list[str]:
        """Notes what the tree has open, and describes workers that crashed unnoticed."""
        casualties = []
        # Reading a process's mappings is slow, and needless while there is no new segment.
        new = set(_SHARED_MEMORY.glob("*")) - self._segments_before
        unexplained = {path for path in new if not self._is_ours(path)}
        for process in _descendants():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    self._note_files(process, unexplained)
                elif -(code := exit_of_zombie(process.pid)) in _FATAL:
                    self._unreaped[process] += 1
                    if self._unreaped[process] == _SURVEYS_UNREAPED:
                        who = f"{process.name()} (pid {process.pid})"
                        casualties.append(f"{who}, which {describe_exit(code)}")
        return casualties

    def end(self) -> None:
        """Returns only when every descendant has gone, so that the lease is held until then."""
        self.survey()
        # Python's resource tracker unlinks shared memory once its clients are dead.
        spare_trackers_until = time.monotonic() + _TRACKER_GRACE_SECONDS
        while remaining := _descendants():
            for process in remaining:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > spare_trackers_until or not _is_tracker(process):
                        process.kill()
            time.sleep(0.01)
            self.reap()
        for path in filter(self._is_ours, self._leftovers):
            with contextlib.suppress(OSError):
                path.unlink()

    def _is_ours(self, path: Path) -> bool:
        try:
            return path.lstat().st_ino == self._leftovers.get(path)
        except OSError:
            return False

    def _note_files(self, process: psutil.Process, unexplained: set[Path]) -> None:
        maps = Path(f"/proc/{process.pid}/maps").read_bytes() if unexplained else b""
        segments = {Path(os.fsdecode(path)) for path in _MAPPED_SEGMENT.findall(maps)} & unexplained
        list_sockets = getattr(process, "net_connections", None) or process.connections
        # Only the end that bound a socket has its path as a local address.
        bound = {str(socket.laddr) for socket in list_sockets("unix")}
        for path in segments | {Path(address) for address in bound if address.startswith("/")}:
            with contextlib.suppress(OSError):
                if (status := path.lstat()).st_uid == os.getuid():
                    self._leftovers[path] = status.st_ino


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _is_tracker(process: psutil.Process) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    except psutil.ZombieProcess:
        return False
