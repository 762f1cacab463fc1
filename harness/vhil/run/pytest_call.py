"""Starts one pytest on this machine, and passes its output on."""

import os
import selectors
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, TextIO

from vhil.core.secrets import redact
from vhil.run.config_files import by_config_file
from vhil.run.mailbox import unnamed_file
from vhil.run.pytest_command import pytest_command, pytest_environment
from vhil.run.settings import Settings
from vhil.run.signals import Forwarder

_POLL_SECONDS = 0.05
_LONGEST_LINE = 1 << 20
_DEBUGGER_PROMPT = b"(Pdb) "


@dataclass
class PytestCall:
    settings: Settings
    arguments: list[str]


def pytest_calls(
    settings: Settings, tests: Sequence[str], options: Sequence[str]
) -> list[PytestCall]:
    """One for each configuration file, so that no suite's settings reach another suite."""
    return [
        PytestCall(settings.model_copy(update={"config_file": file}), [*own, *options])
        for file, own in by_config_file(tests).items()
    ]


def call_pytest(
    call: PytestCall,
    signals: Forwarder,
    meanwhile: Callable[[], None] = lambda: None,
    quiet: bool = False,
) -> int:
    """Returns pytest's exit status. Its output passes through this process, as all output does."""
    with (
        unnamed_file(call.settings.encode()) as path,
        subprocess.Popen(
            pytest_command(path, call.arguments, call.settings.config_file),
            env=pytest_environment(os.environ, call.settings.config_file),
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
