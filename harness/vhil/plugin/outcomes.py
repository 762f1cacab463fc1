"""Gives one attempt at a test its outcome, from every error that any of its phases raised."""

import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from vhil.core.errors import VhilError
from vhil.core.locations import PACKAGE, SUITES
from vhil.core.records import NO_REASON, Cause, Outcome, Result
from vhil.plugin.witness import Witness
from vhil.profiles.schema import PATTERN_SECONDS, KnownIssue, Quarantine
from vhil.results.merge import is_regression
from vhil.supervisor.causes import cause_of, excerpt, machine_cause, read_logs
from vhil.supervisor.children import Trial
from vhil.supervisor.fit import UnfitModel

_LONGEST_DETAIL = 200_000
_LONGEST_REASON = 2000
# What pytest itself says when the user has said nothing.
_NO_REASONS = {"", "Skipped", "<Skipped instance>", "unconditional skip"}
_WAIVERS = (pytest.skip.Exception, pytest.xfail.Exception)
_CHECKS = (AssertionError, pytest.fail.Exception)
_LIBRARIES = (str(PACKAGE), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


@dataclass
class Observed:
    """What pytest showed of an attempt, subtests included."""

    errors: list[BaseException] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    reports: list[pytest.TestReport] = field(default_factory=list)
    witness: Witness = field(default_factory=Witness)
    unfit_model: bool = False
    culprit: BaseException | None = None
    """The error that gave the cause."""
    asynchronous: bool = False
    """That error came from a device, some time after its operator was launched."""

    def add(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """An error counts though a plugin has called its report passed or skipped."""
        # A teardown may be of a fixture that other tests share, which no `xfail` speaks for.
        expected = hasattr(report, "wasxfail") and report.when != "teardown"
        errors = [] if error is None or expected else list(_each(error))
        if report.failed and not errors:
            errors = [AssertionError(report.longreprtext)]
        self.unfit_model |= isinstance(error, UnfitModel)
        if errors:
            self.errors += errors
            self.texts.append(excerpt(report.longreprtext, _LONGEST_DETAIL))


def _each(error: BaseException) -> Iterator[BaseException]:
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        for member in error.exceptions:  # type: ignore[attr-defined]
            yield from _each(member)
        return
    if not isinstance(error, _WAIVERS):
        yield error
    # A `finally` or a `with` may have raised this over an earlier failure. But to skip, or to blame
    # the set-up, is a usual answer to an error that is no failed check.
    kinds = _CHECKS if isinstance(error, (*_WAIVERS, VhilError)) else (*_CHECKS, Exception)
    while (earlier := error.__context__) and not error.__suppress_context__:
        if isinstance(earlier, kinds) and not isinstance(earlier, _WAIVERS) and _in_a_test(earlier):
            yield earlier
        error = earlier


def _in_a_test(error: BaseException) -> bool:
    """Whether it got as far as a test's own code. Libraries handle errors all the time."""
    if not error.__traceback__:
        return False
    file = Path(error.__traceback__.tb_frame.f_code.co_filename)
    return file.is_relative_to(SUITES) or not any(map(file.is_relative_to, _LIBRARIES))


def judge(result: Result, seen: Observed, trial: Trial, known: Sequence[KnownIssue]) -> None:
    excused_by = _judge_errors(result, seen, trial, known)
    if trial.leaks and not (is_regression(result) or result.outcome is Outcome.INFRA):
        result.outcome = Outcome.FAILED
        result.cause = Cause(kind="leak", line=trial.leaks[0], blame="stack")
    if result.cause:
        result.cause.detail = excerpt("\n\n".join(seen.texts), _LONGEST_DETAIL)
    elif skip := next((report for report in seen.reports if report.skipped), None):
        result.outcome, result.cause = Outcome.SKIPPED, _cause_of_skip(skip)
        if seen.unfit_model:
            result.cause.blame = "setup"
        if result.survey and (listed := _explaining(result.cause, known)):
            result.known_issue = listed.link
    if result.outcome is Outcome.PASSED and not seen.witness.body_ran:
        line = "its body never ran: an option, a plugin or a conftest.py passed over it"
        result.outcome, result.cause = Outcome.NOT_RUN, Cause(kind="not-run", line=line)
    if known and result.outcome in (Outcome.KNOWN, Outcome.PASSED):
        issue = excused_by or known[0]
        result.known_issue, result.known_from_source = issue.link, issue.read_from_source


def quarantine(result: Result, entry: Quarantine) -> None:
    """It excuses the stack, and neither the machine nor the set-up."""
    result.quarantined = True
    if is_regression(result):
        result.outcome = Outcome.KNOWN
        result.known_issue = f"{entry.owner}'s quarantine until {entry.expires} ({entry.reason})"


def _judge_errors(
    result: Result, seen: Observed, trial: Trial, known: Sequence[KnownIssue]
) -> KnownIssue | None:
    """The gravest error gives the cause. Returns the issue that excuses it, if one does."""
    gravest, excused_by = -1, None
    for error in seen.errors:
        triage = read_logs(error, trial)
        cause = machine_cause(error, trial) or cause_of(error, triage)
        issue = None if cause.blame == "machine" else _explaining(cause, known)
        if issue:
            gravity, outcome = 0, Outcome.KNOWN
        elif cause.blame == "machine":
            gravity, outcome = 1, Outcome.INFRA
        else:
            gravity, outcome = 2 if cause.is_set_up else 3, Outcome.FAILED
        if gravity > gravest:
            gravest, excused_by = gravity, issue
            result.outcome, result.cause = outcome, cause
            seen.culprit, seen.asynchronous = error, triage.asynchronous
        if gravity == 3:
            break
    return excused_by


def _explaining(cause: Cause, known: Sequence[KnownIssue]) -> KnownIssue | None:
    for issue in known:
        try:
            if issue.explains(cause.line):
                return issue
        except TimeoutError:
            cause.advice = (
                f"The `cause` of the known issue {issue.link} took over {PATTERN_SECONDS:g} s on "
                f"this line, so it excuses nothing. Simplify that pattern. {cause.advice}"
            ).strip()
    return None


def _cause_of_skip(report: pytest.TestReport) -> Cause:
    if not isinstance(report.longrepr, tuple):
        return Cause(kind="xfail", line="marked xfail")
    reason = report.longrepr[2].removeprefix("Skipped: ").strip()
    stated = reason not in _NO_REASONS
    return Cause(kind="skip", line=excerpt(reason, _LONGEST_REASON) if stated else NO_REASON)
