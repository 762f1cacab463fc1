"""Runs one target in a pytest process of its own, and closes its record whatever befalls that."""

import os
import selectors
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import IO, TextIO

from vhil.core.errors import VhilError
from vhil.core.secrets import redact
from vhil.run.mailbox import unnamed_file
from vhil.run.pytest_command import TERSE, pytest_command, pytest_environment
from vhil.run.recorder import Recorder
from vhil.run.settings import Settings
from vhil.run.signals import Forwarder

_POLL_SECONDS = 0.05
_LONGEST_LINE = 1 << 20
_DEBUGGER_PROMPT = b"(Pdb) "


def run_target(
    recorder: Recorder, arguments: Sequence[str], signals: Forwarder, quiet: bool = False
) -> None:
    try:
        if not signals.received and recorder.inspect() and not signals.received:
            arguments = [*TERSE, *arguments]
            status = call_pytest(recorder.open(), arguments, signals, recorder.sync, quiet)
            if not signals.received:
                recorder.pytest_ended(status)
    except VhilError as error:
        recorder.problem(str(error), error.exit_code)
    if signals.received:
        recorder.stopped_by(signals.received[0])
    recorder.close()


def call_pytest(
    settings: Settings,
    arguments: Sequence[str],
    signals: Forwarder,
    meanwhile: Callable[[], None] = lambda: None,
    quiet: bool = False,
) -> int:
    """Returns pytest's exit status. Its output passes through this process, as all output does."""
    with (
        unnamed_file(settings.encode()) as path,
        subprocess.Popen(
            pytest_command(path, arguments),
            env=pytest_environment(os.environ),
            stdout=subprocess.DEVNULL if quiet else subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process,
        selectors.DefaultSelector() as pipes,
    ):
        signals.forward_to(process)
        for pipe, stream in [(process.stdout, sys.stdout), (process.stderr, sys.stderr)]:
            if pipe:
                pipes.register(pipe, selectors.EVENT_READ, _Relay(pipe, stream))
        # Not until the pipes close, since a process that a test left behind may hold them.
        while (status := process.poll()) is None:
            meanwhile()
            for key, _ in pipes.select(_POLL_SECONDS):
                if not key.data.read():
                    pipes.unregister(key.fileobj)
        for key in pipes.get_map().values():
            key.data.read(last=True)
    return status


class _Relay:
    """Passes on whole lines, so that no secret is cut in two."""

    def __init__(self, pipe: IO[bytes], stream: TextIO) -> None:
        self._pipe, self._stream = pipe.fileno(), stream
        self._held = b""
        os.set_blocking(self._pipe, False)

    def read(self, last: bool = False) -> bool:
        """Says whether there may be more."""
        try:
            piece = os.read(self._pipe, _LONGEST_LINE)
        except BlockingIOError:
            piece = b""
        text = self._held + piece
        whole = last or not piece or len(text) > _LONGEST_LINE or text.endswith(_DEBUGGER_PROMPT)
        end = len(text) if whole else text.rfind(b"\n") + 1
        self._stream.write(redact(text[:end].decode(errors="replace")))
        self._stream.flush()
        self._held = text[end:]
        return bool(piece)
