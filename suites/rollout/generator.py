"""Draws scenarios with Hypothesis.

A scenario first draws which kinds of setting it uses at all, since vLLM takes other paths when
no request in a batch has, say, a penalty. Each request then takes some of those kinds.
"""

import contextlib
import random
import tempfile
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, TypeVar
from unittest import mock

import hypothesis
from hypothesis import strategies
from hypothesis.internal.conjecture import providers

from .configs import Config
from .prompts import common_text, draw_options, ending_whole
from .sampling_fields import ALPHABETS, KINDS, Draw, draw_sampling
from .scenario import Action, Scenario

T = TypeVar("T")

# Hypothesis favours small examples and near copies, so more are drawn than are played.
_DRAWN_FOR_EACH = 3
_PAUSE_MODES = ("keep", "keep", "wait", "abort")


def generate(config: Config, count: int, seed: int, crowded: bool = False) -> list[Scenario]:
    """Some scenarios are `crowded` anyway: they have many long answers at once."""
    drawn: list[Scenario] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_DRAWN_FOR_EACH * count + 8,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_scenarios(config, crowded))
    def keep(scenario: Scenario) -> None:
        drawn.append(scenario)

    with _fixed_by_the_seed():
        keep()
    chosen = _most_varied(drawn, count)
    return [scenario.reseeded(seed + index) for index, scenario in enumerate(chosen)]


@contextlib.contextmanager
def _fixed_by_the_seed() -> Iterator[None]:
    """Hypothesis would also draw from the numbers in whatever source files happen to be loaded."""
    with contextlib.ExitStack() as stack:
        if hasattr(providers, "_get_local_constants"):
            stack.enter_context(
                mock.patch.object(providers, "_get_local_constants", vars(providers)["Constants"])
            )
        home = stack.enter_context(tempfile.TemporaryDirectory())
        hypothesis.configuration.set_hypothesis_home_dir(home)
        stack.callback(hypothesis.configuration.set_hypothesis_home_dir, None)
        yield


def _most_varied(scenarios: list[Scenario], count: int) -> list[Scenario]:
    """One by one, those with the most pairs of traits that the earlier ones have seldom had."""
    pairs = {index: _pairs(scenario) for index, scenario in enumerate(scenarios)}
    worth = dict.fromkeys(set().union(*pairs.values()), 1 << 20)
    chosen: list[Scenario] = []
    while pairs and len(chosen) < count:
        best = max(pairs, key=lambda index: sum(map(worth.__getitem__, pairs[index])))
        chosen.append(scenarios[best])
        for pair in pairs.pop(best):
            worth[pair] //= 4
    return chosen


def _pairs(scenario: Scenario) -> set[tuple[str, str]]:
    events = {f"{m} {a.get('mode')}" for m, a in scenario.actions if m not in ("add", "step")}
    pairs = set()
    for request in scenario.requests:
        kind = request["sampling"].get("output_kind", "")
        pairs |= set(combinations(sorted({*request, *request["sampling"], kind, *events}), 2))
    return pairs


class _Draw(Draw):
    def __init__(self, draw: strategies.DrawFn) -> None:
        self._draw = draw

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[self._draw(strategies.integers(0, len(choices) - 1))]


@strategies.composite
def _scenarios(hypothesis_draw: strategies.DrawFn, config: Config, crowded: bool) -> Scenario:
    draw = _Draw(hypothesis_draw)
    crowded = crowded or draw.chance(
        35 if "small_cache" in config or "speculation" in config else 10
    )
    kinds = [kind for kind in KINDS if draw.chance(kind.percent_of_scenarios(config))]
    temperatures = draw.one_of([(0, 0.5, 1, 1.5), (0, 0.7, 1), (0.3, 0.7, 1, 1.3), (0.5, 1), (0,)])
    seeded_percent = draw.one_of([0, 0, 50, 100, 100])
    if seeded_percent == 100:
        temperatures = tuple(filter(None, temperatures)) or (1,)
    actions: list[Action] = []
    names: list[str] = []
    # Several ranks are slow, and add nothing to how requests meet.
    for _ in range(draw.one_of([2, 3, 4]) if config.devices == 1 else 2):
        for _ in range(draw.one_of([3, 4] if crowded else [1, 2, 3, 4])):
            alphabet = draw.one_of(ALPHABETS)
            earlier = [arguments for method, arguments in actions if method == "add"]
            request = _request(draw, config, earlier, alphabet, crowded)
            sampling = {"temperature": draw.one_of(temperatures)}
            if crowded:
                sampling |= {"max_tokens": draw.one_of([12, 16]), "ignore_eos": True}
                sampling |= {"prompt_logprobs": 0} if draw.chance(50) else {}
            if draw.chance(seeded_percent):
                sampling["seed"] = 0
            room = config.length - len(request["prompt"])
            request["sampling"] = draw_sampling(draw, config, kinds, sampling, alphabet, room)
            names.append(request["name"])
            actions.append(("add", request))
        actions.append(
            ("step", {"count": draw.one_of([1, 2, 3, 5, 8, 13, 21][: 4 if crowded else None])})
        )
        if draw.chance(60):
            actions += _event(draw, config, names)
    return Scenario(actions)


def _request(
    draw: Draw, config: Config, earlier: list[dict[str, Any]], alphabet: list[int], crowded: bool
) -> dict[str, Any]:
    names = [each["name"] for each in earlier]
    block, request = config.block_size, dict[str, Any](name=f"r{len(names)}")
    edge = draw.one_of([block, block, 2 * block, 3 * block, config.budget, 2 * config.budget])
    length = draw.one_of([edge + 1, edge, edge - 1, edge - 3, edge - 6, 1, 2, 5, 9, config.length])
    if crowded:
        # Each soon needs a new block.
        length = draw.one_of([block, block, 2 * block]) - draw.one_of([1, 2, 4])
    elif length >= config.length:
        length = config.length - draw.one_of([1, 2, 5, 30])
    if names and draw.chance(15):
        request["follows"], length = draw.one_of(names), draw.one_of([1, 3, block])
    # Prompts follow one of a few texts, and some leave it at about a block's edge.
    tokens = common_text(draw.one_of([0, 0, 1]), length)
    if draw.chance(70 if crowded else 40):
        fork = draw.one_of([0, block - 1, block, block + 1, 2 * block])
        tokens[fork : fork + 1] = [draw.one_of(range(4))] * (fork < length)
    if "speculation" in config and draw.chance(70):
        tail = random.Random(draw.one_of(range(8))).choices(alphabet, k=min(length, 8))
        tokens[-len(tail) :] = tail
    tokens = ending_whole(tokens)
    # A prompt that is asked again, perhaps of another adapter.
    if earlier and config.features >= {"lora", "prefix_caching"} and draw.chance(30):
        request.pop("follows", None)
        tokens = max((each["prompt"] for each in earlier[-3:]), key=len)
    request["prompt"] = tokens
    return request | draw_options(draw, config, crowded)


def _event(draw: Draw, config: Config, names: list[str]) -> list[Action]:
    method = draw.one_of(["abort", "abort", "abort", "pause", "sync", "sync", "sleep", "reset"])
    if method == "abort":
        return [("abort", {"name": draw.one_of(names[-4:]), "disconnect": draw.chance(30)})]
    if method == "reset":
        return [("reset_cache", {"running": draw.chance(60)})]
    arguments: dict[str, Any] = {"mode": draw.one_of(_PAUSE_MODES)}
    if method == "pause":
        arguments["clear_cache"] = draw.chance(50)
    if method == "sleep":
        # Level 2 discards adapters and the drafter too, and no call brings those back.
        arguments["level"] = draw.one_of(
            [1, 0] if config.features & {"lora", "eagle"} else [1, 2, 0]
        )
    # Or the next requests arrive while it is paused.
    return [(method, arguments), *[("resume", {})] * draw.chance(75)]
