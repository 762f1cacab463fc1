"""Runs a test, again where that is called for, and reports it once."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import cast

import pytest
from _pytest.runner import runtestprotocol

from vhil.child.preload import preload_for
from vhil.core.device_plugin import most_together
from vhil.core.errors import ExitCode, Mismatch
from vhil.core.records import Attempt, Outcome, Problem, Result
from vhil.core.secrets import redact
from vhil.core.terminal import as_text
from vhil.plugin.ids import ARGUMENT, rerun_command
from vhil.plugin.markers import DEMANDS
from vhil.plugin.outcomes import Observed, judge, quarantine
from vhil.plugin.planning import suite_of
from vhil.plugin.state import Run
from vhil.plugin.witness import code_of
from vhil.process.failures import ChildFailure, summarise
from vhil.profiles.schema import KnownIssue, has_expired
from vhil.results.folder import encode
from vhil.results.logs import tail
from vhil.results.merge import is_regression, settle
from vhil.supervisor.causes import excerpt
from vhil.supervisor.children import Trial
from vhil.supervisor.diagnosis import Diagnosis, diagnose

RESULT_ATTRIBUTE = "vhil_result"
_BODY = pytest.StashKey[CodeType | None]()
_LONGEST_PROBLEM = 4000
_LONGEST_SECTION = 100_000


@dataclass
class _Attempt:
    result: Result
    seen: Observed


class Attempts:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._seen: Observed | None = None
        """Of the attempt that is under way."""
        self._pause_follows = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.stash[_BODY] = code_of(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # The scheduler ends a job by naming its last test again.
        is_pause = self._pause_follows
        self._pause_follows = self._run.is_worker and nextitem is item
        if is_pause:
            if nextitem is None:
                self._run.supervisor.finish()
            return True
        if self._pause_follows:
            nextitem = cast(pytest.Item, item.session)  # Only the session's fixtures stay up.
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        attempt = self._settle(item, nextitem)
        reports = attempt.seen.reports
        _align_reports(reports, attempt.result)
        setattr(reports[-1], RESULT_ATTRIBUTE, encode(attempt.result).decode())
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        assert self._seen
        with self._seen.witness.watching(item.stash.get(_BODY, None)):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._seen:
            self._seen.add(report, call.excinfo.value if call.excinfo else None)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A subtest reports at once, but whether its failure is excused is not yet known."""
        if self._seen and report.failed:
            if not self._seen.errors:
                self._seen.add(report, None)
            self._seen.texts[-1] = f"{report.head_line}\n{self._seen.texts[-1]}"
            report.outcome, report.wasxfail = "skipped", "counted with its test"
            _screen(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A worker, or a session that stopped early, has fixtures that no test tore down."""
        try:
            session._setupstate.teardown_exact(None)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            what = excerpt(summarise(error), _LONGEST_PROBLEM)
            message = f"a fixture failed in the session's teardown: {what}"
            self._run.post(problems=[Problem(message=message, exit_code=ExitCode.REGRESSION)])

    def _settle(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Attempt:
        retries = {Outcome.INFRA: 1, Outcome.FAILED: self._run.settings.reruns}
        earlier: list[Result] = []
        attempt = self._attempt(item, nextitem)
        if attempt.seen.asynchronous and attempt.result.outcome is Outcome.FAILED:
            self._name_operator(attempt.result, item, nextitem)
        while retries.get(attempt.result.outcome):
            retries[attempt.result.outcome] -= 1
            earlier.append(attempt.result)
            self._keep(attempt.result)
            attempt = self._attempt(item, nextitem)
        result = attempt.result
        if earlier and result.outcome is Outcome.INFRA and not result.devices:
            result.cause = earlier[0].cause  # The retry found no other device.
        result.earlier_attempts = [Attempt.model_validate(dict(each)) for each in earlier]
        if (result := settle(result)).outcome is Outcome.FLAKY:
            result.cause = next(each.cause for each in earlier if is_regression(each))
        return _Attempt(result, attempt.seen)

    def _keep(self, result: Result) -> None:
        """So that a failure outlasts whatever ends the run before the test has its result."""
        if is_regression(result):
            self._run.post(unsettled=[result])

    def _name_operator(
        self, result: Result, item: pytest.Item, nextitem: pytest.Item | None
    ) -> None:
        if not self._run.target.plugin.blocking_environment or not result.cause:
            return
        self._keep(result)
        rerun = self._attempt(item, nextitem, blocking=True).result
        result.logs += rerun.logs
        result.evidence["blocking_rerun"] = rerun.cause.line if rerun.cause else "did not fail"
        if rerun.cause and rerun.outcome is Outcome.FAILED:
            result.cause.operator = rerun.cause.operator or result.cause.operator
            result.cause.detail += f"\n\nWith blocking launches:\n{rerun.cause.detail}"

    def _attempt(
        self, item: pytest.Item, nextitem: pytest.Item | None, blocking: bool = False
    ) -> _Attempt:
        run, began = self._run, time.monotonic()
        usable = [device for device in run.info.devices if device.health in ("ok", "degraded")]
        healthy = most_together([d for d in usable if not run.supervisor.is_set_aside(d.uid)])
        demands = item.stash[DEMANDS]
        trial = run.supervisor.begin(item.nodeid, demands.device_count(healthy), blocking)
        trial.preload = preload_for(demands.capabilities)
        seen = self._seen = Observed()
        diagnosis = None
        try:
            seen.reports = runtestprotocol(item, log=False, nextitem=nextitem)
            # Of a unittest's errors, pytest reports one a phase and keeps the rest.
            for unreported in vars(item).pop("_excinfo", None) or ():
                seen.add(seen.reports[-1], unreported.value)
            for report in seen.reports:
                if report.failed and not seen.errors:  # A plugin had the last word on it.
                    seen.add(report, None)
            if not blocking and any(isinstance(error, Mismatch) for error in seen.errors):
                diagnosis = self._diagnose(self._result(item, seen, trial, began), seen)
            run.supervisor.end(failed=bool(seen.errors), last=nextitem is None)
        except (KeyboardInterrupt, pytest.exit.Exception):
            if seen.errors:
                self._keep(self._result(item, seen, trial, began))
            raise
        finally:
            self._seen = None
        result = self._result(item, seen, trial, began)
        if diagnosis:
            diagnosis.add_to(result)
        return _Attempt(result, seen)

    def _diagnose(self, result: Result, seen: Observed) -> Diagnosis | None:
        if result.outcome is not Outcome.FAILED:
            return None
        self._keep(result)
        return diagnose(self._run.supervisor, seen.culprit)

    def _result(self, item: pytest.Item, seen: Observed, trial: Trial, began: float) -> Result:
        run = self._run
        result = Result(
            nodeid=item.nodeid,
            suite=suite_of(item),
            outcome=Outcome.PASSED,
            seconds=round(time.monotonic() - began, 3),
            devices=trial.devices,
            evidence=trial.record.facts,
            measurements=trial.record.measurements,
            models=trial.record.models,
            exploratory=item.get_closest_marker("exploratory") is not None,
            survey=item.get_closest_marker("survey") is not None,
            curve=trial.record.curve,
            module_curve=trial.record.module_curve,
            rerun=rerun_command(run, item.stash.get(ARGUMENT, item.nodeid)),
        )
        if trial.events:
            result.evidence["device_events"] = [f"{e.uid}: {e.description}" for e in trial.events]
        if trial.leaks:
            result.evidence["leaks"] = trial.leaks
        judge(result, seen, trial, [issue for issue in self._known if issue.lists(item.nodeid)])
        for entry in run.target.profile.quarantine:
            if entry.test == item.nodeid and not has_expired(entry, run.info.started):
                quarantine(result, entry)
        result.logs = [str(log.relative_to(run.folder)) for log in _logs(seen, trial)]
        if result.logs and result.outcome in (Outcome.FAILED, Outcome.INFRA, Outcome.KNOWN):
            result.log_tail = tail(result, run.folder)
        return result

    @cached_property
    def _known(self) -> list[KnownIssue]:
        run = self._run
        return [
            issue
            for issue in run.target.profile.known
            if issue.affects(run.info.packages) and not has_expired(issue, run.info.started)
        ]


def _logs(seen: Observed, trial: Trial) -> list[Path]:
    telling = [seen.culprit.log] if isinstance(seen.culprit, ChildFailure) else []
    logs = list(dict.fromkeys([*telling, *trial.logs]))
    logs += [log.with_suffix(".stacks.txt") for log in logs]
    return [log for log in [*logs, *dict.fromkeys(trial.record.attachments)] if log.exists()]


def _align_reports(reports: list[pytest.TestReport], result: Result) -> None:
    """Makes pytest's own summary and exit status agree with the outcome."""
    failed = [report for report in reports if report.failed]
    # With subtests, no phase need have failed.
    first, *_ = failed or [report for report in reports if report.when == "call"] or reports[-1:]
    if result.outcome is Outcome.KNOWN:
        for report in (first, *failed):
            report.outcome, report.wasxfail = "skipped", f"known issue: {result.known_issue}"
    elif result.cause and result.outcome in (Outcome.FAILED, Outcome.INFRA):
        first.outcome = "failed"
        cause = result.cause
        lines = f"{cause.line}\n{cause.advice}" if result.module_curve else cause.line
        first.longrepr = f"{lines.rstrip()}\nRerun: {result.rerun}\n\n{cause.detail}"
        vars(first).pop("wasxfail", None)
    for report in reports:
        _screen(report)


def _screen(report: pytest.TestReport) -> None:
    """For pytest's own terminal and JUnit file, which vhil does not write."""
    report.sections = [
        (title, as_text(excerpt(text, _LONGEST_SECTION))) for title, text in report.sections
    ]
    if isinstance(report.longrepr, tuple):
        report.longrepr = (*report.longrepr[:2], as_text(redact(report.longrepr[2])))
    elif report.longrepr:
        report.longrepr = as_text(redact(report.longreprtext))
