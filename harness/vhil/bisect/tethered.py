"""Runs a command that cannot outlive this process, even if that is killed."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.results.folder import writing

# The first part waits for its input to close, and then kills the command's process group.
_TETHER = """exec 3<&0; (trap '' TERM; read -r _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-"""


def run_tethered(
    command: Sequence[str], variables: Mapping[str, str], log: Path, cwd: Path | None = None
) -> int:
    with writing(log):
        output = log.open("wb")
    with (
        output,
        subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *command],
            env=variables,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            return process.wait()
        except BaseException:
            # It may clean up, unless a second signal ends this wait too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()
            raise


def last_line(log: Path) -> str:
    lines = log.read_bytes()[-2000:].decode(errors="replace").strip().splitlines()
    return lines[-1].strip() if lines else "it printed nothing"
