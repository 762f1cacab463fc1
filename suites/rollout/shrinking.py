"""Cuts a failing scenario down, until no request, event or setting can go.

Hypothesis's own shrinker takes thousands of tries, and here each may need a new engine.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .scenario import Action, Scenario, without


def shrink(scenario: Scenario, fails: Callable[[Scenario], bool], seconds: float) -> Scenario:
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        for actions in _smaller(scenario.actions):
            if time.monotonic() > deadline:
                return scenario
            if (key := repr(actions)) not in tried:
                tried.add(key)
                if fails(candidate := replace(scenario, actions=actions)):
                    scenario = candidate
                    break
        else:
            return scenario


def _smaller(actions: list[Action]) -> Iterator[list[Action]]:
    size = len(actions)
    while size := size // 2:
        for start in reversed(range(0, len(actions), size)):
            yield actions[:start] + actions[start + size :]
    for place, (method, arguments) in enumerate(actions):
        for simpler in _simpler(method, arguments):
            yield [*actions[:place], (method, simpler), *actions[place + 1 :]]


def _simpler(method: str, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if method == "step" and arguments["count"] > 1:
        yield {"count": arguments["count"] // 2}
    if method != "add":
        return
    prompt, sampling = arguments["prompt"], arguments["sampling"]
    keys = list(sampling)
    for dropped in (keys, keys[len(keys) // 2 :], keys[: len(keys) // 2], *zip(keys)):
        if dropped:
            yield {**arguments, "sampling": without(sampling, *dropped)}
    for option in sorted(arguments.keys() - {"name", "prompt", "sampling"}):
        yield without(arguments, option)
    for length in (1, len(prompt) // 2):
        if 0 < length < len(prompt):
            yield {**arguments, "prompt": prompt[-length:]}
