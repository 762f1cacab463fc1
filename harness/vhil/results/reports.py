"""Writes every report of a run."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.results.baseline import Comparison, describe
from vhil.results.folder import read_run, write_file
from vhil.results.junit import junit_xml
from vhil.results.merge import Target
from vhil.results.page import index_html
from vhil.results.summary import summary_markdown
from vhil.results.verdict import Verdict, judge

JUNIT = "junit.xml"


def write_reports(run_dir: Path, *, allow_flaky: bool = False) -> Verdict:
    """Makes a run folder's reports from its stored results."""
    verdict = judge(read_run(run_dir), allow_flaky=allow_flaky)
    publish(verdict, run_dir, {target.name: target.runs[-1].folder for target in verdict.targets})
    return verdict


def publish(
    verdict: Verdict, out: Path, folders: Mapping[str, Path], comparisons: Sequence[Comparison] = ()
) -> None:
    """`folders` has each target's folder under `out`. One with no run gets a failing JUnit file."""
    targets = {target.name: target for target in verdict.targets}
    for name, folder in folders.items():
        target = targets.get(name) or Target(name, [], [], [])
        write_file(folder / JUNIT, junit_xml(target, verdict, folder))
    summary = summary_markdown(verdict, describe(comparisons))
    write_file(out / "summary.md", summary.encode())
    write_file(out / "index.html", index_html(verdict, comparisons, out, folders).encode())
    _add_to_step_summary(summary)


def _add_to_step_summary(summary: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as step_summary:
                step_summary.write(f"\n{summary}")
        except OSError as error:
            # The verdict stands without it.
            print(f"vhil: cannot add to the step summary {path}: {error.strerror}", file=sys.stderr)
