"""Time limits for vendors' tools and libraries, which hang when a device does."""

import contextlib
import math
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from vhil.core.errors import MachineFault, UsageError

T = TypeVar("T")

LIMIT_VARIABLE = "VHIL_DEVICE_QUERY_SECONDS"
_DEFAULT_SECONDS = 20.0
_LONGEST_SECONDS = 3600


class NoAnswer(MachineFault):
    """A vendor's tool or library ran past its time limit."""

    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(
            f"{what} timed out: it gave no answer in {seconds:g} s, so the driver or a device may "
            f"be hung. Reset the device or reboot; if it is only slow, raise {LIMIT_VARIABLE}."
        )


def limit_seconds() -> float:
    chosen = os.environ.get(LIMIT_VARIABLE)
    try:
        seconds = float(chosen) if chosen else _DEFAULT_SECONDS
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise UsageError(
            f"{LIMIT_VARIABLE} is {chosen!r}. Set it to a number of seconds, "
            f"above 0 and at most {_LONGEST_SECONDS}."
        )
    return seconds


def run_tool(
    argv: Sequence[str], environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a tool, with both of its streams in `stdout`. Any exit status is returned."""
    seconds = limit_seconds()
    shown = f"`{shlex.join([Path(argv[0]).name, *argv[1:]])}`"
    try:
        tool = subprocess.Popen(
            argv,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise MachineFault(
            f"{shown} cannot be started: {error.strerror}. Check the driver's installation."
        ) from None
    try:
        output, _ = tool.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise NoAnswer(shown, seconds) from None
    finally:
        if tool.returncode is None:
            _abandon(tool)
    return subprocess.CompletedProcess(argv, tool.returncode, output.decode(errors="replace"))


def _abandon(tool: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(tool.pid, signal.SIGKILL)
    # A process stuck inside the driver outlives even SIGKILL, so this wait has a limit too.
    with contextlib.suppress(subprocess.TimeoutExpired):
        tool.wait(1)
    if tool.stdout:
        tool.stdout.close()


def excerpt(output: str) -> str:
    """A tool's output as one short line, for a message."""
    line = " ".join(output.split())
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"


class LimitedCalls:
    """Calls into a library that may never return. While one is stuck, the rest fail at once."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._stuck: threading.Thread | None = None

    def __call__(self, function: Callable[[], T]) -> T:
        seconds = limit_seconds()
        if self._stuck and self._stuck.is_alive():
            raise NoAnswer(self._library, seconds)
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        # Not an executor, whose threads would keep the interpreter from exiting.
        thread = threading.Thread(target=call, name=f"vhil {self._library}", daemon=True)
        thread.start()
        thread.join(seconds)
        if not result.done():
            self._stuck = thread
            raise NoAnswer(self._library, seconds)
        return result.result()
