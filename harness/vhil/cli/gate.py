"""`vhil gate`: merges run folders and gives one verdict."""

import argparse
import gc
from collections.abc import Sequence
from pathlib import Path

from vhil.results import gate_folder
from vhil.results.baseline import compare, describe
from vhil.results.console import closing_text
from vhil.results.folder import TargetRun, read_runs
from vhil.results.reports import publish
from vhil.results.text import one_line
from vhil.results.verdict import judge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dirs", nargs="+", type=Path, metavar="DIR", help="a run folder, or a folder of them"
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="TARGET",
        help="fail unless this target ran, with every suite that its profile requires (repeatable)",
    )
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="earlier runs to compare with: a run folder, or a folder of them (repeatable)",
    )
    parser.add_argument(
        "--allow-flaky", action="store_true", help="accept a test that failed and then passed"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=gate_folder.DEFAULT,
        metavar="DIR",
        help="where the merged reports go (default: %(default)s)",
    )


def main(args: argparse.Namespace) -> int:
    # Every result lives to the end, and collecting among them is a third of a large merge.
    gc.disable()
    try:
        return _gate(args)
    finally:
        gc.enable()


def _gate(args: argparse.Namespace) -> int:
    runs = _read(args.dirs, besides=[])
    baselines = _read(args.baseline, besides=runs)
    targets = [*(run.info.target for run in runs), *args.require]
    folders = gate_folder.target_folders(args.out, targets)
    gate_folder.clear(args.out, folders, [*args.dirs, *args.baseline])
    gate_folder.gather_logs(runs, folders)

    verdict = judge(runs, allow_flaky=args.allow_flaky, gate=True, require=args.require)
    comparisons = compare(verdict.targets, baselines) if args.baseline else []
    gate_folder.write_verdict(args.out, verdict, folders)
    publish(verdict, args.out, folders, comparisons)
    print(closing_text(runs, verdict, describe(comparisons)))
    print(f"Report: {one_line(str(args.out / 'index.html'))}")
    return verdict.exit_code


def _read(dirs: Sequence[Path], besides: Sequence[TargetRun]) -> list[TargetRun]:
    """Each run once, though it be named twice or reached by a link."""
    runs = {run.folder.resolve(): run for folder in dirs for run in read_runs(folder)}
    for run in besides:
        runs.pop(run.folder.resolve(), None)
    return list(runs.values())
