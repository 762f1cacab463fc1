"""`vhil run`."""

import argparse
import sys
from pathlib import Path

from vhil.cli.arguments import add_report_dir, whole_number, worker_count
from vhil.errors import ExitCode, MachineFault, UsageError
from vhil.locations import SUITES, suite_names
from vhil.profiles.choose import Target, resolve_target
from vhil.results.console import closing_text
from vhil.results.folder import is_target, read_run, read_target, write_info
from vhil.results.merge import cannot_attach
from vhil.results.records import Outcome
from vhil.results.reports import write_reports
from vhil.running.folders import prepare_target_folder, run_folder
from vhil.running.opening import describe_run, now
from vhil.running.pytest_process import announce, call_pytest, close_stopped, run_target
from vhil.running.settings import Settings
from vhil.running.suites import locate_suite, whole_suites
from vhil.selection.changed import affected
from vhil.selection.shards import parse_shard, read_durations

_FILTERS = ("-k", "-m", "--deselect", "--ignore")
_LISTING = {"--collect-only", "--co", "--fixtures", "--markers", "--help", "-h"}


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


def main(args: argparse.Namespace) -> int:
    paths = [locate_suite(suite) for suite in args.suites or suite_names()]
    fleet = None
    if args.ray is not None:
        from vhil.fleet.command import Fleet

        fleet = Fleet(args.ray)
    targets = _targets(args.target or (fleet.default_targets() if fleet else None))
    reasons: list[str] = []
    if args.changed:
        paths, reasons = _affected_paths(args.changed, paths)
    filtered = any(argument.startswith(_FILTERS) for argument in args.pytest_args)
    common = Settings(
        report_dir=run_folder(args.report_dir),
        tier=args.tier,
        command=["vhil", *sys.argv[1:]],
        managed=True,
        whole_suites=[] if filtered else whole_suites(paths),
        selection_reasons=reasons,
        seed=args.seed,
        shuffle=args.shuffle,
        reruns=args.reruns,
        cold=args.cold,
        shard=parse_shard(args.shard),
    )
    arguments = [*paths, *(["-n", args.workers] if args.workers else []), *args.pytest_args]
    runs = []
    for target in targets:
        durations = read_durations(args.durations_from, target.name)
        own = common.model_copy(update={"target": target.argument, "durations": durations})
        runs.append((target, own))
        if target.note:
            print(f"vhil: {target.note}", flush=True)
    if _LISTING & set(args.pytest_args):
        return ExitCode.USAGE if call_pytest(runs[0][1], arguments)[0] else ExitCode.OK
    try:
        if paths and fleet:
            most_tasks = None if args.workers in (None, "auto") else max(1, int(args.workers))
            fleet.run(runs, paths, args.pytest_args, most_tasks)
        elif paths:
            _run_each(runs, arguments)
        else:
            for target, settings in runs:
                _record_nothing_affected(target, settings)
        verdict = write_reports(common.report_dir, allow_flaky=args.allow_flaky)
    except MachineFault as fault:
        print(f"vhil: {fault}", file=sys.stderr)
        return (
            ExitCode.REGRESSION if _saw_regression(common.report_dir, targets) else fault.exit_code
        )
    print(f"\n{closing_text(read_run(common.report_dir), verdict)}\nReports: {common.report_dir}")
    return verdict.exit_code


def _run_each(runs: list[tuple[Target, Settings]], arguments: list[str]) -> None:
    if len(runs) > 1:
        for target, settings in runs:
            announce(target, settings)
    stopped_by = 0
    for target, settings in runs:
        if stopped_by:
            close_stopped(settings.report_dir / target.name, stopped_by)
        else:
            stopped_by = run_target(target, settings, arguments)


def _saw_regression(report_dir: Path, targets: list[Target]) -> bool:
    """Among the results that were written before the disk filled up."""
    folders = [report_dir / target.name for target in targets]
    return any(
        result.outcome is Outcome.FAILED and not cannot_attach(result)
        for folder in folders
        if is_target(folder)
        for result in read_target(folder).results
    )


def _targets(names: list[str] | None) -> list[Target]:
    targets: dict[str, Target] = {}
    for target in map(resolve_target, names) if names else [resolve_target(None)]:
        if targets.setdefault(target.name, target).argument != target.argument:
            raise UsageError(f"two profiles are named {target.name}. Rename one of the files.")
    return list(targets.values())


def _affected_paths(changed: Path, paths: list[str]) -> tuple[list[str], list[str]]:
    """Only whole built-in suites are ever left out: nothing says what another depends on."""
    found = affected(changed, whole_suites(paths))
    spared = {str(SUITES / name) for name in suite_names() if name not in found.suites}
    return [path for path in paths if path not in spared], list(found.reasons)


def _record_nothing_affected(target: Target, settings: Settings) -> None:
    info, folder = describe_run(target, settings), settings.report_dir / target.name
    info.nothing_affected, info.finished = "; ".join(settings.selection_reasons), now()
    prepare_target_folder(folder)
    write_info(folder, info)
