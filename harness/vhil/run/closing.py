"""Judges a run's targets, and writes its reports."""

from collections.abc import Sequence

from vhil.core.errors import ExitCode
from vhil.core.records import Problem
from vhil.results.console import closing_text
from vhil.results.reports import add_to_step_summary, publishing, write_reports
from vhil.results.verdict import judge
from vhil.run.folders import earlier_targets
from vhil.run.recorder import Recorder


def conclude(
    recorders: Sequence[Recorder], allow_flaky: bool = False, brief: bool = False
) -> tuple[ExitCode, str]:
    """Returns the exit code and the closing text."""
    folders = {recorder.target.name: recorder.folder for recorder in recorders}
    out, runs = recorders[0].folder.parent, [recorder.read() for recorder in recorders]
    earlier = [
        Problem(message=f"{folder} is an earlier run's, and no part of this verdict", exit_code=0)
        for folder in earlier_targets(out)
        if folder not in folders.values()
    ]
    verdict = judge(runs, allow_flaky=allow_flaky, remarks=earlier)
    with publishing(verdict, out, folders):
        write_reports(verdict, out, folders)
    add_to_step_summary(verdict)
    return verdict.exit_code, f"{closing_text(runs, verdict, brief)}\nReports: {out}"
