"""The one judgement that `vhil run` and `vhil gate` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vhil.core.device_plugin import EMULATION
from vhil.core.errors import ExitCode
from vhil.core.locations import TARGETS
from vhil.core.records import Attempt, Measurement, Outcome, Problem, Result
from vhil.core.text import count, one_line, quantity, some
from vhil.results import completeness
from vhil.results.changes import Change, Comparison
from vhil.results.folder import TargetRun
from vhil.results.merge import Target, cannot_attach, merge
from vhil.results.untested import describe_untested

_BUILT_IN = {path.stem for path in TARGETS.glob("*.toml")}
_SIGNALS = (ExitCode.TERMINATED, ExitCode.INTERRUPTED)
_GRAVEST_FIRST = (*_SIGNALS, ExitCode.REGRESSION, ExitCode.USAGE, ExitCode.MACHINE)
_HEADLINES = {
    ExitCode.OK: "Passed",
    ExitCode.REGRESSION: "Failed",
    ExitCode.USAGE: "No verdict: fix the set-up",
    ExitCode.MACHINE: "No verdict: the machine is at fault",
    ExitCode.INTERRUPTED: "No verdict: interrupted",
    ExitCode.TERMINATED: "No verdict: terminated",
}


@dataclass(frozen=True)
class Finding:
    target: str
    message: str
    exit_code: ExitCode = ExitCode.REGRESSION
    """`OK` for what is worth saying but fails nothing."""

    def __str__(self) -> str:
        return f"{self.target}: {self.message}"


@dataclass
class Verdict:
    targets: list[Target]
    findings: list[Finding] = field(default_factory=list)
    allow_flaky: bool = False
    comparisons: list[Comparison] = field(default_factory=list)
    """With the baselines, if there are any."""

    @property
    def changes(self) -> list[Change]:
        return [change for comparison in self.comparisons for change in comparison.changes]

    @property
    def got_worse(self) -> int:
        return sum(change.is_worse for change in self.changes)

    @property
    def untested(self) -> list[str]:
        return describe_untested(self.targets)

    def require_tested(self) -> None:
        if self.untested:
            message = f"no test runs some of the changed code: {some(self.untested)}"
            self.findings.append(Finding("vhil", message))
        elif not any(run.info.coverage_judged for each in self.targets for run in each.runs):
            message = "--require-tested had nothing to go by: coverage judged no changed file"
            self.findings.append(Finding("vhil", message, ExitCode.OK))

    @property
    def title(self) -> str:
        """All that a reader of one line should know."""
        day = max((run.info.started for each in self.targets for run in each.runs), default="")
        worse = f"{self.got_worse:,} got worse" if self.got_worse else "nothing got worse"
        is_compared = any(comparison.nights for comparison in self.comparisons)
        untested = "some changes are untested" * bool(self.untested)
        parts = self.headline, one_line(day[:10]), worse * is_compared, untested
        return ", ".join(filter(None, parts))

    @property
    def exit_code(self) -> ExitCode:
        codes = {finding.exit_code for finding in self.findings}
        return next((code for code in _GRAVEST_FIRST if code in codes), ExitCode.OK)

    @property
    def headline(self) -> str:
        return _HEADLINES[self.exit_code]

    @property
    def reasons(self) -> list[str]:
        """Why the exit code is not 0, the gravest first."""
        return [str(f) for code in _GRAVEST_FIRST for f in self.findings if f.exit_code == code]

    @property
    def notes(self) -> list[str]:
        return [str(finding) for finding in self.findings if not finding.exit_code]


def judge(
    runs: Sequence[TargetRun],
    *,
    allow_flaky: bool = False,
    gate: bool = False,
    require: Sequence[str] = (),
    remarks: Sequence[Problem] = (),
) -> Verdict:
    """A pure function of what was recorded. `remarks` are about what lay beside the runs.

    With `gate`, `runs` must be everything: a shard may no longer count on its siblings.
    """
    targets = merge(runs)
    findings: list[Finding] = []
    for target in targets:
        findings += _problems(target, gate)
        findings += _outcomes(target, allow_flaky)
        findings += _limits(target)
        findings += [Finding(target.name, gap) for gap in completeness.gaps(target, gate)]
        code = ExitCode.USAGE if _no_model_fits(target) else ExitCode.REGRESSION
        findings += [
            Finding(target.name, gap, code) for gap in completeness.nothing_ran(target, gate)
        ]
        if gate or all(run.info.shard.count == 1 for run in target.runs):
            findings += _partial(target, required=target.name in require)
        findings += [Finding(target.name, note, ExitCode.OK) for note in _notes(target)]
    present = [target.name for target in targets]
    findings += [
        Finding(name, f"this target is required, but has no run (found: {some(present, 10)})")
        for name in require
        if name not in present
    ]
    findings += [
        Finding(target.name, "this target is required, and an emulation ran under its name")
        for target in targets
        if target.name in require and _stands_in(target)
    ]
    findings += [Finding("vhil", each.message, ExitCode(each.exit_code)) for each in remarks]
    if not targets:
        findings.append(Finding("vhil", "no target ran"))
    return Verdict(targets, list(dict.fromkeys(findings)), allow_flaky)


def _no_model_fits(target: Target) -> bool:
    skipped = all(result.outcome is Outcome.SKIPPED for result in target.results)
    return skipped and any(each.cause and each.cause.blame == "setup" for each in target.results)


def _stands_in(target: Target) -> bool:
    """A profile is named after its file, so any can take the name of a built-in target."""
    return target.emulation is not None and target.name in _BUILT_IN - {target.emulation}


def _problems(target: Target, gate: bool) -> Iterator[Finding]:
    for run in target.runs:
        for problem in run.info.problems:
            known = problem.exit_code in _HEADLINES
            code = ExitCode(problem.exit_code) if known else ExitCode.REGRESSION
            # Nobody signalled the gate: to it, such a run is one with tests missing.
            if gate and code in _SIGNALS:
                code = ExitCode.REGRESSION
            yield Finding(target.name, problem.message, code)


def _outcomes(target: Target, allow_flaky: bool) -> Iterator[Finding]:
    by_outcome: dict[Outcome, list[Result]] = {outcome: [] for outcome in Outcome}
    for result in target.results:
        by_outcome[result.outcome].append(result)
    failed = by_outcome[Outcome.FAILED]
    for results, what, code in [
        ([r for r in failed if not cannot_attach(r)], "failed", ExitCode.REGRESSION),
        (
            [r for r in failed if cannot_attach(r)],
            "could not attach to the stack or had a bad set-up, which is no verdict on the stack",
            ExitCode.USAGE,
        ),
        (
            by_outcome[Outcome.FLAKY],
            "failed and then passed (flaky)",
            ExitCode.OK if allow_flaky else ExitCode.REGRESSION,
        ),
        (by_outcome[Outcome.INFRA], "met a fault of the machine, worth a retry", ExitCode.MACHINE),
    ]:
        if results:
            suites = some(sorted({result.suite for result in results}), 8)
            yield Finding(target.name, f"{count(len(results), 'test')} in {suites} {what}", code)


def _limits(target: Target) -> Iterator[Finding]:
    """Over every attempt of every run, so that no later value replaces a broken limit."""
    broken: dict[tuple[str, float], list[str]] = {}
    unmeasured = {name for run in target.runs for name in run.info.measurement_limits}
    for run in target.runs + target.replaced:
        limits = run.info.measurement_limits
        for result in run.results if limits else ():
            for attempt in (*result.earlier_attempts, result):
                for name in attempt.measurements.keys() & limits.keys():
                    unmeasured.discard(name)
                    if reading := _breach(attempt, attempt.measurements[name], limits[name]):
                        where = broken.setdefault((name, limits[name]), [])
                        where.append(f"{reading} in {result.nodeid}")
    for (name, limit), where in sorted(broken.items()):
        yield Finding(target.name, f"{name} broke the profile's limit of {limit:g}: {some(where)}")
    for name in sorted(unmeasured):
        message = f"the profile limits {name}, which no test here measured"
        yield Finding(target.name, message, ExitCode.OK)


def _breach(attempt: Attempt, got: Measurement, limit: float) -> str | None:
    # A comparison measures the very error that it fails on, which the known issue then lists.
    compared = attempt.cause and attempt.cause.kind == "mismatch" and got.kind == "error"
    is_the_failure = compared and got.limit is not None and got.is_worse_than(got.limit)
    if attempt.outcome is Outcome.INFRA or (attempt.outcome is Outcome.KNOWN and is_the_failure):
        return None
    worst = got if got.extreme is None else got.model_copy(update={"value": got.extreme})
    return quantity(worst.value, worst.unit) if worst.is_worse_than(limit) else None


def _partial(target: Target, required: bool) -> Iterator[Finding]:
    lacking = completeness.unsatisfied_suites(target)
    code = ExitCode.REGRESSION if required else ExitCode.OK
    if lacking:
        message = f"not the whole tier: the profile requires all of {', '.join(lacking)}"
        yield Finding(target.name, message, code)
    for suite, what in lacking.items():
        if required and any(suite in run.info.suite_tests for run in target.runs):
            yield Finding(target.name, f"suite {suite} has {what}", code)


def _notes(target: Target) -> Iterator[str]:
    if target.emulation:
        yield EMULATION
    for run in target.runs:
        if run.info.nothing_affected:
            why = "" if run.info.selection_reasons else f": {run.info.nothing_affected}"
            yield f"nothing was affected, so no test ran{why}"
        yield from run.info.warnings
        for file, reason in run.info.skipped_files.items():
            yield f"{file} was skipped whole: {reason}"
    for run in target.replaced:
        yield f"a retry replaced the unfinished run in {run.folder}"
    for result in target.results:
        if result.outcome is Outcome.PASSED and result.quarantined:
            yield f"{result.nodeid} passed, and is in quarantine"
        if result.outcome is Outcome.PASSED and result.known_issue:
            stale = "it was misread from source" if result.known_from_source else "that is fixed"
            yield (
                f"{result.nodeid} passed, though it is listed as known issue "
                f"{result.known_issue} (remove the listing if {stale})"
            )
