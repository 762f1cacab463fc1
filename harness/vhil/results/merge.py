"""Joins the shards, machines and retried jobs of a target into one result a test."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from vhil.errors import ExitCode
from vhil.results.folder import TargetRun
from vhil.results.records import Attempt, Outcome, Result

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
    kind = attempt.cause.kind if attempt.cause else None
    return attempt.outcome is Outcome.FAILED and kind in ("cannot-attach", "bad-setup")


def _merge_target(name: str, runs: list[TargetRun]) -> Target:
    target = Target(name, [], [], [])
    results: dict[str, Result] = {}
    for position, run in enumerate(runs):
        retried = any(_retries(later, run) for later in runs[position + 1 :])
        (target.replaced if retried else target.runs).append(run)
        # A replaced run's results still count: a retry must not erase a failure.
        for result in run.results:
            earlier = results.get(result.nodeid)
            results[result.nodeid] = _settle(_fold(earlier, result) if earlier else result)
    target.results = sorted(results.values(), key=lambda result: (result.suite, result.nodeid))
    return target


def _retries(later: TargetRun, run: TargetRun) -> bool:
    """Whether `later` did again the job of `run`, which the machine or a signal ended."""
    old, new = run.info, later.info
    codes = {problem.exit_code for problem in old.problems}
    if ExitCode.REGRESSION in codes or not (codes or run.cut_off or old.finished is None):
        return False
    if old.planned:
        return (old.shard, old.planned) == (new.shard, new.planned)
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
    if second.outcome is Outcome.KNOWN and first.outcome in (Outcome.FAILED, Outcome.FLAKY):
        return first
    if first.outcome in (Outcome.NOT_RUN, Outcome.SKIPPED):
        return second
    before = [*first.earlier_attempts, _last_attempt(first)]
    if second.earlier_attempts[: len(before)] == before:
        return second
    return second.model_copy(update={"earlier_attempts": [*before, *second.earlier_attempts]})


def _settle(result: Result) -> Result:
    if result.outcome is Outcome.PASSED and any(
        attempt.outcome in (Outcome.FAILED, Outcome.FLAKY) and not cannot_attach(attempt)
        for attempt in result.earlier_attempts
    ):
        return result.model_copy(update={"outcome": Outcome.FLAKY})
    if result.outcome is Outcome.INFRA:
        # The machine spoiled the rerun, which leaves the failure standing.
        for attempt in result.earlier_attempts:
            if attempt.outcome is Outcome.FAILED:
                last = _last_attempt(result)
                others = [other for other in result.earlier_attempts if other is not attempt]
                return result.model_copy(
                    update={**dict(attempt), "earlier_attempts": [*others, last]}
                )
    return result


def _last_attempt(result: Result) -> Attempt:
    return Attempt(**{field: getattr(result, field) for field in Attempt.model_fields})
