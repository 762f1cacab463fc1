"""A scenario: calls on `Traffic`, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

Action = tuple[str, dict[str, Any]]
"""A method's name and its arguments."""

# Far apart, since vLLM gives a group's members the seeds that follow their request's.
SEED_STEP = 100


@dataclass(frozen=True)
class Scenario:
    actions: list[Action]
    seed: int = 0
    """For the workers' own generators."""

    @property
    def requests(self) -> list[dict[str, Any]]:
        return [arguments for method, arguments in self.actions if method == "add"]

    def with_requests(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> "Scenario":
        actions = [(m, change(a) if m == "add" else a) for m, a in self.actions]
        return replace(self, actions=actions)

    def with_sampling(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> "Scenario":
        return self.with_requests(lambda r: {**r, "sampling": change(r["sampling"])})

    def reseeded(self, seed: int) -> "Scenario":
        """Each seeded request gets a seed that no request of any other scenario has."""
        seeds = iter(range(seed * SEED_STEP**2, (seed + 1) * SEED_STEP**2, SEED_STEP))
        fresh = self.with_sampling(lambda s: {**s, "seed": next(seeds)} if "seed" in s else s)
        return replace(fresh, seed=seed)


def without(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
