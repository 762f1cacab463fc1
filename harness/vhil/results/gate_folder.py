"""The folder that the gate writes: whole in itself, and never a part of what it read."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vhil.errors import UsageError
from vhil.results import logs
from vhil.results.folder import INFO, TargetRun, write_file, writing
from vhil.results.records import Outcome
from vhil.results.reports import JUNIT
from vhil.results.verdict import Verdict

DEFAULT = Path("reports/gate")
_VERDICT = "verdict.json"


def target_folders(out: Path, targets: Iterable[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for target in sorted(set(targets)):
        name = re.sub(r"[^\w.+-]|^\.|^$", "_", target)[:100]
        while out / name in folders.values():
            name += "_"
        folders[target] = out / name
    return folders


def clear(out: Path, folders: Mapping[str, Path], inputs: Sequence[Path]) -> None:
    """Removes an earlier gate's files, so that none is taken for this one's."""
    _refuse_run_folders(out, folders, inputs)
    with writing(out / _VERDICT):
        earlier = _earlier_folders(out)
        for folder in out.iterdir():
            if folder.name in earlier and folder.is_dir():
                shutil.rmtree(folder / "logs", ignore_errors=True)
                (folder / JUNIT).unlink(missing_ok=True)
                with suppress(OSError):
                    folder.rmdir()


def gather_logs(runs: Sequence[TargetRun], folders: Mapping[str, Path]) -> None:
    """Copies the logs of every test that did not simply pass, and points its result at them."""
    seen: Counter[str] = Counter()
    for run in runs:
        seen[run.info.target] += 1
        for result in run.results:
            wanted = result.outcome is not Outcome.PASSED or result.earlier_attempts
            for attempt in logs.attempts(result):
                present = logs.present(attempt, run.folder) if wanted else []
                attempt.logs.clear()
                for log in present:
                    copy = f"logs/{seen[run.info.target]}/{log.removeprefix('logs/')}"
                    with writing(path := folders[run.info.target] / copy):
                        shutil.copyfile(run.folder / log, path)
                    attempt.logs.append(copy)


def write_verdict(out: Path, verdict: Verdict, folders: Mapping[str, Path]) -> None:
    fields = {
        "exit_code": verdict.exit_code,
        "reasons": verdict.reasons,
        "notes": verdict.notes,
        "folders": [folder.name for folder in folders.values()],
    }
    write_file(out / _VERDICT, json.dumps(fields, indent=1).encode() + b"\n")


def _earlier_folders(out: Path) -> list[str]:
    try:
        return list(json.loads((out / _VERDICT).read_bytes())["folders"])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _refuse_run_folders(out: Path, folders: Mapping[str, Path], inputs: Sequence[Path]) -> None:
    # The default is let off, so that `--report-dir reports` and then `vhil gate reports` work.
    runs = [] if out == DEFAULT else [folder.resolve() for folder in inputs if _is_run(folder)]
    for written in (folder.resolve() for folder in (out, *folders.values())):
        within = (written, *written.parents)
        if _is_run(written) or any(map(_holds_our_run, within)) or set(within) & set(runs):
            raise UsageError(
                f"--out {out} would write in a run folder, and the gate never changes one. "
                "Choose another --out."
            )


def _is_run(folder: Path) -> bool:
    return any(map(_holds_our_run, folder.glob("*")))


def _holds_our_run(folder: Path) -> bool:
    """By content, since other programs leave a `run.json` or `results.jsonl` about too."""
    try:
        return b'"format_version"' in (folder / INFO).read_bytes()
    except OSError:
        return False
