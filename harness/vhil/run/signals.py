"""What SIGINT and SIGTERM do to a command."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

from vhil.core.errors import Stopped


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """As Ctrl-C does, it raises, so that the command can take back what it had begun."""

    def stop(number: int, frame: object) -> None:
        raise Stopped("stopped by SIGTERM", 128 + number)

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


class Forwarder:
    """The first signal interrupts pytest and its workers. A second kills them.

    It is entered before pytest starts, which would otherwise inherit an ignored SIGINT.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Forwarder":
        self._earlier = {
            n: signal.signal(n, self._receive) for n in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def forward_to(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        if self.received:
            process.kill()

    def _receive(self, number: int, frame: object) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL if self.received else signal.SIGINT)
        self.received.append(number)
