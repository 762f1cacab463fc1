"""Lets `breakpoint()` in any process of a child talk to the terminal that `vhil run` has."""

import contextlib
import os
import select
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vhil.core.locations import scratch_root
from vhil.core.secrets import redact

FOLDER_VARIABLE = "VHIL_DEBUGGER"
_SOCKET, _STOPPED = "socket", "stopped"


def debugger_environment() -> dict[str, str]:
    """For a child. vhil's own deadlines know of a breakpoint, and vLLM's do not."""
    if FOLDER_VARIABLE not in os.environ:
        return {}
    return {"PYTHONBREAKPOINT": f"{__name__}.stop", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400"}


def is_stopped() -> bool:
    folder = os.environ.get(FOLDER_VARIABLE)
    return bool(folder) and Path(str(folder), _STOPPED).exists()


def stop() -> None:
    import pdb

    class Remote(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            with socket.socket(socket.AF_UNIX) as terminal:
                terminal.connect(str(Path(os.environ[FOLDER_VARIABLE], _SOCKET)))
                with terminal.makefile("r") as self.stdin, terminal.makefile("w") as self.stdout:
                    super().interaction(*args)
            self.stdout = sys.stdout

    Remote(stdout=sys.stdout, nosigint=True, readrc=False).set_trace(sys._getframe(1))


@contextlib.contextmanager
def serving_breakpoints() -> Iterator[None]:
    """Processes that have stopped get the terminal in turn."""
    with (
        tempfile.TemporaryDirectory(prefix="vhil-", dir=scratch_root()) as folder,
        socket.create_server(str(Path(folder, _SOCKET)), family=socket.AF_UNIX) as listener,
    ):
        os.environ[FOLDER_VARIABLE] = folder
        threading.Thread(target=_serve, args=[listener, Path(folder)], daemon=True).start()
        try:
            yield
        finally:
            del os.environ[FOLDER_VARIABLE]


def _serve(listener: socket.socket, folder: Path) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as process, contextlib.suppress(ConnectionError):
                (folder / _STOPPED).touch()
                try:
                    _relay(process)
                finally:
                    (folder / _STOPPED).unlink()


def _relay(process: socket.socket) -> None:
    """A command is read only at a prompt, so that those typed ahead reach the next stop."""
    is_prompting = False
    while True:
        ready, _, _ = select.select([process.fileno(), *[0] * is_prompting], [], [])
        if process.fileno() in ready:
            if not (text := process.recv(1 << 16).decode(errors="replace")):
                return
            print(redact(text), end="", flush=True)
            is_prompting = text.endswith(("(Pdb) ", "(com) ", ">>> ", "... "))
        elif typed := os.read(0, 1):
            process.sendall(typed)
            is_prompting = typed != b"\n"
        else:
            return
