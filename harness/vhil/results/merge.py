"""Joins the shards, machines and retried jobs of a target into one result a test."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from vhil.core.errors import ExitCode
from vhil.core.records import Attempt, Outcome, Result
from vhil.results.folder import TargetRun

RAN = frozenset({Outcome.PASSED, Outcome.FAILED, Outcome.KNOWN, Outcome.FLAKY})
# Of two attempts, the one that says more about the stack stands.
_WEIGHT = {Outcome.NOT_RUN: 0, Outcome.SKIPPED: 1, Outcome.INFRA: 2} | dict.fromkeys(RAN, 3)


@dataclass
class Target:
    name: str
    runs: list[TargetRun]
    """Oldest first, without those that a retry replaced."""
    replaced: list[TargetRun]
    results: list[Result]

    @property
    def emulation(self) -> str | None:
        return next(filter(None, (run.info.emulation for run in self.runs + self.replaced)), None)

    @property
    def label(self) -> str:
        return f"{self.name} (emulation)" if self.emulation else self.name


def merge(runs: Iterable[TargetRun]) -> list[Target]:
    by_name: dict[str, list[TargetRun]] = {}
    for run in sorted(runs, key=lambda run: run.info.started):
        by_name.setdefault(run.info.target, []).append(run)
    return [_merge_target(name, by_name[name]) for name in sorted(by_name)]


def cannot_attach(attempt: Attempt) -> bool:
    """Whether it failed for want of a hook or of a sound set-up, and so never judged the stack."""
    return attempt.outcome is Outcome.FAILED and bool(attempt.cause and attempt.cause.is_set_up)


def _merge_target(name: str, runs: list[TargetRun]) -> Target:
    target = Target(name, [], [], [])
    results: dict[str, Result] = {}
    for position, run in enumerate(runs):
        # Runners' clocks disagree, so a whole run of the same stack counts wherever it stands.
        whole = [o for o in runs if _is_whole(o) and o.info.packages == run.info.packages]
        if any(problem.exit_code == ExitCode.USAGE for problem in run.info.problems):
            whole = []  # The tests may have been broken since that one.
        retried = any(_retries(other, run) for other in (*runs[position + 1 :], *whole))
        (target.replaced if retried else target.runs).append(run)
        # A replaced run's results still count: a retry must not erase a failure.
        for result in run.results:
            earlier = results.get(result.nodeid)
            results[result.nodeid] = settle(_fold(earlier, result) if earlier else result)
    target.results = sorted(results.values(), key=lambda result: (result.suite, result.nodeid))
    return target


def _is_whole(run: TargetRun) -> bool:
    return not (run.info.problems or run.cut_off or run.info.finished is None)


def _retries(later: TargetRun, run: TargetRun) -> bool:
    """Whether `later` did again the job of `run`, which the machine or a signal ended."""
    old, new = run.info, later.info
    if _is_whole(run) or any(problem.exit_code == ExitCode.REGRESSION for problem in old.problems):
        return False
    if old.planned:
        before, after = ([test.nodeid for test in info.planned] for info in (old, new))
        return (old.shard, before) == (new.shard, after)
    # It ended before it had a plan, so only its command says what it was for.
    return old.tier == new.tier and _job(old.command) == _job(new.command)


def _job(command: list[str]) -> list[str]:
    return [
        word
        for before, word in pairwise(["", *command])
        if before != "--report-dir" and not word.startswith("--report-dir")
    ]


def _fold(first: Result, second: Result) -> Result:
    if _WEIGHT[second.outcome] < _WEIGHT[first.outcome]:
        return first
    if first.outcome in (Outcome.NOT_RUN, Outcome.SKIPPED):
        return second
    before = [*first.earlier_attempts, _last_attempt(first)]
    if second.earlier_attempts[: len(before)] == before:
        return second
    return second.model_copy(update={"earlier_attempts": [*before, *second.earlier_attempts]})


def settle(result: Result) -> Result:
    """No later attempt wipes out a failure: it stands, or the test is flaky."""
    failures = [each for each in result.earlier_attempts if is_regression(each)]
    if not failures or is_regression(result):
        return result
    if result.outcome is Outcome.PASSED:
        return result.model_copy(update={"outcome": Outcome.FLAKY})
    others = [other for other in result.earlier_attempts if other is not failures[0]]
    attempts = [*others, _last_attempt(result)]
    return result.model_copy(update={**dict(failures[0]), "earlier_attempts": attempts})


def is_regression(attempt: Attempt) -> bool:
    return attempt.outcome in (Outcome.FAILED, Outcome.FLAKY) and not cannot_attach(attempt)


def _last_attempt(result: Result) -> Attempt:
    return Attempt.model_construct(
        **{field: getattr(result, field) for field in Attempt.model_fields}
    )
