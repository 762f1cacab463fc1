"""Starts a warm parent, and asks it for children."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path

from vhil.core.messages import Launch
from vhil.process.child import Child
from vhil.process.startup import HOOKS_VARIABLE

_BOOT = Path(__file__).parent / "boot"
# Ray and ZeroMQ put sockets in a child's scratch folder, and a socket's path holds 107 bytes.
_LONGEST_SCRATCH_ROOT = 16


def new_scratch_path() -> Path:
    root = tempfile.gettempdir()
    short_root = root if len(root) <= _LONGEST_SCRATCH_ROOT else "/tmp"
    return Path(short_root) / f"vhil-{secrets.token_hex(4)}"


class Launcher:
    def __init__(
        self,
        environment: Mapping[str, str],
        hooks: Sequence[str],
        log: Path,
        preload: Sequence[str] = (),
    ) -> None:
        """`environment` and the start-up `hooks` are in force before `preload` is imported."""
        self.log = log
        search_path = [
            str(Path(entry).absolute())
            for entry in environment.get("PYTHONPATH", "").split(os.pathsep)
            if entry
        ]
        self._requests, theirs = socket.socketpair()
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

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, name: str, launch: Launch) -> Child:
        channel, their_channel = Pipe()
        lifeline, their_lifeline = Pipe()
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        # If the parent has died, the child's first call reports it.
        with their_channel, their_lifeline, contextlib.suppress(ConnectionError):
            ends = [their_channel.fileno(), their_lifeline.fileno()]
            socket.send_fds(self._requests, [b"\0"], ends)
            lifeline.send(launch)
        return Child(name, launch, channel, lifeline, self._process, self.log)

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()
