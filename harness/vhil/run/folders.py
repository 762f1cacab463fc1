"""Chooses and prepares a run's folder."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from vhil.core.errors import ExitCode, UsageError, VhilError
from vhil.core.records import Problem
from vhil.results.folder import INFO, JUNIT, PAGE, RESULTS, SUMMARY, encode, read_info, write_file
from vhil.results.ownership import holding, is_ours, refuse_others, remove_ours, remove_stamped

_REPORTS = Path("reports")
_LATEST = _REPORTS / "latest"
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_SUPERSEDED = Problem(
    message="a later command was given this folder and did not run, so these results are stale",
    exit_code=ExitCode.USAGE,
)


def run_folder(chosen: str | Path | None, purpose: str = "") -> Path:
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (Path's may raise)
    return (_REPORTS / purpose / _run_id()).absolute()


@contextlib.contextmanager
def holding_run_folder(folder: Path, targets: Iterable[str]) -> Iterator[None]:
    """From here on, the folder shows no earlier verdict. Nothing is lost if it is refused."""
    with holding(folder):
        refuse_others([folder / SUMMARY, folder / PAGE])
        for target in targets:
            _refuse_others_folder(folder / target)
        _remove_reports(folder)
        if folder.parent == _REPORTS.absolute() and folder.name != _LATEST.name:
            _point_latest_at(folder)
        yield


def prepare_target_folder(folder: Path) -> Path:
    """Replaces an earlier run of the same target. Returns an empty place for the logs."""
    if is_ours(folder / INFO):
        remove_stamped(folder, read_info(folder).files)
        remove_ours([folder / RESULTS])
    logs = folder / "logs"
    # What is left there is somebody else's, or a killed run's.
    return logs / _run_id() if any(logs.glob("*")) else logs


def retract(chosen: str | None) -> None:
    """For a run that never began: no earlier "Passed" may be taken for its own."""
    with contextlib.suppress(VhilError, OSError):
        if not chosen:
            if _is_our_link():
                _LATEST.unlink()
        elif (folder := run_folder(chosen)).is_dir():
            with holding(folder):
                _remove_reports(folder)
                for target in earlier_targets(folder):
                    if _SUPERSEDED not in (info := read_info(target)).problems:
                        info.problems.append(_SUPERSEDED)
                        write_file(target / INFO, encode(info, indent=1))


def earlier_targets(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if is_ours(entry / INFO)]


def _run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def _refuse_others_folder(folder: Path) -> None:
    logs = folder / "logs"
    if is_ours(folder / INFO):
        read_info(folder)  # A newer vhil's run is left alone too.
        refuse_others([folder / RESULTS, folder / JUNIT])
        in_the_way = os.path.lexists(logs) and not logs.is_dir()
    else:
        in_the_way = any(folder.glob("*")) if folder.is_dir() else os.path.lexists(folder)
    if in_the_way:
        raise UsageError(f"{folder} holds files that are not a run's. Use another report folder.")


def _remove_reports(folder: Path) -> None:
    junit_files = [target / JUNIT for target in earlier_targets(folder)]
    remove_ours([folder / SUMMARY, folder / PAGE, *junit_files])


def _is_our_link() -> bool:
    if not _LATEST.is_symlink() or len(_LATEST.readlink().parts) != 1:
        return False
    if _RUN_ID.fullmatch(_LATEST.readlink().name) or not os.path.exists(_LATEST):  # noqa: PTH110
        return True
    return _LATEST.is_dir() and bool(earlier_targets(_LATEST))


def _point_latest_at(run: Path) -> None:
    draft = run.with_name(f".latest-{secrets.token_hex(4)}")
    with contextlib.suppress(OSError):  # A convenience; some file systems have no links.
        if _is_our_link() or not os.path.lexists(_LATEST):
            draft.symlink_to(run.name)
            try:
                draft.replace(_LATEST)
            finally:
                draft.unlink(missing_ok=True)
