"""Runs one target in a pytest process of its own, and closes its report whatever befalls that."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from vhil.errors import ExitCode, MachineFault
from vhil.process.linux import describe_exit
from vhil.profiles.choose import Target
from vhil.results.folder import read_target, write_info
from vhil.results.records import Problem
from vhil.running.folders import prepare_target_folder
from vhil.running.opening import describe_run, now
from vhil.running.pytest_command import TERSE, pytest_command, pytest_environment
from vhil.running.settings import Settings

_OWN_ENDINGS = {
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
}


def call_pytest(
    settings: Settings, arguments: Sequence[str], quiet: bool = False
) -> tuple[int, int]:
    """Returns pytest's exit status, and the signal that stopped it or 0."""
    with _settings_file(settings) as path, Forwarder() as signals:
        process = subprocess.Popen(
            pytest_command(path, arguments),
            env=pytest_environment(os.environ),
            stdout=subprocess.DEVNULL if quiet else None,
            start_new_session=True,
        )
        signals.forward_to(process)
        status = process.wait()
    return status, signals.received[0] if signals.received else 0


def announce(target: Target, settings: Settings) -> None:
    """Puts the target on record as unfinished, so that whatever befalls the run cannot hide it."""
    folder = settings.report_dir / target.name
    prepare_target_folder(folder)
    write_info(folder, describe_run(target, settings))


def run_target(
    target: Target, settings: Settings, arguments: Sequence[str], quiet: bool = False
) -> int:
    """Returns the signal that stopped the run, or 0."""
    announce(target, settings)
    folder = settings.report_dir / target.name
    status, stopped_by = call_pytest(settings, [*TERSE, *arguments], quiet)
    if stopped_by:
        close_stopped(folder, stopped_by)
    elif status in _OWN_ENDINGS or read_target(folder).info.problems:
        close_run(folder)
    elif status == pytest.ExitCode.USAGE_ERROR:
        close_run(folder, Problem(message="pytest refused its arguments", exit_code=ExitCode.USAGE))
    elif status == ExitCode.MACHINE:
        close_run(folder, Problem(message=f"the disk of {folder} was full", exit_code=status))
    else:
        ending = f"pytest {describe_exit(status)}"
        close_run(folder, Problem(message=ending, exit_code=ExitCode.REGRESSION))
    return stopped_by


def close_stopped(folder: Path, number: int) -> None:
    message = f"stopped by {signal.Signals(number).name}"
    close_run(folder, Problem(message=message, exit_code=128 + number))


def close_run(folder: Path, *problems: Problem) -> None:
    info = read_target(folder).info
    info.problems += problems
    info.finished = info.finished or now()
    write_info(folder, info)


@contextlib.contextmanager
def _settings_file(settings: Settings) -> Iterator[Path]:
    """Unnamed, so that no kill can leave it behind."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            unwritten = settings.model_dump_json().encode()
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError as error:
            raise MachineFault(
                f"cannot write a temporary file: {error.strerror}. Free space, or set TMPDIR."
            ) from None
        yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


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
