"""Runs a test, again where that is called for, and settles its outcome."""

import shlex
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import pytest
from _pytest.runner import runtestprotocol

from vhil.bench.bench import Trial
from vhil.bench.causes import cause_of, machine_cause, read_logs
from vhil.plugin.markers import DEMANDS
from vhil.plugin.planning import path_in_id, suite_of
from vhil.plugin.state import Run
from vhil.process.failures import ChildFailure
from vhil.profiles.schema import KnownIssue
from vhil.results.folder import encode
from vhil.results.records import Attempt, Cause, Outcome, Result
from vhil.secrets import redact
from vhil.stack.preload import preload_for

RESULT_ATTRIBUTE = "vhil_result"


@dataclass
class _Attempt:
    result: Result
    reports: list[pytest.TestReport]
    asynchronous: bool


def rerun_command(run: Run, nodeid: str) -> str:
    """For the folder that the run was started in."""
    name, separator, test = nodeid.partition("::")
    path = run.config.rootpath / name
    if not run.settings.managed and path.is_file():
        nodeid = f"{path_in_id(path, run.config)}{separator}{test}"
    words = ["vhil", "run", nodeid, "--target", run.target.argument]
    if run.settings.tier != "premerge":
        words += ["--tier", run.settings.tier]
    if run.settings.seed:
        words += ["--seed", str(run.settings.seed)]
    return shlex.join(words + ["--cold"] * run.settings.cold)


class Attempts:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._errors: list[BaseException] = []
        self._pause_follows = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # The scheduler ends a job by naming its last test again.
        is_pause, self._pause_follows = self._pause_follows, nextitem is item
        if is_pause:
            if nextitem is None:
                self._run.bench.finish()
            return True
        if self._pause_follows:
            nextitem = cast(pytest.Item, item.session)  # Only the session's fixtures stay up.
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        attempt = self._settle(item, nextitem)
        _align_reports(attempt)
        setattr(attempt.reports[-1], RESULT_ATTRIBUTE, encode(attempt.result).decode())
        for report in attempt.reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            error = call.excinfo.value if call.excinfo else AssertionError(report.longreprtext)
            self._errors.append(error)
        return report

    def _settle(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Attempt:
        retries = {Outcome.INFRA: 1, Outcome.FAILED: self._run.settings.reruns}
        earlier: list[Result] = []
        attempt = self._attempt(item, nextitem)
        if attempt.asynchronous and attempt.result.outcome is Outcome.FAILED:
            self._name_operator(attempt.result, item, nextitem)
        while retries.get(attempt.result.outcome):
            retries[attempt.result.outcome] -= 1
            earlier.append(attempt.result)
            attempt = self._attempt(item, nextitem)
        result = attempt.result
        result.earlier_attempts = [Attempt.model_validate(dict(each)) for each in earlier]
        failures = [each for each in earlier if each.outcome is Outcome.FAILED]
        if failures and result.outcome is not Outcome.FAILED:
            # No later attempt wipes out a failure.
            result.outcome = Outcome.FLAKY if result.outcome is Outcome.PASSED else Outcome.FAILED
            result.cause = failures[0].cause
        elif earlier and result.outcome is Outcome.INFRA and not result.devices:
            result.cause = earlier[0].cause  # The retry found no other device.
        return attempt

    def _name_operator(
        self, result: Result, item: pytest.Item, nextitem: pytest.Item | None
    ) -> None:
        if not self._run.target.plugin.blocking_environment or not result.cause:
            return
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
        healthy = sum(not run.bench.is_set_aside(device.uid) for device in usable)
        demands = item.stash[DEMANDS]
        trial = run.bench.begin(item.nodeid, demands.device_count(healthy), blocking)
        trial.preload = preload_for(demands.capabilities)
        self._errors = []
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        run.bench.end(failed=bool(self._errors), last=nextitem is None)
        result = Result(
            nodeid=item.nodeid,
            suite=suite_of(item),
            outcome=Outcome.PASSED,
            seconds=round(time.monotonic() - began, 3),
            devices=trial.devices,
            evidence=trial.record.facts,
            measurements=trial.record.measurements,
            models=trial.record.models,
            curve=trial.record.curve,
            rerun=rerun_command(run, item.nodeid),
        )
        if trial.events:
            result.evidence["device_events"] = [f"{e.uid}: {e.description}" for e in trial.events]
        if trial.leaks:
            result.evidence["leaks"] = trial.leaks
        asynchronous = self._judge(result, reports, trial)
        result.logs = [str(log.relative_to(run.folder)) for log in self._logs(trial)]
        return _Attempt(result, reports, asynchronous)

    def _judge(self, result: Result, reports: list[pytest.TestReport], trial: Trial) -> bool:
        """Sets the outcome and cause, and says whether that was an asynchronous device error."""
        known = self._known_issues(result.nodeid)
        if self._errors:
            error = self._errors[0]
            triage = read_logs(error, trial)
            cause = result.cause = machine_cause(error, trial) or cause_of(error, triage)
            cause.line = redact(cause.line)
            cause.detail = redact("\n\n".join(r.longreprtext for r in reports if r.failed))
            result.outcome = Outcome.INFRA if cause.blame == "machine" else Outcome.FAILED
            listed = next((issue for issue in known if issue.explains(cause.line)), None)
            if listed and result.outcome is Outcome.FAILED and not trial.leaks:
                result.outcome, result.known_issue = Outcome.KNOWN, listed.link
                result.known_from_source = listed.read_from_source
            return triage.asynchronous
        if trial.leaks:
            result.outcome = Outcome.FAILED
            result.cause = Cause(kind="leak", line=trial.leaks[0], blame="stack")
        elif skip := next((report for report in reports if report.skipped), None):
            reason = skip.longrepr[2] if isinstance(skip.longrepr, tuple) else "marked xfail"
            result.outcome = Outcome.SKIPPED
            result.cause = Cause(kind="skip", line=reason.removeprefix("Skipped: "))
        elif known:
            result.known_issue, result.known_from_source = known[0].link, known[0].read_from_source
        return False

    def _known_issues(self, nodeid: str) -> list[KnownIssue]:
        listed = self._run.target.profile.known
        return [issue for issue in listed if issue.applies(nodeid, self._run.info.packages)]

    def _logs(self, trial: Trial) -> list[Path]:
        error = self._errors[0] if self._errors else None
        telling = [error.log] if isinstance(error, ChildFailure) else []
        logs = list(dict.fromkeys([*telling, *trial.logs]))
        logs += [log.with_suffix(".stacks.txt") for log in logs]
        return [log for log in logs if log.exists()]


def _align_reports(attempt: _Attempt) -> None:
    """Makes pytest's own summary and exit status agree with the outcome."""
    result = attempt.result
    failed = [report for report in attempt.reports if report.failed]
    if result.outcome is Outcome.KNOWN:
        for report in failed:
            report.outcome = "skipped"
            report.wasxfail = f"known issue: {result.known_issue}"
    elif result.cause and result.outcome in (Outcome.FAILED, Outcome.INFRA):
        report = failed[0] if failed else attempt.reports[-1]
        report.outcome = "failed"
        report.longrepr = f"{result.cause.line}\nRerun: {result.rerun}\n\n{result.cause.detail}"
