"""Writes every report of a verdict, or none."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from vhil.core.errors import VhilError
from vhil.results.folder import JUNIT, PAGE, SUMMARY, VERDICT, write_file
from vhil.results.junit import junit_xml
from vhil.results.merge import Target
from vhil.results.ownership import refuse_others, remove_ours
from vhil.results.page import index_html
from vhil.results.summary import summary_markdown
from vhil.results.verdict import Finding, Verdict


@contextlib.contextmanager
def publishing(verdict: Verdict, out: Path, folders: Mapping[str, Path]) -> Iterator[None]:
    """A failure to write becomes a part of the verdict, where a regression outranks it."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(VhilError):
            remove_ours([*report_files(out, folders), out / VERDICT])
        if not isinstance(error, VhilError):
            raise
        verdict.findings.append(Finding("vhil", str(error), error.exit_code))


def report_files(out: Path, folders: Mapping[str, Path]) -> list[Path]:
    return [out / SUMMARY, out / PAGE, *(folder / JUNIT for folder in folders.values())]


def write_reports(verdict: Verdict, out: Path, folders: Mapping[str, Path]) -> None:
    """`folders` has each target's folder under `out`. One with no run gets a failing JUnit file."""
    refuse_others(report_files(out, folders))
    targets = {target.name: target for target in verdict.targets}
    for name, folder in folders.items():
        target = targets.get(name) or Target(name, [], [], [])
        write_file(folder / JUNIT, junit_xml(target, verdict, folder))
    write_file(out / PAGE, index_html(verdict, out, folders).encode())
    write_file(out / SUMMARY, summary_markdown(verdict).encode())


def add_to_step_summary(verdict: Verdict) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as step_summary:
                step_summary.write(f"\n{summary_markdown(verdict)}")
        except OSError as error:
            # The verdict stands without it.
            print(f"vhil: cannot add to the step summary {path}: {error.strerror}", file=sys.stderr)
