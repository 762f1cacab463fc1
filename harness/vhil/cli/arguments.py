"""Arguments that several commands take."""

import argparse


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def worker_count(text: str) -> str:
    return text if text == "auto" else str(whole_number(text))


def add_report_dir(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--report-dir", metavar="DIR", help=default)
