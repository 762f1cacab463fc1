"""Gives one attempt at a test its outcome, from every error that any of its phases raised."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pytest

from vhil.bench.bench import Trial
from vhil.bench.causes import cause_of, excerpt, machine_cause, read_logs
from vhil.plugin.witness import Witness
from vhil.profiles.schema import PATTERN_SECONDS, KnownIssue
from vhil.results.records import NO_REASON, Cause, Outcome, Result

_LONGEST_DETAIL = 200_000
_LONGEST_REASON = 2000
# What pytest itself says when the user has said nothing.
_NO_REASONS = {"", "Skipped", "<Skipped instance>", "unconditional skip"}


@dataclass
class Observed:
    """What pytest showed of an attempt, subtests included."""

    errors: list[BaseException] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    reports: list[pytest.TestReport] = field(default_factory=list)
    witness: Witness = field(default_factory=Witness)
    culprit: BaseException | None = None
    """The error that gave the cause."""
    asynchronous: bool = False
    """That error came from a device, some time after its operator was launched."""

    def add(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """An error counts though a plugin has called its report passed or skipped."""
        errors = [] if error is None or hasattr(report, "wasxfail") else list(_each(error))
        if report.failed and not errors:
            errors = [AssertionError(report.longreprtext)]
        if errors:
            self.errors += errors
            self.texts.append(excerpt(report.longreprtext, _LONGEST_DETAIL))


def _each(error: BaseException) -> Iterator[BaseException]:
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        for member in error.exceptions:  # type: ignore[attr-defined]
            yield from _each(member)
    elif not isinstance(error, pytest.skip.Exception):
        yield error
        # As when a `finally` raises over a check that had failed.
        if isinstance(error.__context__, AssertionError) and not error.__suppress_context__:
            yield error.__context__


def judge(result: Result, seen: Observed, trial: Trial, known: Sequence[KnownIssue]) -> None:
    excused_by = _judge_errors(result, seen, trial, known)
    if trial.leaks and not _is_graver_than_a_leak(result):
        result.outcome = Outcome.FAILED
        result.cause = Cause(kind="leak", line=trial.leaks[0], blame="stack")
    if result.cause:
        result.cause.detail = excerpt("\n\n".join(seen.texts), _LONGEST_DETAIL)
    elif skip := next((report for report in seen.reports if report.skipped), None):
        result.outcome, result.cause = Outcome.SKIPPED, _cause_of_skip(skip)
    if result.outcome is Outcome.PASSED and not seen.witness.body_ran:
        line = "its body never ran: an option, a plugin or a conftest.py passed over it"
        result.outcome, result.cause = Outcome.NOT_RUN, Cause(kind="not-run", line=line)
    if known and result.outcome in (Outcome.KNOWN, Outcome.PASSED):
        issue = excused_by or known[0]
        result.known_issue, result.known_from_source = issue.link, issue.read_from_source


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
            gravity, outcome = 2 if _is_set_up(cause) else 3, Outcome.FAILED
        if gravity > gravest:
            gravest, excused_by = gravity, issue
            result.outcome, result.cause = outcome, cause
            seen.culprit, seen.asynchronous = error, triage.asynchronous
        if gravity == 3:
            break
    return excused_by


def _is_set_up(cause: Cause) -> bool:
    return cause.kind in ("cannot-attach", "bad-setup")


def _is_graver_than_a_leak(result: Result) -> bool:
    failed = result.outcome is Outcome.FAILED and result.cause and not _is_set_up(result.cause)
    return bool(failed) or result.outcome is Outcome.INFRA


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
