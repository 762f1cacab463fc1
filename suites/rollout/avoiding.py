"""Ways to keep something out of a scenario or an engine, and to see whether it is there."""

from collections.abc import Callable
from dataclasses import replace

from .configs import Config
from .scenario import Action, Scenario, without

Fit = Callable[[Config], Config]


def less(features: str, where: Callable[[Config], bool]) -> Fit:
    """An engine that has all of these loses them."""
    names = {*features.split()}
    return lambda c: (
        replace(c, features=c.features - names) if c.features >= names and where(c) else c
    )


def has_field(scenario: Scenario, field: str) -> bool:
    return any(field in request["sampling"] for request in scenario.requests)


def dropping(scenario: Scenario, *fields: str) -> Scenario:
    return scenario.with_sampling(lambda sampling: without(sampling, *fields))


def overlooking(scenario: Scenario, fault: str) -> Scenario:
    action: Action = "overlook", {"fault": fault}
    return replace(scenario, actions=scenario.actions + [action] * (action not in scenario.actions))


def without_reloads(scenario: Scenario) -> Scenario:
    actions = [
        (
            "pause" if method == "sync" else method,
            {**each, "level": 1} if each.get("level") == 2 else each,
        )
        for method, each in scenario.actions
    ]
    return replace(scenario, actions=actions)


def resets_ahead(config: Config, scenario: Scenario) -> bool:
    return "async" in config and any(each.get("running") for _, each in scenario.actions)


def abortable(scenario: Scenario) -> set[str]:
    """The requests that an event may abort."""
    added, aborted = set(), set()
    for method, arguments in scenario.actions:
        if method == "add":
            added.add(arguments["name"])
        elif method == "abort" and not arguments.get("disconnect"):
            aborted.add(arguments["name"])
        elif arguments.get("mode") == "abort":
            aborted |= added
    return aborted
