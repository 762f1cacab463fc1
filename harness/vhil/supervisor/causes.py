"""Says why a test failed, from its exception, its children's logs and the machine."""

import os
import re
import tempfile
from pathlib import Path

from vhil.core.errors import CannotAttach, MachineFault, Mismatch, ModuleMismatch, UsageError
from vhil.core.locations import cache_dir
from vhil.core.records import Cause
from vhil.core.secrets import redact
from vhil.core.text import clip
from vhil.process.failures import (
    ChildCrashed,
    ChildFailure,
    ChildFlooded,
    ChildHung,
    message_of,
    summarise,
)
from vhil.supervisor.children import Trial
from vhil.triage import Triage, triage_files

_NO_SPACE_BYTES = 16 << 20
_LONGEST_LINE = 1000
# A static check names every finding in its first line.
_LONGEST_ASSERTION = 20_000
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b")
_CANNOT_ATTACH = re.compile(rf"\b{CannotAttach.__name__}: (.+)")
# Libraries keep caches and settings in hidden folders of their own, such as ~/.triton.
_UNWRITABLE_CACHE = re.compile(r"\[Errno (?:13|30)\] [\w -]+: '[^']*/(?:\.\w|\w*cache)[^']*'")
# Errors of a device or the host, which native code often answers by aborting or by waiting.
_BEHIND_A_CRASH = {
    *("device-memory-fault", "operator-failure", "device-oom", "host-oom"),
    *("hardware-fault", "driver-mismatch", "shm-or-disk-full", "collective-timeout"),
}


def read_logs(error: BaseException, trial: Trial) -> Triage:
    if not isinstance(error, ChildFailure) or isinstance(error, ChildFlooded):
        return Triage()
    others = [log for log in trial.logs if log not in trial.finished_logs]
    logs = [log for log in dict.fromkeys([error.log, *others]) if log.exists()]
    return triage_files(logs, trial.logs)


def excerpt(text: str, most: int) -> str:
    """Its two ends. Secrets are hidden in more than is kept, so no cut leaves half of one."""
    return clip(redact(clip(text, 8 * most)), most)


def _first_line(text: str) -> str:
    return (redact(text[: 16 * _LONGEST_LINE]).splitlines() or [""])[0][:_LONGEST_LINE]


def cause_of(error: BaseException, triage: Triage) -> Cause:
    message = message_of(error) or type(error).__name__
    line = _first_line(message)
    if isinstance(error, MachineFault):
        return Cause(kind="machine", line=line, blame="machine")
    if isinstance(error, UsageError):
        kind = "cannot-attach" if isinstance(error, CannotAttach) else "bad-setup"
        return Cause(kind=kind, line=line, blame="setup")
    if isinstance(error, AssertionError):
        kind = "mismatch" if isinstance(error, Mismatch) else "assertion"
        line = excerpt(message, _LONGEST_ASSERTION).partition("\n")[0]
        cause = Cause(kind=kind, line=line, blame="stack")
        if isinstance(error, ModuleMismatch):
            cause.module, cause.rank, cause.phase = error.module, error.rank, error.phase
        return cause
    if not isinstance(error, ChildFailure):
        return Cause(kind="python-error", line=_first_line(summarise(error)))
    logged = redact(triage.message or triage.line or "")[:_LONGEST_LINE]
    if refusal := _CANNOT_ATTACH.search(logged):
        # Raised in one of the stack's own processes, it comes back only through the log.
        return Cause(kind="cannot-attach", line=refusal[1], blame="setup")
    if refusal := _UNWRITABLE_CACHE.search(f"{logged}\n{line}"):
        advice = "Make that folder writable, or point HOME or XDG_CACHE_HOME at one that is."
        return Cause(kind="bad-setup", line=refusal[0], blame="setup", advice=advice)
    if _log_explains(error, triage):
        return Cause(
            kind=triage.kind,
            # A log has only the type of an exception that came with no message.
            line=line if not logged or line.startswith(f"{logged}: ") else logged,
            # Only the machine itself can take the blame, and a log's word is not enough.
            blame="undetermined" if triage.blame == "machine" else triage.blame,
            rank=triage.rank,
            operator=triage.operator,
            phase=triage.phase,
            advice=triage.advice or "",
        )
    hint = f" The log's first error is: {logged}" if logged else ""
    if isinstance(error, ChildHung):
        return Cause(kind="hang", line=line, advice=f"Each stack is saved beside its log.{hint}")
    if isinstance(error, ChildCrashed | ChildFlooded):
        return Cause(kind="crash", line=line, phase=triage.phase, advice=hint.strip())
    return Cause(kind="python-error", line=line)


def _log_explains(error: ChildFailure, triage: Triage) -> bool:
    """Whether the log names a cause, of which a crash or a hang was only the result."""
    if not triage.failed:
        return False
    if isinstance(error, ChildHung):
        # A collective that timed out only says again that something hung.
        if triage.kind == "python-error":
            return _EXCEPTION.match(triage.message) is not None
        return triage.kind != "collective-timeout"
    if isinstance(error, ChildCrashed):
        return triage.kind in _BEHIND_A_CRASH if error.signalled else triage.kind != "killed"
    return True


def machine_cause(error: BaseException, trial: Trial) -> Cause | None:
    """Evidence, from the machine, that the failure was not the stack's."""
    if hardware := [event for event in trial.events if event.hardware]:
        line = f"{hardware[0].uid} went bad: {hardware[0].description}"
        return Cause(kind="hardware-fault", line=line, blame="machine", advice="Run `vhil doctor`.")
    if isinstance(error, ChildFailure | OSError) and not isinstance(error, ChildFlooded):
        # Children have ended and their scratch files are gone, so what fills a disk is not theirs.
        for folder in (trial.log_dir.parent, cache_dir(), tempfile.gettempdir(), "/dev/shm"):
            if _is_full(Path(folder)):
                line = f"the file system of {folder} is full"
                advice = "Free space there, and run again."
                return Cause(kind="shm-or-disk-full", line=line, blame="machine", advice=advice)
    return None


def _is_full(folder: Path) -> bool:
    disk = os.statvfs(next(filter(os.path.exists, (folder, *folder.absolute().parents))))
    no_inodes = disk.f_files > 0 and disk.f_favail == 0
    return no_inodes or (disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _NO_SPACE_BYTES)
