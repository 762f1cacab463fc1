"""`vhil contract`: checks verl's calls into vLLM, running neither."""

import argparse
import gc
from dataclasses import asdict

from vhil.contract import Report, check, locate
from vhil.core.errors import ExitCode
from vhil.core.garbage import no_collection
from vhil.core.terminal import print_json

_CONSUMER, _PROVIDER = "verl", "vllm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = "an installed package's name, a folder, a wheel file or name==version"
    parser.add_argument(
        "--consumer",
        metavar="X",
        default=_CONSUMER,
        help=f"the package that calls: {forms} (default: %(default)s)",
    )
    parser.add_argument(
        "--provider",
        metavar="Y",
        default=_PROVIDER,
        help="the package that is called, in the same forms (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> ExitCode:
    consumer, provider = locate(args.consumer, _CONSUMER), locate(args.provider, _PROVIDER)
    with no_collection():
        report = check(consumer, provider)
        gc.freeze()  # The process is about to end, and freeing the syntax trees takes seconds.
    if args.json:
        print_json(_as_fields(report))
    else:
        print(_as_text(report))
    return ExitCode.REGRESSION if report.unguarded else ExitCode.OK


def _as_fields(report: Report) -> dict[str, object]:
    sides = {
        role: {"name": package.name, "version": package.version, "path": str(package.folder)}
        for role, package in (("consumer", report.consumer), ("provider", report.provider))
    }
    findings = [{**asdict(finding), "guarded": finding.guarded} for finding in report.findings]
    return {**sides, "uses": report.uses, "findings": findings}


def _as_text(report: Report) -> str:
    guarded = [finding for finding in report.findings if finding.guarded]
    lines = [
        f"consumer: {report.consumer} in {report.consumer.folder}",
        f"provider: {report.provider} in {report.provider.folder}",
    ]
    for title, findings in (("Guarded", guarded), ("Unguarded", report.unguarded)):
        if findings:
            lines += ["", f"{title}:", *(f"  {finding}" for finding in findings)]
    total = sum(report.uses.values())
    lines += [
        "",
        f"{len(report.unguarded)} unguarded, {len(guarded)} guarded, in {total} uses checked",
    ]
    return "\n".join(lines)
