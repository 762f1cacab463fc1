"""Finds what a target's runs should hold and do not. Silence is never green."""

from collections.abc import Iterator

from vhil.core.records import NO_REASON, Node, Outcome, Package, Result, RunInfo, plan_hash
from vhil.core.text import count, some
from vhil.results.folder import RESULTS, TargetRun
from vhil.results.merge import Target


def gaps(target: Target, gate: bool) -> Iterator[str]:
    yield from _unfinished(target)
    if gate:
        yield from _lost_shards(target)
    yield from _mixed_stacks(target)


def unsatisfied_suites(target: Target) -> dict[str, str]:
    """Each needed suite that the runs do not cover between them, and what it lacks."""
    if any(map(_stopped, target.runs)):
        return {}
    results = {result.nodeid: result for result in target.results}
    lacking = {}
    for suite in sorted({suite for run in target.runs for suite in run.info.needed_suites}):
        tests = _tests_of(suite, target)
        if tests is None:
            lacking[suite] = "it was not selected"
        elif absent := [test for test in tests if test not in results]:
            lacking[suite] = (
                f"{len(absent):,} of {count(len(tests), 'test')} left out: {some(absent)}"
            )
        elif waived := [test for test in tests if _is_waived(results[test])]:
            lacking[suite] = (
                f"{count(len(waived), 'test')} xfailed or skipped with no reason: {some(waived)}"
            )
    return lacking


def _tests_of(suite: str, target: Target) -> list[str] | None:
    lists = [run.info.suite_tests[suite] for run in target.runs if suite in run.info.suite_tests]
    return list(dict.fromkeys(test for tests in lists for test in tests)) if lists else None


def _is_waived(result: Result) -> bool:
    stated = result.cause and result.cause.kind != "xfail" and result.cause.line != NO_REASON
    return result.outcome is Outcome.SKIPPED and not stated


def stack_of(info: RunInfo, node: Node | None = None) -> dict[str, str]:
    stack = {name: _identity(package) for name, package in (node or info).packages.items()}
    settings = {"dtype": info.dtype, "emulation": info.emulation}
    return stack | {name: value for name, value in settings.items() if value}


def _identity(package: Package) -> str:
    details = ", ".join(filter(None, [package.commit, package.edits and f"edited {package.edits}"]))
    return f"{package.version} ({details})" if details else package.version


def _stopped(run: TargetRun) -> bool:
    return any(problem.exit_code for problem in run.info.problems)


def _unfinished(target: Target) -> Iterator[str]:
    for run in target.runs:
        if run.cut_off:
            yield f"{run.folder / RESULTS} is cut off"
        if run.info.finished is None and not _stopped(run):
            yield f"the run in {run.folder} never finished: it was killed, or is still going"
    excused = {result.nodeid for run in target.runs if _stopped(run) for result in run.results}
    missing = [
        result.nodeid
        for result in target.results
        if result.outcome is Outcome.NOT_RUN and result.nodeid not in excused
    ]
    if missing:
        yield f"no result for {count(len(missing), 'planned test')}: {some(missing)}"


def _lost_shards(target: Target) -> Iterator[str]:
    plans: dict[tuple[str, int], list[RunInfo]] = {}
    # Stopped before it had a plan, a run may stand for any shard, and has given its own reason.
    unplanned = 0
    for run in target.runs:
        shard = run.info.shard
        if _stopped(run) and not run.info.planned:
            unplanned += 1
        elif not run.info.nothing_affected:
            plans.setdefault((shard.plan_hash, shard.count), []).append(run.info)

    for (whole, shards), infos in plans.items():
        absent = set(range(1, shards + 1)) - {info.shard.index for info in infos}
        planned = {test.nodeid for info in infos for test in info.planned}
        if len(absent) > unplanned:
            lost = [f"{index}/{shards}" for index in sorted(absent)]
            message = f"no result for shard {some(lost, 10)}"
            if len(plans) > 1:
                message += (
                    f" of plan {whole[:12]}: the runs planned different tests, "
                    "so give every shard the same arguments"
                )
            yield message
        elif whole and not absent and plan_hash(planned) != whole:
            advice = ": give every shard the same --durations-from" if shards > 1 else ""
            yield (
                f"the runs hold {count(len(planned), 'test')}, not the plan's "
                f"{infos[0].shard.plan_size:,}{advice}"
            )


def _mixed_stacks(target: Target) -> Iterator[str]:
    tested = [
        run
        for run in target.runs + target.replaced
        if any(result.outcome is not Outcome.NOT_RUN for result in run.results)
    ]
    stacks = [stack_of(run.info, node) for run in tested for node in (None, *run.info.nodes)]
    differences = []
    for name in sorted({name for stack in stacks for name in stack}):
        versions = dict.fromkeys(stack.get(name, "absent") for stack in stacks)
        if len(versions) > 1:
            differences.append(f"{name} {' and '.join(versions)}")
    if differences:
        who = "shards" if len(tested) > 1 else "nodes"
        yield f"its {who} tested different stacks: {'; '.join(differences)}"


def nothing_ran(target: Target, gate: bool) -> Iterator[str]:
    # A stopped run has given its own reason, and what it did not reach is no regression.
    if any(map(_stopped, target.runs)):
        return
    infos = [run.info for run in target.runs if not run.info.nothing_affected]
    if not gate:
        # Another shard may hold the tests that run; only the gate sees them all.
        infos = [info for info in infos if info.shard.count == 1 or not info.shard.plan_size]
    if not infos:
        return
    tried = {result.nodeid for result in target.results if result.outcome is not Outcome.SKIPPED}
    if not tried:
        why = "every test was skipped" if target.results else "no test was selected"
        yield f"nothing ran: {why}"
    lacking = unsatisfied_suites(target)
    for suite in sorted({suite for info in infos for suite in info.required_suites} & {*lacking}):
        yield f"suite {suite} is required and was selected whole, but has {lacking[suite]}"
    for suite in sorted({suite for info in infos for suite in info.profile_suites} - {*lacking}):
        # By its tests, since another folder may have its name.
        if (tests := _tests_of(suite, target)) is not None and tried.isdisjoint(tests):
            how = "was wholly skipped" if tests else "has no result"
            yield f"suite {suite}, which the profile requires, {how}"
