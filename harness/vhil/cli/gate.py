"""`vhil gate`: merges run folders and gives one verdict."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from vhil.cli.arguments import option_in
from vhil.core.errors import VhilError
from vhil.core.garbage import no_collection
from vhil.core.text import one_line
from vhil.results import gate_folder
from vhil.results.baseline import compare
from vhil.results.console import closing_text
from vhil.results.folder import PAGE, VERDICT, read_target
from vhil.results.history import read_history
from vhil.results.ownership import holding, is_ours, refuse_others
from vhil.results.reports import add_to_step_summary, publishing, report_files, write_reports
from vhil.results.search import Found, search
from vhil.results.surveys import lost_ground
from vhil.results.verdict import judge
from vhil.run.signals import stopping_on_sigterm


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
        "--require-tested", action="store_true", help="fail if no test runs some changed code"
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
    with no_collection():
        _retract(args.out)
        gate_folder.refuse_run_folders(args.out, [*args.dirs, *args.baseline])
        with stopping_on_sigterm(), holding(args.out):
            gate_folder.clear(args.out)
            return _gate(args)


def refused(argv: Sequence[str]) -> None:
    _retract(Path(option_in(argv, "--out") or gate_folder.DEFAULT))


def _retract(out: Path) -> None:
    with contextlib.suppress(VhilError):
        if is_ours(out / VERDICT):
            with holding(out):
                gate_folder.clear(out)


def _gate(args: argparse.Namespace) -> int:
    found = _read(args.dirs, args.out)
    runs, own = [read_target(each) for each in found.folders], {*map(Path.resolve, found.folders)}
    baselines = [
        each for each in _read(args.baseline, args.out).folders if each.resolve() not in own
    ]
    targets = [*(run.info.target for run in runs), *args.require]
    folders = gate_folder.target_folders(args.out, targets)
    verdict = judge(
        runs, allow_flaky=args.allow_flaky, gate=True, require=args.require, remarks=found.unread
    )
    if args.require_tested:
        verdict.require_tested()
    if args.baseline:
        histories = read_history(baselines, verdict.targets)
        verdict.findings += lost_ground(verdict.targets, histories)
        compare(verdict, histories)
    with publishing(verdict, args.out, folders):
        refuse_others([*report_files(args.out, folders), args.out / VERDICT])
        gate_folder.write_verdict(
            args.out, verdict, folders, gate_folder.gather_logs(runs, folders)
        )
        write_reports(verdict, args.out, folders)
    add_to_step_summary(verdict)
    print(closing_text(runs, verdict))
    if is_ours(args.out / PAGE):
        print(f"Report: {one_line(str(args.out / PAGE))}")
    return verdict.exit_code


def _read(dirs: Sequence[Path], out: Path) -> Found:
    """Each run once, though it be named twice or reached by a link."""
    each = [search(folder, out) for folder in dirs]
    runs = {folder.resolve(): folder for found in each for folder in found.folders}
    return Found(list(runs.values()), [problem for found in each for problem in found.unread])
