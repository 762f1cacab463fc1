"""Says why a test failed, from its exception, its children's logs and the machine."""

import shutil
import tempfile
from pathlib import Path

from vhil.bench.bench import Trial
from vhil.checks.logprobs import Mismatch
from vhil.diagnose.triage import Triage, triage_files
from vhil.errors import CannotAttach, MachineFault, UsageError
from vhil.process.failures import ChildCrashed, ChildFailure, ChildFlooded, ChildHung
from vhil.results.records import Cause

_NO_SPACE_BYTES = 16 << 20
_LONGEST_LINE = 1000


def read_logs(error: BaseException, trial: Trial) -> Triage:
    if not isinstance(error, ChildFailure) or isinstance(error, ChildFlooded):
        return Triage()
    logs = [log for log in dict.fromkeys([error.log, *trial.logs]) if log.exists()]
    return triage_files(logs, trial.logs)


def cause_of(error: BaseException, triage: Triage) -> Cause:
    line = (str(error).strip().splitlines() or [type(error).__name__])[0][:_LONGEST_LINE]
    if isinstance(error, MachineFault):
        return Cause(kind="machine", line=line, blame="machine")
    if isinstance(error, UsageError):
        kind = "cannot-attach" if isinstance(error, CannotAttach) else "bad-setup"
        return Cause(kind=kind, line=line, blame="setup")
    if isinstance(error, AssertionError):
        kind = "mismatch" if isinstance(error, Mismatch) else "assertion"
        return Cause(kind=kind, line=str(error).strip().partition("\n")[0] or line, blame="stack")
    if not isinstance(error, ChildFailure):
        return Cause(kind="python-error", line=f"{type(error).__name__}: {line}")
    if triage.failed and not (isinstance(error, ChildCrashed) and triage.kind == "killed"):
        logged = triage.message or triage.line or line
        return Cause(
            kind=triage.kind,
            # A log has only the type of an exception that came with no message.
            line=line if line.startswith(f"{logged}: ") else logged[:_LONGEST_LINE],
            # Only the machine itself can take the blame, and a log's word is not enough.
            blame="undetermined" if triage.blame == "machine" else triage.blame,
            rank=triage.rank,
            operator=triage.operator,
            phase=triage.phase,
            advice=triage.advice or "",
        )
    if isinstance(error, ChildHung):
        return Cause(kind="hang", line=line, advice="Every process's stack is beside the log.")
    crashed = isinstance(error, ChildCrashed | ChildFlooded)
    return Cause(kind="crash" if crashed else "python-error", line=line)


def machine_cause(error: BaseException, trial: Trial) -> Cause | None:
    """Evidence, from the machine, that the failure was not the stack's."""
    if hardware := [event for event in trial.events if event.hardware]:
        line = f"{hardware[0].uid} went bad: {hardware[0].description}"
        return Cause(kind="hardware-fault", line=line, blame="machine", advice="Run `vhil doctor`.")
    if isinstance(error, ChildFailure | OSError) and not isinstance(error, ChildFlooded):
        # Children have ended and their scratch files are gone, so what fills a disk is not theirs.
        for folder in (trial.log_dir.parent, Path(tempfile.gettempdir()), Path("/dev/shm")):
            if folder.exists() and shutil.disk_usage(folder).free < _NO_SPACE_BYTES:
                line = f"the file system of {folder} is full"
                return Cause(kind="shm-or-disk-full", line=line, blame="machine")
    return None
