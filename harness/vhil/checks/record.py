"""What a test shows for itself, whether it passes or fails."""

import json
import math
from typing import Any, Literal

from vhil.results.records import ErrorCurve, Measurement


class Record:
    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.measurements: dict[str, Measurement] = {}
        self.models: list[str] = []
        self.curve: ErrorCurve | None = None

    def evidence(self, **facts: Any) -> None:
        self.facts.update(json.loads(json.dumps(facts, default=_plain)))

    def measure(
        self,
        name: str,
        value: float,
        *,
        unit: str = "",
        kind: Literal["error", "memory", "time", "rate"] = "error",
        limit: float | None = None,
    ) -> None:
        """Of several measurements with one name, the worst against its limit is kept."""
        finite = float(value) if math.isfinite(value) else None
        new = Measurement(value=finite, unit=unit, kind=kind, limit=limit)
        self.measurements[name] = max(self.measurements.get(name, new), new, key=_badness)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _badness(measurement: Measurement) -> float:
    if measurement.value is None:
        return math.inf
    share = measurement.value / (measurement.limit or 1)
    return -share if measurement.kind == "rate" else share
