"""`vhil prove`."""

import argparse
import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vhil.cli.arguments import add_report_dir, option_in
from vhil.core.device_plugin import EMULATION
from vhil.core.errors import ExitCode, UsageError, VhilError
from vhil.core.text import one_line
from vhil.faults.declaration import Fault
from vhil.profiles.choose import Target, resolve_target
from vhil.prove.choosing import choose_faults, shown_test
from vhil.prove.prover import Prover
from vhil.results.folder import PROOFS, encode, write_file
from vhil.results.ownership import holding, is_ours, refuse_others, remove_ours
from vhil.run.folders import run_folder

_LONGEST_REASON = 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "faults",
        nargs="*",
        metavar="FAULT",
        help="a fault, a suite, a suite's folder or FOLDER::FAULT; default: all",
    )
    add("--target", metavar="T", help="a name or a profile's path")
    add("--list", action="store_true", help="describe the faults, and run nothing")
    add("--smallest", action="store_true", help="find the smallest size at which each is caught")
    add_report_dir(parser, "default: reports/prove/<run-id>")


def refused(argv: Sequence[str]) -> None:
    _retract(option_in(argv, "--report-dir"))


def _retract(chosen: str | None) -> None:
    if chosen and is_ours(run_folder(chosen) / PROOFS):
        with contextlib.suppress(VhilError), holding(folder := run_folder(chosen)):
            remove_ours([folder / PROOFS])


def main(args: argparse.Namespace) -> int:
    if not args.list:
        _retract(args.report_dir)
    required = resolve_target(args.target).folders.values() if args.target else ()
    faults = choose_faults(args.faults, required)
    if args.list:
        width = max(len(fault.name) for fault in faults)
        for fault in faults:
            print(
                f"{fault.name:<{width}}  {fault.suite:<12}  {fault.mechanism:<7}  {fault.summary}"
            )
        return ExitCode.OK
    if args.smallest and not (faults := [fault for fault in faults if fault.size]):
        sized = ", ".join(fault.name for fault in choose_faults([]) if fault.size)
        raise UsageError(f"--smallest takes faults that have a size: {sized}.")

    target, folder = resolve_target(args.target), run_folder(args.report_dir, "prove")
    with holding(folder):
        refuse_others([folder / PROOFS])
        return _prove(faults, target, folder, args.smallest)


def _prove(faults: list[Fault], target: Target, folder: Path, smallest: bool) -> int:
    width = max(len(fault.name) for fault in faults)
    print(
        f"vhil: {target.note or f'target {target.name}'}. First, the tests without faults.",
        flush=True,
    )
    if target.plugin.emulation:
        print(f"vhil: {EMULATION}.", flush=True)
    prover = Prover(target, folder)
    prover.run_controls(faults)
    rows = []
    for fault in faults:
        proof = prover.prove(fault)
        verdict, reason = proof.verdict + " (simulated)" * fault.simulated, proof.reason
        if smallest and proof.verdict == "caught":
            reason = f"down to a size of {prover.smallest_caught(fault) or fault.size:g}"
        shown = one_line(reason[:_LONGEST_REASON] if proof.verdict == "caught" else reason)
        print(f"{fault.name:<{width}}  {fault.suite:<12}  {verdict:<18}  {shown}", flush=True)
        rows.append(
            {
                "fault": fault.name,
                "test": shown_test(fault),
                "simulated": fault.simulated,
                "emulation": target.plugin.emulation,
                "verdict": proof.verdict,
                "reason": reason,
            }
        )
        write_file(folder / PROOFS, encode(rows, indent=1))
    counts = Counter(row["verdict"] for row in rows)
    print(f"\n{', '.join(f'{n} {verdict}' for verdict, n in counts.items())}\nRuns: {folder}")
    if counts["missed"] or not (counts["caught"] or counts["no verdict"]):
        return ExitCode.REGRESSION
    return ExitCode.MACHINE if counts["no verdict"] else ExitCode.OK
