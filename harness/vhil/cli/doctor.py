"""`vhil doctor`: says whether this machine is fit to test on."""

import argparse

from vhil.core.errors import ExitCode
from vhil.core.terminal import print_json
from vhil.doctor.examination import examine
from vhil.doctor.report import as_fields, as_text
from vhil.profiles.choose import resolve_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        help="a built-in target or a profile's path (default: the accelerator found, else cpu)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def main(args: argparse.Namespace) -> ExitCode:
    examination = examine(resolve_target(args.target))
    if args.json:
        print_json(as_fields(examination))
    else:
        print(as_text(examination))
    return examination.exit_code
