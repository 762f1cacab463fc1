"""Arguments that several commands take."""

import argparse
from collections.abc import Sequence


def whole_number(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def worker_count(text: str) -> str:
    return text if text == "auto" else str(whole_number(text))


def add_report_dir(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--report-dir", metavar="DIR", help=default)


def option_in(argv: Sequence[str], option: str) -> str | None:
    """Its value in a command line that is otherwise wrong."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(option, dest="value", nargs="?")
    value: str | None = parser.parse_known_args(argv)[0].value
    return value
