"""`bisect.json`: the question and every finished trial, from which a bisection resumes."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from vhil.core.errors import UsageError
from vhil.core.locations import cache_dir
from vhil.core.records import Cause, Measurement
from vhil.results.folder import encode, write_file, writing

Purpose = Literal["measure", "end", "search", "confirm", "cherry-pick"]
_FILE = "bisect.json"
_LOCK = ".lock"
_SUMMARY = "summary.md"


class Trial(BaseModel):
    """What one point showed."""

    point: str
    purpose: Purpose
    passed: bool = False
    cause: Cause | None = None
    """Set if the test failed."""
    obstacle: str = ""
    """Set if the test neither passed nor failed."""
    transient: bool = False
    """The obstacle may be gone another time."""
    machine: bool = False
    test: str = ""
    """The test that failed, by its id."""
    test_path: str = ""
    """The same, as `vhil run` finds it from any folder."""
    folder: str = ""
    """Its run folder, by name."""
    ran: bool = True
    measured: Measurement | None = None
    """In a search on a measurement."""


class _Stored(BaseModel):
    format_version: Literal[1]
    question: dict[str, str]
    trials: list[Trial]
    summary: str | None = None
    """The digest of the `summary.md` that vhil wrote. An earlier vhil kept none."""


class Journal:
    def __init__(self, folder: Path, question: dict[str, str]) -> None:
        self.folder = folder
        self._question = {name: digest(answer) for name, answer in question.items()}
        stored = self._load()
        self._withdraw_summary(stored)
        self.trials, self._summary = stored.trials, ""
        self._inherited = len(self.trials)
        self._save()

    def latest(self, point: str, purpose: Purpose) -> Trial | None:
        matching = (t for t in reversed(self.trials) if (t.point, t.purpose) == (point, purpose))
        return next(matching, None)

    def worth_retrying(self, trial: Trial) -> bool:
        """Once each time that the command is given."""
        return trial.transient and any(trial is each for each in self.trials[: self._inherited])

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._save()

    def forget(self) -> None:
        self.trials, self._inherited = [], 0
        self._save()

    def conclude(self, report: str) -> Path:
        path = self.folder / _SUMMARY
        if os.path.lexists(path):
            raise _in_the_way(path)
        self._summary = digest(report)
        self._save()
        write_file(path, report.encode())
        return path

    def new_run_folder(self, label: str) -> Path:
        """Never one that exists, such as that of a run that was cut short."""
        runs = self.folder / "runs"
        numbers = itertools.count(len(list(runs.glob("*"))) + 1)
        names = (runs / f"{number:02}-{label}" for number in numbers)
        folder = next(name for name in names if not os.path.lexists(name))
        with writing(folder):
            folder.mkdir()
        return folder

    def _withdraw_summary(self, stored: _Stored) -> None:
        """At the start, so that a search that stops leaves no earlier answer."""
        path = self.folder / _SUMMARY
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file():
            raise _in_the_way(path)
        with writing(path):
            text = path.read_bytes().decode(errors="replace")
            has_our_shape = text.startswith("## ") and "\n### Environment of the failing" in text
            if not (has_our_shape if stored.summary is None else stored.summary == digest(text)):
                raise _in_the_way(path)
            path.unlink()

    def _save(self) -> None:
        stored = _Stored(
            format_version=1, question=self._question, trials=self.trials, summary=self._summary
        )
        write_file(self.folder / _FILE, encode(stored, indent=1))

    def _load(self) -> _Stored:
        path, way_out = self.folder / _FILE, "Delete that folder, or give another --report-dir."
        if path.is_symlink():
            raise _in_the_way(path)
        if not path.exists():
            return _Stored(format_version=1, question=self._question, trials=[], summary="")
        try:
            stored = _Stored.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise UsageError(f"{path} is corrupt, or from a newer vhil. {way_out}") from None
        changed = [name for name, now in self._question.items() if stored.question.get(name) != now]
        if changed and stored.trials:
            raise UsageError(
                f"{self.folder} holds a bisection that differs in its {', '.join(changed)}. "
                + way_out
            )
        return stored


def _in_the_way(path: Path) -> UsageError:
    return UsageError(f"{path} is not as vhil wrote it. Move it, or give another --report-dir.")


def digest(value: object) -> str:
    """A build command or a profile may hold a secret, so only this is stored."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@contextlib.contextmanager
def open_journal(chosen: str | None, question: dict[str, str]) -> Iterator[Journal]:
    # Not under reports/: the current folder is often the checkout, which must stay as it is.
    folder = Path(chosen or cache_dir() / "bisect" / digest(question)).expanduser().absolute()
    with writing(folder / _LOCK):
        if not (folder / _FILE).exists() and any(p.name[0] != "." for p in folder.iterdir()):
            raise UsageError(f"{folder} holds files that are not a bisection's. Use another.")
        lock = (folder / _LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another `vhil bisect` is at work in {folder}. Wait for it, or stop it."
            ) from None
        yield Journal(folder, question)
