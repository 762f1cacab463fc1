"""Warm parents that outlive a pytest, and that all of its workers use.

Each is a copy of the one that it adds to, so an edit to verl costs no import of torch or vLLM.
"""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Collection
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from vhil.core.locations import scratch_root
from vhil.core.messages import Extend
from vhil.process.launcher import Launcher, Parent


@dataclass(frozen=True)
class Wanted:
    environment: tuple[tuple[str, str], ...]
    hooks: tuple[str, ...]
    layers: tuple[Extend, ...]


class SharedParents:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="vhil-", dir=scratch_root())
        self.address = Path(self._folder.name, "socket")
        self._listener = Listener(str(self.address), "AF_UNIX")
        self._parents: dict[Wanted, Parent] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def drop_holders_of(self, packages: Collection[str]) -> None:
        """They import anew at once, ahead of the pytest that will ask for them."""
        with self._lock:
            stale = [
                wanted
                for wanted in self._parents
                if wanted.layers and set(packages) - set(wanted.layers[-1].without)
            ]
            for wanted in stale:
                self._parents.pop(wanted).close()
            for wanted in stale:
                self._parent(wanted)

    def close(self) -> None:
        with self._lock:
            self._listener.close()
            while self._parents:
                self._parents.popitem()[1].close()
        self._folder.cleanup()

    def _serve(self) -> None:
        while True:
            try:
                pytest = self._listener.accept()
            except OSError:
                return
            with pytest, contextlib.suppress(OSError, EOFError), self._lock:
                parent = self._parent(pytest.recv())
                pytest.send(parent.log)
                send_handle(pytest, parent.requests.fileno(), os.getpid())

    def _parent(self, wanted: Wanted) -> Parent:
        if wanted in self._parents and not self._parents[wanted].alive:
            self._parents.pop(wanted).close()
        if wanted not in self._parents and wanted.layers:
            below = self._parent(Wanted(wanted.environment, wanted.hooks, wanted.layers[:-1]))
            self._parents[wanted] = below.extended(wanted.layers[-1])
        elif wanted not in self._parents:
            log = Path(self._folder.name, f"{len(self._parents)}.log")
            self._parents[wanted] = Launcher(dict(wanted.environment), wanted.hooks, log)
        return self._parents[wanted]


def shared_parent(address: Path, wanted: Wanted) -> Parent:
    with Client(str(address), "AF_UNIX") as server:
        server.send(wanted)
        log = server.recv()
        return Parent(socket.socket(fileno=recv_handle(server)), log)
