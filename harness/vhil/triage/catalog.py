"""The signatures: what known messages mean. vhil's own are in `data/`; a user's come first."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from vhil.core.errors import UsageError
from vhil.core.toml import read_toml
from vhil.triage.result import Blame

Kind = Literal[
    "device-memory-fault", "operator-failure", "device-oom", "host-oom", "api-drift",
    "missing-dependency", "driver-mismatch", "collective-timeout", "hardware-fault", "port-in-use",
    "shm-or-disk-full", "model-unavailable", "bad-config", "python-error", "killed",
]  # fmt: skip
Role = Literal["cause", "symptom", "wrapper", "detail", "wait", "interruption", "hint", "noise"]
Meaning = Literal[
    "launch", "milestone", "work", "serving", "answered", "refused", "batch-done", "stop", "finish",
    "tick",
]  # fmt: skip
_GATE_CHARACTERS = 14
_DATA = Path(__file__).parent / "data"


def _has_text(phrase: str) -> str:
    if not phrase.strip("^$* "):
        raise ValueError("a phrase needs some text, or it would match every line")
    return phrase.lower()


_Phrase = Annotated[str, AfterValidator(_has_text)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Phrased(_Table):
    phrases: tuple[_Phrase, ...] = Field(min_length=1)
    unless: tuple[_Phrase, ...] = ()


class Signature(_Phrased):
    """docs/triage.md says what each key means."""

    kind: Kind = "python-error"
    role: Role = "cause"
    alone: bool = False
    info: bool = False
    fatal: bool = False
    disabling: bool = False
    vague: bool = False
    doubtful: bool = False
    usual_at_start: bool = False
    asynchronous: bool = False
    blame: Blame | None = None
    advice: str = ""


class Mark(_Phrased):
    means: Meaning


class Phase(_Phrased):
    name: str


class KindDefaults(_Table):
    blame: Blame = "undetermined"
    advice: str
    severe: bool = False
    """A run seldom outlives it, so it outranks an exception that comes later."""
    last_word: bool = False
    """In a chain of such exceptions, the last explains it best."""


class _File(_Table):
    signature: tuple[Signature, ...] = ()
    mark: tuple[Mark, ...] = ()
    phase: tuple[Phase, ...] = ()


class Reference(_Table):
    kinds: dict[Kind, KindDefaults]
    asynchronous: tuple[_Phrase, ...]
    asynchronous_advice: str
    wrapper_advice: str
    forgiving_frames: tuple[_Phrase, ...]
    operators: tuple[re.Pattern[str], ...]
    ranks: tuple[re.Pattern[str], ...]


def key_of(phrase: str) -> str:
    """The longest plain text in a phrase, which any matching line must hold."""
    return max(phrase.removeprefix("^").removesuffix("$").split("*"), key=len)


def holds(text: str, phrase: str) -> bool:
    """`*` is any text, and `^` and `$` the ends. Never backtracks, so time is linear."""
    pieces = phrase.removeprefix("^").removesuffix("$").split("*")
    if phrase.startswith("^") and not text.startswith(pieces[0]):
        return False
    if phrase.endswith("$") and not text.endswith(pieces[-1]):
        return False
    if phrase.startswith("^") and phrase.endswith("$") and len(pieces) == 1:
        return text == pieces[0]
    start = 0
    for piece in pieces:
        if (start := text.find(piece, start)) < 0:
            return False
        start += len(piece)
    return True


@cache
def _as_tree(*words: str) -> str:
    """A pattern for any of the words. Shared beginnings are tried once, which is much faster."""
    if not all(words):
        return ""
    branches = [
        re.escape(first) + _as_tree(*(word[1:] for word in group))
        for first, group in groupby(sorted(words), key=lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


Entry = TypeVar("Entry", bound=_Phrased)
Model = TypeVar("Model", bound=_Table)


class Matcher(Generic[Entry]):
    """Finds the first entry that a text matches."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self.keys: dict[str, list[tuple[int, str]]] = {}
        for index, entry in enumerate(self.entries):
            for phrase in entry.phrases:
                self.keys.setdefault(key_of(phrase), []).append((index, phrase))
        self._any_key = re.compile(_as_tree(*(key[:_GATE_CHARACTERS] for key in self.keys)))

    def match(self, text: str) -> Entry | None:
        text = text.lower()
        if not self._any_key.search(text):
            return None
        hits = [hit for key in filter(text.__contains__, self.keys) for hit in self.keys[key]]
        for index, phrase in sorted(hits):
            entry = self.entries[index]
            if holds(text, phrase) and not any(holds(text, veto) for veto in entry.unless):
                return entry
        return None


class Catalog:
    def __init__(self, files: Sequence[_File], reference: Reference) -> None:
        self.reference = reference
        self.signatures = Matcher(entry for file in files for entry in file.signature)
        self.alone = Matcher(entry for entry in self.signatures.entries if entry.alone)
        self.info = Matcher(entry for entry in self.signatures.entries if entry.info)
        self.marks = Matcher(entry for file in files for entry in file.mark)
        self.phases = Matcher(entry for file in files for entry in file.phase)

    def is_severe(self, signature: Signature | None) -> bool:
        return signature is not None and self.reference.kinds[signature.kind].severe


def load_catalog(own_files: Sequence[Path] = ()) -> Catalog:
    files, reference = _built_in()
    return Catalog([*(_read(path, _File) for path in own_files), *files], reference)


@cache
def _built_in() -> tuple[list[_File], Reference]:
    files = [_read(path, _File) for path in sorted(_DATA.glob("[0-9]*.toml"))]
    return files, _read(_DATA / "reference.toml", Reference)


def _read(path: Path, model: type[Model]) -> Model:
    try:
        return model.model_validate(read_toml(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{path}: {_place(problem['loc'])}: {_remedy(problem)}") from None


def _place(location: tuple[int | str, ...]) -> str:
    return " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in location)


def _remedy(problem: Any) -> str:
    return {
        "extra_forbidden": "unknown key. docs/triage.md lists the keys.",
        "tuple_type": 'must be a list, as in phrases = ["text"] under [[signature]].',
    }.get(problem["type"], str(problem["msg"]))
