"""An engine's modules as they were recorded, and how each compares with the reference's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vhil.core.generation import Generation

Phase = Literal["prefill", "decode"]
Measure = Literal["error", "scale", "offset", "position"]
Image = NDArray[np.uint8]
"""[height, width, 3]."""


@dataclass(frozen=True)
class Recording:
    """One request's way through each module. Its files last as long as the engine."""

    generation: Generation
    dtype: str
    files: list[Path]
    """One a rank."""
    image: Image | None = None


@dataclass(frozen=True)
class ModuleError:
    module: str
    """As the checkpoint names it."""
    phase: Phase
    rank: int
    measure: Measure
    error: float
    """As a share of the size of the reference's values, as is `limit`."""
    limit: float
    position: int | None = None

    @property
    def is_over(self) -> bool:
        return not self.error <= self.limit


@dataclass(frozen=True)
class ModuleComparison:
    errors: list[ModuleError]
    """In the order of the forward pass."""
    unmatched: list[str]
    """Modules that were compared only as a part of what surrounds them."""
    unjudged: list[str]
    """Those for which router near-ties left no position in one of the phases."""
