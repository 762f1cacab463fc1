"""Runs one target in a pytest process of its own, and closes its report whatever befalls that."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from vhil.errors import ExitCode, MachineFault
from vhil.locations import ROOT, SUITES
from vhil.process.linux import describe_exit
from vhil.profiles.choose import Target
from vhil.results.folder import read_target, write_info
from vhil.results.records import Problem
from vhil.running.folders import prepare_target_folder
from vhil.running.opening import describe_run, now
from vhil.running.settings import Settings

# Not `-m pytest`, which would put a vLLM or verl checkout in the current folder on the path.
_RUN_PYTEST = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
_OWN_ENDINGS = {
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
}


def pytest_command(settings_file: Path, arguments: Sequence[str]) -> list[str]:
    return [
        *(sys.executable, "-c", _RUN_PYTEST),
        *("-c", str(Path(__file__).with_name("pytest.ini"))),
        f"--rootdir={ROOT}",
        f"--confcutdir={SUITES}",
        *("-p", "vhil.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider"),
        f"--vhil-settings={settings_file}",
        *arguments,
    ]


def call_pytest(
    settings: Settings, arguments: Sequence[str], quiet: bool = False
) -> tuple[int, int]:
    """Returns pytest's exit status, and the signal that stopped it or 0."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with _settings_file(settings) as path, _Forwarder() as signals:
        process = subprocess.Popen(
            pytest_command(path, arguments),
            env=environment,
            stdout=subprocess.DEVNULL if quiet else None,
            start_new_session=True,
        )
        status = signals.wait_for(process)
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
    display = ["-qq", "--no-header", "--no-summary", "--tb=short"]
    status, stopped_by = call_pytest(settings, [*display, *arguments], quiet)
    if stopped_by:
        close_stopped(folder, stopped_by)
    elif status in _OWN_ENDINGS or read_target(folder).info.problems:
        _close(folder)
    elif status == pytest.ExitCode.USAGE_ERROR:
        _close(folder, Problem(message="pytest refused its arguments", exit_code=ExitCode.USAGE))
    elif status == ExitCode.MACHINE:
        _close(folder, Problem(message=f"the disk of {folder} was full", exit_code=status))
    else:
        ending = f"pytest {describe_exit(status)}"
        _close(folder, Problem(message=ending, exit_code=ExitCode.REGRESSION))
    return stopped_by


def close_stopped(folder: Path, number: int) -> None:
    message = f"stopped by {signal.Signals(number).name}"
    _close(folder, Problem(message=message, exit_code=128 + number))


def _close(folder: Path, *problems: Problem) -> None:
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


class _Forwarder:
    """The first signal interrupts pytest and its workers. A second kills them.

    It is entered before pytest starts, which would otherwise inherit an ignored SIGINT.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "_Forwarder":
        self._earlier = {
            n: signal.signal(n, self._receive) for n in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def wait_for(self, process: "subprocess.Popen[bytes]") -> int:
        self._process = process
        if self.received:
            process.kill()
        return process.wait()

    def _receive(self, number: int, frame: object) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL if self.received else signal.SIGINT)
        self.received.append(number)
