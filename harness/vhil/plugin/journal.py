"""Opens the run, writes each result as it arrives, and closes the run. Never in an xdist worker."""

import json
import signal
from collections.abc import Callable
from typing import Any

import pytest

from vhil.bench.bench import late_leaks, log_folder
from vhil.errors import ExitCode, VhilError
from vhil.plugin.attempts import RESULT_ATTRIBUTE, rerun_command
from vhil.plugin.state import WORKER_INPUT, Run
from vhil.results.console import closing_text
from vhil.results.folder import append_result, read_run, read_target, write_info
from vhil.results.records import Cause, Outcome, Problem, Result
from vhil.results.reports import write_reports
from vhil.running.folders import prepare_target_folder
from vhil.running.opening import describe_run, inspect_machine, now


def _result_of(run: Run, report: pytest.TestReport) -> Result | None:
    """A test's last report carries its result, unless its xdist worker died."""
    if encoded := getattr(report, RESULT_ATTRIBUTE, None):
        return Result.model_validate(json.loads(encoded))
    if report.when in ("setup", "call", "teardown"):
        return None
    suites = {test.nodeid: test.suite for test in read_target(run.folder).info.planned}
    logs = sorted(log_folder(run.folder / "logs", report.nodeid).glob("*.log"))
    return Result(
        nodeid=report.nodeid,
        suite=suites.get(report.nodeid, ""),
        outcome=Outcome.FAILED,
        cause=Cause(kind="crash", line="the pytest worker that ran this test died"),
        logs=[str(log.relative_to(run.folder)) for log in logs],
        rerun=rerun_command(run, report.nodeid),
    )


class Journal:
    def __init__(self, run: Run, show: Callable[[Result], None]) -> None:
        self._run = run
        self._show = show
        self._written: set[str] = set()
        self._problems: list[Problem] = []
        self._closing = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        run = self._run
        # A job that was started in the background inherits an ignored SIGINT.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        info = describe_run(run.target, run.settings)
        inspect_machine(run.target, info)
        if info.problems:
            info.finished = now()
        try:
            if not run.settings.managed:
                prepare_target_folder(run.folder)
            write_info(run.folder, info)
        except VhilError as error:
            run.stop(error)
        if info.problems and run.settings.managed:
            # `vhil run` gives the reasons, with no need of pytest's banner.
            run.config.pluginmanager.unregister(name="terminalreporter")
            pytest.exit(f"no test can run on {info.target}", pytest.ExitCode.TESTS_FAILED)
        if info.problems:
            self._write_reports()
            pytest.exit("\n".join(p.message for p in info.problems), pytest.ExitCode.TESTS_FAILED)

    def pytest_report_header(self) -> list[str]:
        target = self._run.target
        return [f"vhil: {target.note or f'target {target.name}'}", *self._run.info.warnings]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        chosen = self._run.settings.model_copy(update={"target": self._run.target.argument})
        node.workerinput[WORKER_INPUT] = chosen.model_dump_json()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = _result_of(self._run, report)
        # xdist also blames a test whose worker died just after reporting it.
        if result is None or result.nodeid in self._written:
            return
        self._written.add(result.nodeid)
        self._show(result)
        try:
            append_result(self._run.folder, result)
        except VhilError as error:
            self._problems.append(Problem(message=str(error), exit_code=error.exit_code))
            self._run.stop(error)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        info = read_target(run.folder).info
        info.finished = now()
        info.problems += self._problems
        for leak in late_leaks(run.folder / "logs"):
            info.problems.append(Problem(message=leak, exit_code=ExitCode.REGRESSION))
        try:
            write_info(run.folder, info)
            code = ExitCode.OK if run.settings.managed else self._write_reports()
        except VhilError as error:
            code, self._closing = error.exit_code, str(error)
        if code == ExitCode.MACHINE and run.settings.managed:
            session.exitstatus = int(code)
        elif code == ExitCode.USAGE:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif code and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if self._closing:
            print(f"\n{self._closing}")

    def _write_reports(self) -> ExitCode:
        report_dir = self._run.settings.report_dir
        verdict = write_reports(report_dir)
        self._closing = f"{closing_text(read_run(report_dir), verdict)}\nReports: {report_dir}"
        return ExitCode(verdict.exit_code)
