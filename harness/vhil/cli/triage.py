"""`vhil triage`: the first cause in a log, for a person or as JSON."""

import argparse
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from vhil.core.errors import ExitCode, UsageError
from vhil.core.secrets import redact
from vhil.core.terminal import print_json
from vhil.triage import Triage
from vhil.triage.analyse import analyse, file_blocks
from vhil.triage.source import Block, logs_in, read_blocks

_WIDTH = 100
_PIPE = "standard input"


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
    triage = analyse(_logs(args.logs), args.signatures)
    if args.json:
        print_json(asdict(triage))
    else:
        print("\n".join(_report(triage)))
    return ExitCode.OK


def _logs(names: list[str]) -> Iterator[tuple[str | None, Iterable[Block]]]:
    for name in names:
        if name == "-":
            if sys.stdin is None:
                raise UsageError("standard input is closed. Pipe a log in, or name a file.")
            yield None, _noting_if_empty(read_blocks(sys.stdin.buffer, _PIPE), _PIPE)
        elif not name:
            raise UsageError("the log's name is empty. Name a file, a folder, or - for a pipe.")
        elif os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises if it may not look)
            yield from ((str(path), file_blocks(path)) for path in logs_in(Path(name)))
        else:
            yield name, _noting_if_empty(file_blocks(Path(name)), name)


def _noting_if_empty(blocks: Iterator[Block], name: str) -> Iterator[Block]:
    if first := next(blocks, None):
        yield first
        yield from blocks
    else:
        print(f"vhil: {name} is empty, so it says nothing about the run.", file=sys.stderr)


def _report(triage: Triage) -> Iterator[str]:
    if not triage.failed:
        yield "No failure found. A hang, or wrong output, may leave no trace in a log."
        return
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
    yield f"{_shortened(triage.file or _PIPE, 4096)}:{triage.line_number}"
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
