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

from vhil.errors import ExitCode
from vhil.locations import ROOT, SUITES
from vhil.process.linux import describe_exit
from vhil.profiles.choose import Target
from vhil.results.folder import is_target, read_target, write_info
from vhil.results.records import Problem
from vhil.running.folders import prepare_target_folder
from vhil.running.opening import describe_run, now
from vhil.running.settings import Settings

# Not `-m pytest`, which would put a vLLM or verl checkout in the current folder on the path.
_RUN_PYTEST = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
_OWN_ENDINGS = {pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED}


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


def call_pytest(settings: Settings, arguments: Sequence[str], quiet: bool = False) -> tuple[int, int]:
    """Returns pytest's exit status, and the signal that stopped it or 0."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # Unnamed, so that no kill can leave it behind.
    with tempfile.TemporaryFile("w") as file:
        file.write(settings.model_dump_json())
        file.flush()
        process = subprocess.Popen(
            pytest_command(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), arguments),
            env=environment,
            stdout=subprocess.DEVNULL if quiet else None,
            start_new_session=True,
        )
        with _forwarding_signals(process) as received:
            status = process.wait()
    return status, received[0] if received else 0


def run_target(
    target: Target, settings: Settings, arguments: Sequence[str], quiet: bool = False
) -> int:
    """Returns the signal that stopped the run, or 0."""
    folder = settings.report_dir / target.name
    prepare_target_folder(folder)
    display = ["-qq", "--no-header", "--no-summary", "--tb=short"]
    status, stopped_by = call_pytest(settings, [*display, *arguments], quiet)
    info = read_target(folder).info if is_target(folder) else describe_run(target, settings)
    if stopped_by:
        message = f"stopped by {signal.Signals(stopped_by).name}"
        info.problems.append(Problem(message=message, exit_code=128 + stopped_by))
    elif status not in _OWN_ENDINGS and not info.problems:
        misused = status == pytest.ExitCode.USAGE_ERROR
        message = "pytest refused its arguments" if misused else f"pytest {describe_exit(status)}"
        code = ExitCode.USAGE if misused else ExitCode.REGRESSION
        info.problems.append(Problem(message=message, exit_code=code))
    info.finished = info.finished or now()
    write_info(folder, info)
    return stopped_by


@contextlib.contextmanager
def _forwarding_signals(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """The first signal interrupts pytest and its workers. A second kills them."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL if received else signal.SIGINT)
        received.append(number)

    earlier = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
