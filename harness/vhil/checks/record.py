"""What a test shows for itself, whether it passes or fails."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Literal

from vhil.core.errors import UsageError
from vhil.core.records import ErrorCurve, Measurement

_MOST_CHARACTERS = 4_000_000
_DEEPEST = 50
_CHARACTERS_PER_ITEM = 8
_WIDEST_INTEGER_BITS = 1024
_FEWEST_REPEATS = 3
Kind = Literal["error", "memory", "time", "rate"]


class Record:
    def __init__(self, folder: Path | None = None) -> None:
        self.attachments: list[Path] = []
        self._folder = folder
        self.facts: dict[str, Any] = {}
        self.measurements: dict[str, Measurement] = {}
        self.models: list[str] = []
        self.curve: ErrorCurve | None = None
        self.module_curve: ErrorCurve | None = None
        self._sizes: dict[str, int] = {}
        self._room = _MOST_CHARACTERS

    def evidence(self, **facts: Any) -> None:
        __tracebackhide__ = True
        for name, value in facts.items():
            room = self._room + self._sizes.get(name, 0)
            copier = _Copier(name, room)
            self.facts[name] = copier.copy(value, depth=1)
            self._room, self._sizes[name] = copier.room, room - copier.room

    def attach(self, name: str, text: str) -> Path:
        """Keeps a file beside the test's logs, and links it from the reports."""
        __tracebackhide__ = True
        if not (self._folder and re.fullmatch(r"\w[\w.-]{0,99}", name)):
            raise UsageError(f"cannot attach {name!r}. Give a file's name, with no folder.")
        self._folder.mkdir(parents=True, exist_ok=True)
        (path := self._folder / name).write_text(text, "utf-8", "backslashreplace")
        self.attachments.append(path)
        return path

    def measure(
        self,
        name: str,
        value: float,
        *,
        unit: str = "",
        kind: Kind = "error",
        limit: float | None = None,
    ) -> None:
        """Of several with one name, the worst against its limit is kept, and so is the extreme."""
        __tracebackhide__ = True
        try:
            finite = float(value) if math.isfinite(value) else None
            new = Measurement(value=finite, unit=unit, kind=kind, limit=limit)
        except (TypeError, ValueError, OverflowError):
            raise UsageError(
                f"cannot measure {name!r}. `value` and `limit` are single numbers, `unit` is "
                'text, and `kind` is "error", "memory", "time" or "rate".'
            ) from None
        old = self.measurements.get(name := str(name), new)
        if (old.kind == "rate") != (kind == "rate"):
            raise UsageError(f"{name!r} is measured both as a rate and not. Use two names.")
        kept = self.measurements[name] = max(old, new, key=_badness)
        if kept.value is not None:
            values = [each for each in (old.value, old.extreme, new.value) if each is not None]
            extreme = min(values) if kind == "rate" else max(values)
            kept.extreme = None if extreme == kept.value else extreme

    def measure_repeats(
        self, name: str, values: Sequence[float], *, unit: str = "", kind: Kind = "time"
    ) -> None:
        """Keeps their median, and how noisy it is."""
        __tracebackhide__ = True
        if len(values) < _FEWEST_REPEATS:
            raise UsageError(f"give {name!r} at least {_FEWEST_REPEATS} values, to show its noise.")
        middle = median(values)
        self.measure(name, middle, unit=unit, kind=kind)
        if middle and math.isfinite(middle):
            # A median's standard error, from the median deviation of a normal spread.
            deviation = 1.4826 * median(abs(value - middle) for value in values)
            noise = 1.2533 * deviation / math.sqrt(len(values)) / abs(middle)
            self.measurements[str(name)].noise = round(noise, 4)


class _Copier:
    """Makes JSON's own types of a value, and stops as soon as that passes a limit."""

    def __init__(self, name: str, room: int) -> None:
        self._name = name
        self.room = room

    def copy(self, value: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            raise self._refusal(f"is nested over {_DEEPEST} deep, or holds itself")
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        elif not isinstance(value, Mapping | list | tuple):
            value = self._converted(value)
        self.room -= _CHARACTERS_PER_ITEM + (len(value) if isinstance(value, str) else 0)
        self._require(0)
        if isinstance(value, Mapping):
            return {str(self.copy(k, depth + 1)): self.copy(v, depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        return value

    def _converted(self, value: Any) -> Any:
        if isinstance(size := getattr(value, "size", None), int) and hasattr(value, "tolist"):
            self._require(size * _CHARACTERS_PER_ITEM)
        try:
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, int) and value.bit_length() > _WIDEST_INTEGER_BITS:
                return hex(value)
            plain = value is None or isinstance(value, str | int | float | list)
            return value if plain else str(value)
        except Exception as error:
            return f"<a {type(value).__name__} that raised {type(error).__name__} when shown>"

    def _require(self, characters: int) -> None:
        if characters > self.room:
            raise self._refusal(f"takes the test past {_MOST_CHARACTERS:,} characters")

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"the evidence {self._name!r} {why}. Record a summary of it.")


def _badness(measurement: Measurement) -> float:
    if measurement.value is None:
        return math.inf
    share = measurement.value / (measurement.limit or 1)
    return -share if measurement.kind == "rate" else share
