"""Starts a warm parent, and asks it for children."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path

from vhil.core.locations import scratch_root
from vhil.core.messages import Extend, Launch
from vhil.process.child import Child
from vhil.process.startup import HOOKS_VARIABLE

_BOOT = Path(__file__).parent / "boot"


def new_scratch_path() -> Path:
    return scratch_root() / f"vhil-{secrets.token_hex(4)}"


class Parent:
    """A warm parent, by the socket that it takes requests on."""

    def __init__(self, requests: socket.socket, log: Path) -> None:
        self.requests, self.log = requests, log
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def alive(self) -> bool:
        """It never writes to that socket, so only its end makes it readable."""
        return not wait([self.requests], 0)

    def start(self, name: str, launch: Launch) -> Child:
        channel, their_channel = Pipe()
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        with their_channel:
            lifeline = self._ask(launch, their_channel.fileno())
        return Child(name, launch, channel, lifeline, self._process, self.log)

    def extended(self, extension: Extend) -> "Parent":
        """A copy of it that goes on to import more. It ends when its socket is closed."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._ask(extension, theirs.fileno()).close()
        return Parent(ours, self.log)

    def close(self) -> None:
        self.requests.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    def _ask(self, request: Launch | Extend, descriptor: int) -> Connection:
        lifeline, their_lifeline = Pipe()
        # If the parent has died, the child's first call reports it.
        with their_lifeline, contextlib.suppress(ConnectionError):
            socket.send_fds(self.requests, [b"\0"], [descriptor, their_lifeline.fileno()])
            lifeline.send(request)
        return lifeline


class Launcher(Parent):
    def __init__(
        self,
        environment: Mapping[str, str],
        hooks: Sequence[str],
        log: Path,
        preload: Sequence[str] = (),
    ) -> None:
        """`environment` and the start-up `hooks` are in force before `preload` is imported."""
        search_path = [
            str(Path(entry).absolute())
            for entry in environment.get("PYTHONPATH", "").split(os.pathsep)
            if entry
        ]
        ours, theirs = socket.socketpair()
        super().__init__(ours, log)
        log.parent.mkdir(parents=True, exist_ok=True)
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "vhil.process.parent", str(theirs.fileno()), *preload],
                env={
                    **environment,
                    "PYTHONPATH": os.pathsep.join([str(_BOOT), *search_path]),
                    "PYTHONUNBUFFERED": "1",
                    HOOKS_VARIABLE: " ".join(hooks),
                },
                cwd=_BOOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
