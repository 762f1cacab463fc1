"""`vhil triage`: the first cause in a log, for a person or as JSON."""

import argparse
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from vhil.cli.logs import PIPE, Reader
from vhil.core.errors import ExitCode, UsageError
from vhil.core.secrets import redact
from vhil.core.terminal import print_json
from vhil.triage import Triage
from vhil.triage.analyse import analyse

_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="a file, a .gz, a folder, or - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument(
        "--signatures",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a TOML file of your own signatures, tried before vhil's",
    )


def main(args: argparse.Namespace) -> int:
    reader = Reader()
    triage = analyse(reader.logs(args.logs), args.signatures)
    if reader.refusals and not triage.failed:
        raise UsageError("\n".join(reader.refusals))
    if args.json:
        print_json({**asdict(triage), "unread": reader.unread})
    else:
        print("\n".join(_report(triage) if triage.failed else _all_clear(reader)))
    for name in reader.unread:
        print(f"vhil: not read: {_shortened(name, 4096)}", file=sys.stderr)
    return ExitCode.OK


def _all_clear(reader: Reader) -> Iterator[str]:
    if not reader.read:
        yield "Nothing was read, so nothing is known of the run."
    elif reader.unread:
        yield "The logs that were read show no failure, but some files were not read."
        yield "If one of those is a log, name it on the command line."
    else:
        yield "No failure found. A hang, or wrong output, may leave no trace in a log."


def _report(triage: Triage) -> Iterator[str]:
    yield f"{triage.kind}: {_shortened(triage.message, 6 * _WIDTH)}"
    others = ", ".join(str(rank) for rank in triage.ranks if rank != triage.rank)
    facts = {
        "rank": f"{triage.rank} (also {others})" if others else triage.rank,
        "operator": triage.operator,
        "phase": triage.phase,
        "blame": triage.blame,
    }
    yield ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
    yield ""
    yield f"{_shortened(triage.file or PIPE, 4096)}:{triage.line_number}"
    digits = len(str(triage.context[-1][0]))
    for number, text in triage.context:
        pointer = ">" if number == triage.line_number else " "
        yield f"{pointer} {number:>{digits}}  {_shortened(text, 2 * _WIDTH)}"
    yield ""
    yield textwrap.fill(triage.advice, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _shortened(text: str, most: int) -> str:
    text = redact(text)
    shown = "".join(char if char.isprintable() else " " for char in text[:most])
    return shown + "..." * (len(text) > most)
