"""Notes with coverage.py which lines of the stack each process runs.

A child is killed at its end, so its processes write as they go, and at once when they are asked.
"""

import atexit
import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vhil.process.hooks import after_import

FILE_VARIABLE = "VHIL_LINES_FILE"
IN_A_CHILD = "lines"
_SECONDS_BETWEEN_WRITES = 0.25
_SECONDS_TO_ANSWER = 5


class _Notes:
    def __init__(self, folders: tuple[str, ...]) -> None:
        import coverage

        self._folders = folders
        self._listener: socket.socket | None = None
        self._compiled: dict[str, set[int]] = {}
        self._coverage = coverage.Coverage(data_file=None, config_file=False, source=folders)
        self._coverage.set_option("run:disable_warnings", ["already-imported"])
        # The other core reports a line only the first time, and an engine serves several tests.
        os.environ["COVERAGE_CORE"] = "ctrace"
        self._coverage.start()
        # coverage.py's own way of saving takes a tenth of a second, and does not survive a fork.
        self._executed: Any = self._coverage._collector.data  # type: ignore[union-attr]

    def write(self) -> None:
        news = [dict(_taken(each)) for each in (self._executed, self._compiled)]
        with contextlib.suppress(OSError):
            if any(news):
                with Path(os.environ[FILE_VARIABLE]).open("ab", buffering=0) as file:
                    file.write(json.dumps(news).encode() + b"\n")

    def listen(self) -> None:
        """Not in the warm parent, which must have one thread when it forks."""
        if self._listener:
            self._listener.close()
        file, self._listener = Path(os.environ[FILE_VARIABLE]), None
        if file.name == IN_A_CHILD:
            with contextlib.suppress(OSError):
                listener = socket.create_server(f"{file}.{os.getpid()}", family=socket.AF_UNIX)
                listener.settimeout(_SECONDS_BETWEEN_WRITES)
                self._listener = listener
                threading.Thread(target=self._serve, args=[listener], daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            try:
                with listener.accept()[0]:
                    self.write()
            except OSError:
                self.write()

    def note_compiled(self, dynamo: Any) -> None:
        """Dynamo reads these lines, and the interpreter never runs them."""
        translator = dynamo.InstructionTranslatorBase
        starts_line, real = translator.starts_line, dict[str, str]()

        def note(frame: Any, line: int) -> None:
            if (name := frame.f_code.co_filename) not in real:
                real[name] = os.path.realpath(name)
            if real[name].startswith(self._folders):
                self._compiled.setdefault(real[name], set()).add(line)
            starts_line(frame, line)

        translator.starts_line = note


_notes: list[_Notes] = []


def record_lines(*folders: str) -> None:
    """A start-up hook. `folders` are those of the packages."""
    if FILE_VARIABLE not in os.environ:
        return
    _notes.append(notes := _Notes(folders))
    after_import("torch._dynamo.symbolic_convert")(notes.note_compiled)
    os.register_at_fork(before=notes.write, after_in_child=notes.listen)
    leave = os._exit

    def write_and_leave(status: int) -> Any:
        notes.write()
        leave(status)

    os._exit = write_and_leave
    atexit.register(notes.write)
    notes.listen()


def resume_recording() -> None:
    """In a child that was forked from the warm parent, once it has its own variables."""
    for notes in _notes:
        notes.listen()


def ask_to_write(file: Path) -> None:
    """Returns once each process that notes its lines there has written them all."""
    for address in file.parent.glob(f"{file.name}.*"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as process:
            process.settimeout(_SECONDS_TO_ANSWER)
            process.connect(str(address))
            process.recv(1)


def _taken(by_file: dict[str, set[int]]) -> Iterator[tuple[str, list[int]]]:
    """Other threads go on adding meanwhile."""
    for file, lines in by_file.copy().items():
        if lines:
            taken = list(lines)
            lines.difference_update(taken)
            yield file, taken
