"""The folder that the gate writes: whole in itself, and never a part of what it read."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from vhil.core.errors import UsageError
from vhil.core.records import Outcome
from vhil.results import logs
from vhil.results.folder import (
    INFO,
    JUNIT,
    PAGE,
    SUMMARY,
    VERDICT,
    TargetRun,
    encode,
    write_file,
    writing,
)
from vhil.results.ownership import is_ours, remove_ours, remove_stamped, stamps
from vhil.results.verdict import Verdict

DEFAULT = Path("reports/gate")


class _Written(BaseModel):
    """The part of `verdict.json` that tells the next gate what it may remove."""

    folders: list[str] | None = None
    """The first release listed none."""
    files: dict[str, str] = {}


def target_folders(out: Path, targets: Iterable[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for target in sorted(set(targets)):
        name = re.sub(r"[^\w.+-]|^\.|^$", "_", target)[:100]
        while out / name in folders.values() or name in (SUMMARY, PAGE, VERDICT):
            name += "_"
        folders[target] = out / name
    return folders


def clear(out: Path) -> None:
    """Removes an earlier gate's files, so that none is taken for this one's."""
    earlier = _Written(folders=[])
    if is_ours(out / VERDICT):
        with suppress(OSError, ValueError):
            earlier = _Written.model_validate_json((out / VERDICT).read_bytes())
    remove_stamped(out, earlier.files)
    folders = [
        folder
        for folder in out.glob("*")
        if (earlier.folders is None or folder.name in earlier.folders)
        and is_ours(folder / JUNIT)
        and not _holds_our_run(folder)
    ]
    remove_ours([out / SUMMARY, out / PAGE, *(folder / JUNIT for folder in folders), out / VERDICT])
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def gather_logs(runs: Sequence[TargetRun], folders: Mapping[str, Path]) -> list[Path]:
    """Copies the logs of every test that did not simply pass, and points its result at them."""
    copies: dict[Path, None] = {}
    for run in runs:
        folder = folders[run.info.target]
        # A place that is new, so that nothing is overwritten.
        place = next(f"logs/{n}" for n in count(1) if not os.path.lexists(folder / f"logs/{n}"))
        for result in run.results:
            wanted = result.outcome is not Outcome.PASSED or result.earlier_attempts
            for attempt in logs.attempts(result):
                present = logs.present(attempt, run.folder) if wanted else []
                attempt.logs.clear()  # In place, since the verdict's copies share the list.
                for log in present:
                    attempt.logs.append(copy := f"{place}/{log.removeprefix('logs/')}")
                    if (path := folder / copy) not in copies:
                        with writing(path):
                            shutil.copyfile(run.folder / log, path)
                        copies[path] = None
    return list(copies)


def write_verdict(
    out: Path, verdict: Verdict, folders: Mapping[str, Path], copies: Sequence[Path]
) -> None:
    written = _Written(folders=[f.name for f in folders.values()], files=stamps(copies, out))
    fields = {"exit_code": verdict.exit_code, "reasons": verdict.reasons, "notes": verdict.notes}
    history = {
        "changes": [change.as_json() for change in verdict.changes],
        "needed_baselines": sorted(set().union(*(each.needed for each in verdict.comparisons))),
    }
    write_file(out / VERDICT, encode(fields | history | dict(written), indent=1))


def refuse_run_folders(out: Path, inputs: Sequence[Path]) -> None:
    # The default is let off, so that `--report-dir reports` and then `vhil gate reports` work.
    runs = [] if out == DEFAULT else [folder.resolve() for folder in inputs if _is_run(folder)]
    within = (out.resolve(), *out.resolve().parents)
    if _is_run(out) or any(map(_holds_our_run, within)) or set(within) & set(runs):
        raise UsageError(
            f"--out {out} would write in a run folder, and the gate never changes one. "
            "Choose another --out."
        )


def _is_run(folder: Path) -> bool:
    return any(map(_holds_our_run, folder.glob("*")))


def _holds_our_run(folder: Path) -> bool:
    return is_ours(folder / INFO)
