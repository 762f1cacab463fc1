"""Measures one module's error, and draws its limits from that module's own rounding noise."""

from dataclasses import dataclass
from typing import Any

import torch

from vhil.core.module_comparison import Measure

# In rounding errors of the reference; docs/architectures.md has the measurements.
_NOISE_MULTIPLE = 2
_ONE_POSITION_MULTIPLE = 3
# In steps of the dtype. A rounded constant moves every value by up to half a step. A kernel that
# truncates its result, as the CPU's do, shrinks it by 0.36 of one, and attention has three.
_ROUNDED_CONSTANT, _TRUNCATION = 0.65, 1.4
# In float32, a kernel's approximate exponential or square root is not lost in the rounding.
_SLACK = {"float32": 25}
_STANDARD_ERRORS = 6
_CLEAR_SHARE = 4


@dataclass(frozen=True)
class Reading:
    measure: Measure
    error: float
    limit: float
    position: int | None = None


class Errors:
    """Rows are positions. Each is taken relative to its own size, so that none outweighs others."""

    def __init__(self, engine: Any, exact: Any, rounded: Any, judged: Any, dtype: str) -> None:
        errors = torch.where(engine == exact, 0, engine - exact)
        # No near-tie explains a value that is not finite.
        judged = judged | ~errors.isfinite().all(dim=1)
        exact, rounded = exact.nan_to_num(0, 0, 0), rounded.nan_to_num(0, 0, 0)
        size = _rms(exact, 1)
        size = size.clamp(min=max(float(size.median()) / 4, 1e-30))[:, None]
        self._exact, self._size, self._judged = exact / size, size, judged
        self.errors = (errors / size).nan_to_num(1e15, 1e15, 1e15).clamp(-1e15, 1e15)
        self._noise = (rounded - exact) / size
        self._slack = _SLACK.get(dtype, 1)
        self._step = torch.finfo(getattr(torch, dtype)).eps

    def readings(self, rows: Any) -> list[Reading]:
        if not (rows := rows & self._judged).any():
            return []
        exact, noise = self._exact[rows], self._noise[rows]
        scale = float(_scales(self.errors[rows], exact).mean())
        rest = self.errors[rows] - scale * exact
        # A value that is only copied has still been rounded, at most twice.
        typical = max(float(_rms(noise)), float(_rms(self._noise[self._judged])), self._step / 3)

        constant = (_TRUNCATION if scale < 0 else _ROUNDED_CONSTANT) * self._step * self._slack
        scales = _scales(self._noise[self._judged], self._exact[self._judged])
        chance = _STANDARD_ERRORS * float(_rms(scales - scales.mean())) / len(exact) ** 0.5
        scale_limit = constant + abs(float(_scales(noise, exact).mean())) + chance

        multiple = _NOISE_MULTIPLE * self._slack
        # Where rows are alike, so are their rounding errors, and these do not average out.
        alike = self._step / 3 * float(_rms(exact.mean(0)))
        offset_noise = 2 * max(float(_rms(noise.mean(0))), typical / len(exact) ** 0.5) + alike

        by_position = _rms(rest, 1)
        limits = _ONE_POSITION_MULTIPLE * multiple * _rms(noise, 1).clamp(min=typical)
        at = int((by_position / limits).argmax())
        return [
            Reading("scale", abs(scale), scale_limit),
            Reading("error", float(_rms(rest)), multiple * typical),
            Reading("offset", float(_rms(rest.mean(0))), multiple * offset_noise),
            Reading("position", float(by_position[at]), float(limits[at]), int(rows.nonzero()[at])),
        ]

    def ranks_behind(self, rows: Any, shares: list[Any]) -> list[int]:
        """After an all-reduce every rank has the error, which follows the share that brought it."""
        rows = rows & self._judged
        columns = torch.stack([(share / self._size)[rows].flatten() for share in shares], 1)
        if broken := [rank for rank, each in enumerate(columns.T) if not each.isfinite().all()]:
            return broken
        errors = self.errors[rows].flatten()
        weights = torch.linalg.lstsq(columns.double(), errors.double()[:, None]).solution[:, 0]
        clarity = weights.abs() * columns.norm(dim=0) / _rms(errors)
        least = max(_STANDARD_ERRORS, float(clarity.max()) / _CLEAR_SHARE)
        return [rank for rank, each in enumerate(clarity) if each > least]


def _rms(values: Any, axis: int | None = None) -> Any:
    return values.square().mean(axis).sqrt()


def _scales(errors: Any, exact: Any) -> Any:
    return (errors * exact).sum(1) / exact.square().sum(1).clamp(min=1e-30)
