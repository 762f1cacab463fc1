"""What a training run is asked to do, and what it did. Plain data, for the pytest process too."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Plan:
    model: Path
    engine: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the rollout's vLLM engine."""
    sleep: bool = False
    """The rollout sleeps during each update."""
    tool: bool = False
    """Each rollout calls a tool, and carries on after its reply."""
    steps: int = 3
    prompts_per_step: int = 4
    group_size: int = 4
    response_tokens: int = 32
    learning_rate: float = 1e-3
    """Large enough that one missed update shows; at 3e-3 a tiny policy collapses in four steps."""


@dataclass(frozen=True)
class Rollout:
    prompt: str
    response: str
    reward: float


@dataclass(frozen=True)
class Update:
    """How one step changed the trainer's checkpoint."""

    unmoved: list[str]
    """Names of the parameters that kept their values."""
    stale_gap: float
    """Roughly the gap that the next step would show if the rollout kept the older weights."""


@dataclass(frozen=True)
class Step:
    number: int
    metrics: dict[str, Any]
    """As verl's file logger wrote them, with None for a number that is not finite."""
    rollouts: list[Rollout]
    update: Update


@dataclass(frozen=True)
class Run:
    plan: Plan
    steps: list[Step]
    events: list[dict[str, Any]]
    """What the engine and the tool were seen to do, in order. Each has a `kind`."""
    model_runner: str | None = None

    def seen(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["kind"] == kind]
