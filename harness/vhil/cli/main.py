"""Dispatches to a command's module, which has `add_arguments(parser)` and `main(args)`.

One that writes a verdict also has `refused(argv)`, which takes back an earlier one.
"""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType

from vhil.core.errors import ExitCode, VhilError
from vhil.core.garbage import no_collection
from vhil.core.secrets import redact, remember
from vhil.core.terminal import screened
from vhil.run.signals import Forwarder

COMMANDS = {
    "run": "run suites on one or more targets",
    "doctor": "say whether this machine is fit to test on",
    "prove": "inject faults and show that the suites catch them",
    "triage": "name the first cause in a vLLM, verl, Ray or Ascend log",
    "contract": "check verl's calls into vLLM, running neither",
    "gate": "merge run folders and give one verdict",
    "bisect": "find the commit or release that broke a test, or fixed it",
}


def main(argv: Sequence[str] | None = None) -> int:
    remember()
    with screened():
        try:
            words = list(sys.argv[1:] if argv is None else argv)
            # Importing a command takes a while, and only it can take back an earlier verdict.
            with Forwarder() as signals, no_collection():
                command, args = parse(words)
            if signals.received:
                getattr(command, "refused", lambda argv: None)(words[1:])
                return 128 + signals.received[0]
            return int(command.main(args))
        except VhilError as error:
            message, code = str(error), error.exit_code
        except KeyboardInterrupt:
            return ExitCode.INTERRUPTED
        except OSError as error:
            message, code = f"{error}. Check that path, and the command's input.", ExitCode.USAGE
        except Exception as error:
            # Left alone, Python would exit with 1, which means a regression.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            message = (
                f"cannot go on after {type(error).__name__} at {frame.filename}:{frame.lineno}: "
                f"{error}. Check the command's input, and report this if that is sound."
            )
            code = ExitCode.USAGE
        print(f"vhil: {redact(message)}", file=sys.stderr)
        return code


def parse(argv: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="vhil", description="Hardware-in-the-loop regression harness for vLLM and verl."
    )
    parser.add_argument("--version", action="version", version=f"vhil {version('vhil')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in COMMANDS.items()
    }
    name = parser.parse_args(argv[:1]).command

    # Only the chosen command is imported, so that each starts quickly.
    command = importlib.import_module(f"vhil.cli.{name}")
    command.add_arguments(parsers[name])
    own, passed_on = argv[1:], []
    if "--" in own and parsers[name].get_default("pytest_args") is not None:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    try:
        args = parsers[name].parse_intermixed_args(own)
    except SystemExit as ending:
        if ending.code and hasattr(command, "refused"):
            command.refused(own)
        raise
    if passed_on:
        args.pytest_args = passed_on
    return command, args
