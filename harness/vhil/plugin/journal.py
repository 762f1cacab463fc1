"""Writes each result as it arrives. Never in an xdist worker."""

import signal
from collections.abc import Callable
from typing import Any

import pytest

from vhil.core.errors import ExitCode, VhilError
from vhil.core.records import Cause, Outcome, Problem, Result
from vhil.core.terminal import as_text, defused
from vhil.plugin.attempts import RESULT_ATTRIBUTE
from vhil.plugin.ids import argument_of, rerun_command
from vhil.plugin.state import WORKER_INPUT, Run
from vhil.results.folder import append_result
from vhil.results.merge import cannot_attach
from vhil.supervisor.children import log_folder


class Journal:
    def __init__(self, run: Run, show: Callable[[Result], None]) -> None:
        self._run = run
        self._show = show
        self._written: set[str] = set()
        self._codes: set[ExitCode] = set()
        """What the failures so far call for."""
        self._unexplained_deaths = 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        # A job that was started in the background inherits an ignored SIGINT.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        # Warnings, ids and errors of collection reach pytest's terminal by ways of their own.
        if self._run.config.pluginmanager.has_plugin("terminalreporter"):
            writer: Any = self._run.config.get_terminal_writer()
            write = writer.write
            writer.write = lambda text, **markup: write(defused(text), **markup)

    def pytest_report_header(self) -> list[str]:
        target = self._run.target
        lines = [f"vhil: {target.note or f'target {target.name}'}", *self._run.info.warnings]
        return [as_text(line) for line in lines]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[WORKER_INPUT] = self._run.settings.encode()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._unexplained_deaths += error is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        if self._unexplained_deaths > 0 and not interrupted:
            message = "a pytest worker died outside any test, as it may in the session's teardown"
            self._run.post(problems=[Problem(message=message, exit_code=ExitCode.REGRESSION)])
        most = session.config.getoption("maxfail")
        stopped = most and session.testsfailed >= most and not self._run.settings.dealt
        if stopped and self._codes and ExitCode.REGRESSION not in self._codes:
            # The tests that were not reached are then no regression of their own.
            message = "pytest stopped early, as -x or --maxfail asks"
            self._run.post(problems=[Problem(message=message, exit_code=min(self._codes))])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A test's last report carries its result, unless its xdist worker died."""
        if encoded := getattr(report, RESULT_ATTRIBUTE, None):
            result = Result.model_validate_json(encoded)
        # xdist also blames a test whose worker died just after reporting it.
        elif report.when in ("setup", "call", "teardown") or report.nodeid in self._written:
            return
        else:
            result = self._crashed(report.nodeid)
            self._unexplained_deaths -= 1
        if result.outcome is Outcome.INFRA:
            self._codes.add(ExitCode.MACHINE)
        elif result.outcome is Outcome.FAILED:
            self._codes.add(ExitCode.USAGE if cannot_attach(result) else ExitCode.REGRESSION)
        self._written.add(result.nodeid)
        self._show(result)
        try:
            append_result(self._run.folder, result)
        except VhilError as error:
            if result.outcome is Outcome.FAILED:
                self._run.post(unsettled=[result])  # A full disk must not hide it.
            self._run.stop(error)

    def _crashed(self, nodeid: str) -> Result:
        run = self._run
        logs = sorted(log_folder(run.logs, nodeid).glob("*.log"))
        return Result(
            nodeid=nodeid,
            suite=next((test.suite for test in run.plan() if test.nodeid == nodeid), ""),
            outcome=Outcome.FAILED,
            cause=Cause(kind="crash", line="the pytest worker that ran this test died"),
            logs=[str(log.relative_to(run.folder)) for log in logs],
            rerun=rerun_command(run, argument_of(run, nodeid)),
        )
