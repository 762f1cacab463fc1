"""Writes every report of a run."""

from pathlib import Path

from vhil.results.folder import read_run, write_file
from vhil.results.junit import junit_xml
from vhil.results.verdict import Verdict, judge


def write_reports(run_dir: Path, *, allow_flaky: bool = False) -> Verdict:
    verdict = judge(read_run(run_dir), allow_flaky=allow_flaky)
    for target in verdict.targets:
        folder = target.runs[-1].folder
        write_file(folder / "junit.xml", junit_xml(target, verdict, folder))
    return verdict
