"""`vhil run`."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

from vhil.cli.arguments import add_report_dir, option_in, whole_number, worker_count
from vhil.cli.watch import Watch, watch
from vhil.core.errors import ExitCode, UsageError
from vhil.core.locations import SUITES, suite_names
from vhil.process.debugger import serving_breakpoints
from vhil.process.shared_parents import SharedParents
from vhil.profiles.choose import Target, resolve_target
from vhil.run.closing import conclude
from vhil.run.folders import holding_run_folder, retract, run_folder
from vhil.run.following import Follower
from vhil.run.joint_plan import plan_jointly
from vhil.run.pytest_call import call_pytest, pytest_calls
from vhil.run.pytest_process import run_target
from vhil.run.recorder import Recorder
from vhil.run.settings import Settings
from vhil.run.signals import Forwarder, stopping_on_sigterm
from vhil.run.suites import locate_suite, shadowed_folders, touched_suites, whole_suites
from vhil.selection.affected_tests import Selection, judge_by_own_record, select
from vhil.selection.changed import Changed, read_changed
from vhil.selection.shards import parse_shard, read_durations

_COLLECTING = {"--collect-only", "--co"}
_LISTING = {*_COLLECTING, "--fixtures", "--markers", "--help", "-h"}
_BYTES_FOR_PARENTS, _BYTES_A_WORKER = 2 << 30, 2 << 30


@dataclass
class _Plan:
    """What to run on one target."""

    target: Target
    tests: list[str]
    settings: Settings
    selection: Selection | None
    options: list[str]
    """pytest's."""
    has_workers: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "Arguments after -- go to pytest."
    parser.set_defaults(pytest_args=[])
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(suite_names())}, a path or a test id",
    )
    add("--target", action="append", metavar="T", help="a name or a profile's path; repeatable")
    add("--tier", choices=("premerge", "nightly"), default="premerge", help="nightly has both")
    add_report_dir(parser, "default: reports/<run-id>, linked as reports/latest")
    add("-n", dest="workers", type=worker_count, metavar="N", help="parallel workers, or auto")
    add("--seed", type=whole_number, default=0, help="draws other models and inputs")
    add("--shuffle", type=whole_number, metavar="SEED", help="run the tests in a random order")
    add("--cold", action="store_true", help="a new interpreter and a stock engine for each test")
    add("--reruns", type=whole_number, default=0, metavar="N", help="run a failed test again")
    add("--allow-flaky", action="store_true", help="pass a test that failed and then passed")
    add("--shard", default="1/1", metavar="I/N", help="run this part of the plan")
    add("--durations-from", action="append", default=[], metavar="DIR", help="an earlier run")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT, auto or ray://...")
    add(
        "--changed", type=Path, metavar="FILE", help="run only what this diff or these paths affect"
    )
    add("--coverage", action="store_true", help="record which of the stack's lines each test runs")
    add("--coverage-from", action="append", default=[], type=Path, metavar="DIR", help="such a run")
    add(
        "--covering-set",
        action="store_true",
        help="of the affected tests, few that cover the change",
    )
    add("--watch", action="store_true", help="run again after each edit to a test or to the stack")
    add("-s", dest="output", action="store_true", help="show the children's output as it comes")
    add("-v", dest="verbose", action="store_true", help="on a terminal too, a line for each test")


def refused(argv: Sequence[str]) -> None:
    retract(option_in(argv, "--report-dir"))


def main(args: argparse.Namespace) -> int:
    if _LISTING & set(args.pytest_args):
        return _list(args)
    args.output |= bool({"-s", "--capture=no"} & set(args.pytest_args))
    with contextlib.ExitStack() as held:
        # With nobody to type, a breakpoint must fail its test and not wait.
        if args.ray is None and (args.output or os.isatty(0)):
            held.enter_context(serving_breakpoints())
        if not args.watch:
            return _run(args)
        _check(args)
        targets, paths = _targets(args.target), _paths(args)
        tests = [test for target in targets for test in _tests_for(target, paths, args)]
        return watch(targets, tests, lambda state: _run(args, state))


def _run(args: argparse.Namespace, watched: Watch | None = None) -> int:
    with contextlib.ExitStack() as held:
        try:
            with stopping_on_sigterm(), contextlib.ExitStack() as opening:
                paths, settings, changed = _read(args)
                fleet = None
                if args.ray is not None:
                    from vhil.fleet.command import Fleet

                    fleet = Fleet(args.ray)
                targets = _targets(args.target or (fleet.default_targets() if fleet else None))
                plans = [_plan(target, paths, settings, changed, args) for target in targets]
                if fleet:
                    fleet.pack({plan.target.name: plan.tests for plan in plans}, args.pytest_args)
                else:
                    _share_parents(plans, watched, opening)
                opening.enter_context(
                    holding_run_folder(settings.report_dir, [t.name for t in targets])
                )
                runs = [(plan, _recorder(plan, changed)) for plan in plans]
                stack = opening.pop_all()
        except BaseException:
            retract(args.report_dir)
            raise
        held.enter_context(stack)
        signals = held.enter_context(Forwarder())
        if fleet and (busy := [recorder for plan, recorder in runs if plan.tests]):
            most_tasks = None if args.workers in (None, "auto") else max(1, int(args.workers))
            fleet.run(busy, signals, most_tasks)
        for plan, recorder in runs:
            if not plan.tests:
                recorder.info.nothing_affected = "; ".join(plan.settings.selection_reasons)
                recorder.close()
            elif not fleet:
                _run_here(plan, recorder, signals, args.output, watched)
        recorders = [recorder for _, recorder in runs]
        code, closing = conclude(recorders, args.allow_flaky, brief=settings.quiet)
    if watched:
        watched.note_failures([result for each in recorders for result in each.read().results])
    if not (watched and watched.is_outdated):
        print(f"\n{closing}")
    return code


def _run_here(
    plan: _Plan, recorder: Recorder, signals: Forwarder, output: bool, watched: Watch | None
) -> None:
    follower = Follower(recorder, plan.settings.durations, plan.settings.quiet, output)

    def meanwhile() -> None:
        follower.look()
        if watched:
            watched.stop_if_outdated()

    try:
        run_target(recorder, plan.tests, signals, plan.options, meanwhile=meanwhile)
    finally:
        follower.finish()


def _share_parents(plans: list[_Plan], watched: Watch | None, stack: contextlib.ExitStack) -> None:
    for settings in (plan.settings for plan in plans if watched or plan.has_workers):
        parents = (
            watched.parents if watched else stack.enter_context(contextlib.closing(SharedParents()))
        )
        settings.parents = parents.address
        if watched:
            settings.watching, settings.hooks = True, watched.hooks
            settings.first = [
                *watched.failed,
                *(t for t in settings.first if t not in watched.failed),
            ]


def _recorder(plan: _Plan, changed: Changed | None) -> Recorder:
    recorder = Recorder(plan.target, plan.settings)
    if plan.selection:
        recorder.info.untested_changes = plan.selection.untested
        recorder.info.coverage_judged = plan.selection.judged
    if changed:
        recorder.before_closing = partial(
            judge_by_own_record, changed, recorder.folder, recorder.info
        )
    return recorder


def _list(args: argparse.Namespace) -> int:
    plan = _plan(_targets(args.target)[0], *_read(args), args)
    if not plan.tests:
        # Given no path, pytest would collect whatever lies in the current folder.
        print(f"vhil: no test is affected: {'; '.join(plan.settings.selection_reasons)}")
        return ExitCode.OK
    calls = pytest_calls(plan.settings, plan.tests, plan.options)
    with Forwarder() as signals:
        if len(calls) > 1 and _COLLECTING & set(args.pytest_args):
            plan_jointly(calls, signals)
        statuses = {call_pytest(call, signals) for call in calls if not signals.received}
    # One of several may well have no test that is selected.
    listed = statuses - {pytest.ExitCode.NO_TESTS_COLLECTED} == {pytest.ExitCode.OK}
    return ExitCode.OK if listed and not signals.received else ExitCode.USAGE


def _check(args: argparse.Namespace) -> None:
    for is_wrong, complaint in [
        (args.coverage_from and not args.changed, "--coverage-from needs a diff. Add --changed."),
        (args.covering_set and not args.coverage_from, "--covering-set needs --coverage-from."),
        (args.ray and (args.coverage or args.watch), "--coverage and --watch do not take --ray."),
        (args.watch and str(args.changed) == "-", "--watch cannot read --changed - again."),
    ]:
        if is_wrong:
            raise UsageError(complaint)


def _paths(args: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(map(locate_suite, args.suites or suite_names())))


def _read(args: argparse.Namespace) -> tuple[list[str], Settings, Changed | None]:
    _check(args)
    is_verbose = args.verbose or any(re.match("-v+$|--verbose", each) for each in args.pytest_args)
    settings = Settings(
        report_dir=run_folder(args.report_dir),
        tier=args.tier,
        command=["vhil", *sys.argv[1:]],
        managed=True,
        pytest_arguments=args.pytest_args,
        ray=args.ray,
        notes=shadowed_folders(args.suites),
        seed=args.seed,
        shuffle=args.shuffle,
        reruns=args.reruns,
        cold=args.cold,
        shard=parse_shard(args.shard),
        coverage=args.coverage,
        # Some CI services give a job a terminal.
        quiet=os.isatty(1) and not (is_verbose or args.ray or os.environ.get("CI")),
    )
    paths, changed = _paths(args), read_changed(args.changed) if args.changed else None
    for note in settings.notes:
        print(f"vhil: {note}")
    return paths, settings, changed


def _plan(
    target: Target,
    paths: list[str],
    settings: Settings,
    changed: Changed | None,
    args: argparse.Namespace,
) -> _Plan:
    if target.note:
        print(f"vhil: {target.note}")
    settings, found = settings.model_copy(), None
    if changed:
        found = select(
            changed, suite_names(), args.coverage_from, target.name, args.tier, args.covering_set
        )
        settings.affected_suites, settings.selection_reasons = found.suites, found.reasons
        settings.spared, settings.first = found.spared, found.first
        # The path map leaves out only built-in suites: it cannot say what another depends on.
        spared = {str(SUITES / name) for name in suite_names() if name not in found.suites}
        paths = [path for path in paths if path not in spared]
    tests = _tests_for(target, paths, args)
    settings.target = target.argument
    settings.durations = read_durations(args.durations_from, target.name)
    settings.suites = touched_suites(tests, target.folders)
    settings.whole_suites = whole_suites(tests, target.folders)
    workers = args.workers or _default_workers(target, tests, args)
    options = [*(["-n", workers] if workers else []), *["-s"] * args.output, *args.pytest_args]
    return _Plan(target, tests, settings, found, options, workers not in (None, "0", "1"))


def _default_workers(target: Target, tests: list[str], args: argparse.Namespace) -> str | None:
    """Only where that can do no harm: a user's own tests may not bear it, and timings would not."""
    are_built_in = all(Path(test).parent == SUITES for test in tests)
    is_plain = not (args.pytest_args or args.output or args.watch or args.ray or args.cold)
    if target.plugin.accelerator or args.tier == "nightly" or not (are_built_in and is_plain):
        return None
    room = (psutil.virtual_memory().available - _BYTES_FOR_PARENTS) // _BYTES_A_WORKER
    workers = min(len(target.plugin.devices()), room)
    return str(workers) if workers > 1 else None


def _tests_for(target: Target, paths: list[str], args: argparse.Namespace) -> list[str]:
    required = [] if args.suites else target.profile.requires.suites_at(args.tier)
    folders = [str(target.folders[name]) for name in required if name in target.folders]
    return list(dict.fromkeys([*paths, *folders]))


def _targets(names: list[str] | None) -> list[Target]:
    targets: dict[str, Target] = {}
    for target in map(resolve_target, names) if names else [resolve_target(None)]:
        if targets.setdefault(target.name, target).argument != target.argument:
            raise UsageError(f"two profiles are named {target.name}. Rename one of the files.")
    return list(targets.values())
