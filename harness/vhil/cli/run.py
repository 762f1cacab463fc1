"""`vhil run`."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from vhil.cli.arguments import add_report_dir, option_in, whole_number, worker_count
from vhil.core.errors import ExitCode, UsageError
from vhil.core.locations import SUITES, suite_names
from vhil.profiles.choose import Target, resolve_target
from vhil.run.closing import conclude
from vhil.run.folders import holding_run_folder, retract, run_folder
from vhil.run.joint_plan import plan_jointly
from vhil.run.pytest_call import call_pytest, pytest_calls
from vhil.run.pytest_process import run_target
from vhil.run.recorder import Recorder
from vhil.run.settings import Settings
from vhil.run.signals import Forwarder, stopping_on_sigterm
from vhil.run.suites import locate_suite, shadowed_folders, touched_suites, whole_suites
from vhil.selection.changed import affected
from vhil.selection.shards import parse_shard, read_durations

_COLLECTING = {"--collect-only", "--co"}
_LISTING = {*_COLLECTING, "--fixtures", "--markers", "--help", "-h"}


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
    add("--changed", type=Path, metavar="FILE", help="run only what these paths can affect")


def refused(argv: Sequence[str]) -> None:
    retract(option_in(argv, "--report-dir"))


def main(args: argparse.Namespace) -> int:
    if _LISTING & set(args.pytest_args):
        return _list(args)
    with contextlib.ExitStack() as held:
        try:
            with stopping_on_sigterm(), contextlib.ExitStack() as opening:
                paths, settings = _select(args)
                fleet = None
                if args.ray is not None:
                    from vhil.fleet.command import Fleet

                    fleet = Fleet(args.ray)
                targets = _targets(args.target or (fleet.default_targets() if fleet else None))
                tests = {target.name: _tests_for(target, paths, args) for target in targets}
                runs = [(t, _for_target(settings, t, tests[t.name], args)) for t in targets]
                if fleet:
                    fleet.pack(tests, args.pytest_args)
                opening.enter_context(
                    holding_run_folder(settings.report_dir, [t.name for t in targets])
                )
                recorders = [Recorder(*run) for run in runs]
                stack = opening.pop_all()
        except BaseException:
            retract(args.report_dir)
            raise
        held.enter_context(stack)
        signals = held.enter_context(Forwarder())
        if fleet and (busy := [each for each in recorders if tests[each.target.name]]):
            most_tasks = None if args.workers in (None, "auto") else max(1, int(args.workers))
            fleet.run(busy, signals, most_tasks)
        for recorder in recorders:
            if not tests[recorder.target.name]:
                recorder.info.nothing_affected = "; ".join(settings.selection_reasons)
                recorder.close()
            elif not fleet:
                run_target(recorder, tests[recorder.target.name], signals, _pytest_options(args))
        code, closing = conclude(recorders, args.allow_flaky)
    print(f"\n{closing}")
    return code


def _list(args: argparse.Namespace) -> int:
    paths, settings = _select(args)
    [target, *_] = _targets(args.target)
    if not (tests := _tests_for(target, paths, args)):
        # Given no path, pytest would collect whatever lies in the current folder.
        print(f"vhil: no test is affected: {'; '.join(settings.selection_reasons)}")
        return ExitCode.OK
    calls = pytest_calls(_for_target(settings, target, tests, args), tests, _pytest_options(args))
    with Forwarder() as signals:
        if len(calls) > 1 and _COLLECTING & set(args.pytest_args):
            plan_jointly(calls, signals)
        statuses = {call_pytest(call, signals) for call in calls if not signals.received}
    # One of several may well have no test that is selected.
    listed = statuses - {pytest.ExitCode.NO_TESTS_COLLECTED} == {pytest.ExitCode.OK}
    return ExitCode.OK if listed and not signals.received else ExitCode.USAGE


def _select(args: argparse.Namespace) -> tuple[list[str], Settings]:
    paths = list(dict.fromkeys(map(locate_suite, args.suites or suite_names())))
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
    )
    if args.changed:
        found = affected(args.changed, suite_names())
        settings.affected_suites, settings.selection_reasons = found.suites, found.reasons
        # Only whole built-in suites are ever left out: nothing says what another depends on.
        spared = {str(SUITES / name) for name in suite_names() if name not in found.suites}
        paths = [path for path in paths if path not in spared]
    for note in settings.notes:
        print(f"vhil: {note}")
    return paths, settings


def _tests_for(target: Target, paths: list[str], args: argparse.Namespace) -> list[str]:
    required = [] if args.suites else target.profile.requires.suites_at(args.tier)
    folders = [str(target.folders[name]) for name in required if name in target.folders]
    return list(dict.fromkeys([*paths, *folders]))


def _pytest_options(args: argparse.Namespace) -> list[str]:
    return [*(["-n", args.workers] if args.workers else []), *args.pytest_args]


def _for_target(
    settings: Settings, target: Target, tests: list[str], args: argparse.Namespace
) -> Settings:
    if target.note:
        print(f"vhil: {target.note}")
    return settings.model_copy(
        update={
            "target": target.argument,
            "durations": read_durations(args.durations_from, target.name),
            "suites": touched_suites(tests, target.folders),
            "whole_suites": whole_suites(tests, target.folders),
        }
    )


def _targets(names: list[str] | None) -> list[Target]:
    targets: dict[str, Target] = {}
    for target in map(resolve_target, names) if names else [resolve_target(None)]:
        if targets.setdefault(target.name, target).argument != target.argument:
            raise UsageError(f"two profiles are named {target.name}. Rename one of the files.")
    return list(targets.values())
