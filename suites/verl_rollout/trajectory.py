"""One rollout, as verl's trainer gets it."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Trajectory:
    """With no padding."""

    prompt: list[int]
    response: list[int]
    mask: list[int]
    logprobs: list[float] | None
    routed_experts: Any
    turns: int
    extra: dict[str, Any]
