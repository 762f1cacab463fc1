"""Writes and reads run folders."""

import fcntl
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from errno import EDQUOT, EIO, ENOSPC
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from vhil.core.errors import MachineFault, UsageError
from vhil.core.records import FORMAT_VERSION, Cause, Outcome, Result, RunInfo
from vhil.core.secrets import redact_data
from vhil.core.text import one_line
from vhil.results.migration import migrate

INFO = "run.json"
RESULTS = "results.jsonl"
JUNIT = "junit.xml"
SUMMARY = "summary.md"
PAGE = "index.html"
VERDICT = "verdict.json"
PROOFS = "proofs.json"
_GET_IT_AGAIN = "Fetch the folder again, or run the tests again."

Stored = TypeVar("Stored", bound=BaseModel)
Line = TypeVar("Line")


@dataclass
class TargetRun:
    """One target's folder: a whole run, or one shard of it."""

    folder: Path
    info: RunInfo
    results: list[Result]
    """As written, followed by one for each test or file that has no line."""
    cut_off: bool = False
    """The last line of `results.jsonl` is incomplete."""


def append_result(target_dir: Path, result: Result) -> None:
    """Adds a whole line or nothing. Several processes may append at once."""
    line, path = encode(result), target_dir / RESULTS
    with writing(path), path.open("ab", buffering=0) as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        size = os.fstat(journal.fileno()).st_size
        try:
            while line:
                line = line[journal.write(line) :]
        except BaseException:
            journal.truncate(size)
            raise


def write_file(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}")
    with writing(path):
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the file's folder, and says whose fault a failure to write is."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}."
        if error.errno in (ENOSPC, EDQUOT, EIO):
            raise MachineFault(f"{message} Free space on that disk, or use another.") from None
        raise UsageError(f"{message} Choose a folder that you can write to.") from None


def read_target(target_dir: Path) -> TargetRun:
    return read_results(target_dir, read_info(target_dir))


def read_results(target_dir: Path, info: RunInfo) -> TargetRun:
    results, cut_off = read_lines(target_dir / RESULTS, Result.model_validate_json)
    if info.format_version < FORMAT_VERSION:
        # An earlier release hid secrets in only some fields.
        info, results = migrate(_redacted(info)), [_redacted(result) for result in results]
    reported = {result.nodeid for result in results}
    without_a_line = {
        test.nodeid: Result(nodeid=test.nodeid, suite=test.suite, outcome=Outcome.NOT_RUN)
        for test in info.planned
        if test.nodeid not in reported
    }
    without_a_line |= {each.nodeid: each for each in info.unsettled if each.nodeid not in reported}
    results += without_a_line.values()
    for file, reason in info.skipped_files.items():
        cause, suite = Cause(kind="skip", line=reason), Path(file).parent.name
        results.append(Result(nodeid=file, suite=suite, outcome=Outcome.SKIPPED, cause=cause))
    return TargetRun(target_dir, info, results, cut_off)


def is_target(folder: Path) -> bool:
    return (folder / INFO).exists() or (folder / RESULTS).exists()


def read_info(target_dir: Path) -> RunInfo:
    """In the format that it was written in."""
    return parse_info(_read(target_dir / INFO), target_dir / INFO)


def parse_info(content: bytes, path: Path) -> RunInfo:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is corrupt: {error}. {_GET_IT_AGAIN}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by vhil: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} is in format {version}, newer than this vhil's {FORMAT_VERSION}. Upgrade vhil."
        )
    try:
        return RunInfo.model_validate(fields)
    except ValidationError as error:
        raise UsageError(f"{path} is corrupt: {_first(error)}. {_GET_IT_AGAIN}") from None


def read_lines(path: Path, parse: Callable[[bytes], Line]) -> tuple[list[Line], bool]:
    """Also says whether the last line is cut off."""
    lines = _read(path).removeprefix(b"\xef\xbb\xbf").rstrip().split(b"\n") if path.exists() else []
    results = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            results.append(parse(line))
        except ValidationError as error:
            # A kill leaves the start of a line, and a power cut may leave zeros.
            begun = line.startswith((b"{", b"\0")) and error.errors()[0]["type"] == "json_invalid"
            if begun and number == len(lines):
                return results, True
            raise UsageError(
                f"{path} is corrupt at line {number}: {_first(error)}. {_GET_IT_AGAIN}"
            ) from None
    return results, False


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. {_GET_IT_AGAIN}") from None


def _first(error: ValidationError) -> str:
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    return one_line(f"{field}: {first['msg']}" if field else first["msg"])


def _redacted(record: Stored) -> Stored:
    return record.model_validate(redact_data(_plain(record)))


def encode(record: object, indent: int | None = None) -> bytes:
    """Every record is stored through this, and so holds no secret."""
    text = json.dumps(redact_data(_plain(record)), ensure_ascii=False, indent=indent)
    return text.encode(errors="replace") + b"\n"


def _plain(value: Any) -> Any:
    """Strict JSON from whatever a test recorded, so that odd evidence never costs a result."""
    if isinstance(value, BaseModel | dict):
        return {str(key): _plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
