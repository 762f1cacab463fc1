"""Chooses and prepares a run's folder."""

import contextlib
import os
import secrets
import shutil
import time
from pathlib import Path

from vhil.errors import UsageError
from vhil.results.folder import is_target, writing

_REPORTS = Path("reports")


def run_folder(chosen: str | Path | None, purpose: str = "") -> Path:
    if chosen:
        return Path(chosen).expanduser().absolute()
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    return (_REPORTS / purpose / run_id).absolute()


def prepare_target_folder(folder: Path) -> None:
    """An earlier run of the same target is replaced. Anything else in the way is left alone."""
    with writing(folder / "logs" / "any"):
        others = [entry for entry in folder.iterdir() if entry.name != "logs"]
        if is_target(folder):
            shutil.rmtree(folder / "logs")
            for name in ("run.json", "results.jsonl", "junit.xml"):
                (folder / name).unlink(missing_ok=True)
            # If this run is killed, the last one's verdict must not pass for its own.
            for name in ("summary.md", "index.html"):
                folder.with_name(name).unlink(missing_ok=True)
        elif others:
            raise UsageError(
                f"{folder} holds files that are not a run's. Use another report folder."
            )
    if folder.parents[1] == _REPORTS.absolute() and folder.parent.name != "latest":
        _point_latest_at(folder.parent)


def _point_latest_at(run: Path) -> None:
    draft = run.with_name(f".latest-{os.getpid()}")
    with contextlib.suppress(OSError):  # A convenience; some file systems have no links.
        draft.symlink_to(run.name)
        try:
            draft.replace(run.with_name("latest"))
        finally:
            draft.unlink(missing_ok=True)
