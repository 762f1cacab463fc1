"""Scenarios of many short requests, each about one part of the engine.

A step costs the same whatever it holds, so these reach in a few steps the rare meetings of
settings that a mixed scenario would need thousands for.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .configs import ADAPTERS, Config
from .prompts import common_text, draw_options, ending_whole
from .sampling_fields import ALPHABETS, KINDS, Draw, Kind, draw_sampling
from .scenario import Action, Scenario
from .vocabulary import decode

T = TypeVar("T")

# By field, the percentage of requests that have it.
_OF_TEXT = {
    **{"stop": 70, "include_stop_str_in_output": 35, "min_tokens": 55, "ignore_eos": 60},
    **{"skip_special_tokens": 50, "spaces_between_special_tokens": 65, "output_kind": 65},
    **{"logprobs": 50, "prompt_logprobs": 30, "flat_logprobs": 40, "n": 10},
    **{"bad_words": 25, "repetition_detection": 20, "stop_token_ids": 15},
}
_OF_THE_SAMPLER = {
    **dict.fromkeys(("top_k", "top_p", "min_p", "logit_bias", "bad_words", "min_tokens"), 45),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), 30),
    **{"allowed_token_ids": 45, "stop_token_ids": 20, "structured_outputs": 10, "n": 15},
}


def _text(draw: Draw, config: Config) -> list[Action]:
    """Answers in a few tokens, so that stops, limits and split characters fall on one another."""
    kinds = _kinds(config, _OF_TEXT, stop=_stop_in, min_tokens=[1, 2, 2, 3, 3, 4])
    actions: list[Action] = []
    for index in range(28):
        alphabet = draw.one_of(ALPHABETS)
        given = {"temperature": 1.5, "max_tokens": draw.one_of([5, 9])}
        sampling = _settings(draw, config, kinds, given | {"allowed_token_ids": alphabet}, alphabet)
        actions.append(_add(draw, config, index, _spelt_in(draw, alphabet), sampling))
    for _ in range(3):
        actions += [("step", {"count": 3}), _abort(draw, range(28))]
    return actions


def _stops(draw: Draw, config: Config) -> list[Action]:
    """One letter repeats, and so is drafted, until another ends the answer amid a step."""
    kinds, actions = _kinds(config, {"output_kind": 50, "logprobs": 50}), list[Action]()
    for index in range(32):
        letter, last = draw.one_of(b"abcdefghijklm"), draw.one_of(b"nopqrstuvwxyz")
        string = {"stop": [chr(last)], "min_tokens": draw.one_of([0, 0, 2, 3])}
        given = {"temperature": 2, "max_tokens": 7, "allowed_token_ids": [letter, last]}
        sampling = given | (string if index % 2 else {"stop_token_ids": [last]})
        sampling = _settings(draw, config, kinds, sampling, [letter, last])
        actions.append(_add(draw, config, index, [letter] * 5, sampling))
    return actions


def _turnover(draw: Draw, config: Config, seeded: bool = False) -> list[Action]:
    """Requests come and go at each step, and so take over and move among the batch's rows."""
    some = {name: percent for name, percent in _OF_THE_SAMPLER.items() if draw.chance(75)}
    # N-grams are drafted only where tokens repeat.
    some |= {"allowed_token_ids": 90} if "speculation" in config and "eagle" not in config else {}
    kinds, actions = _kinds(config, some | {"logprobs": 85}), list[Action]()
    for index in range(10 if config.devices > 1 else 18):
        alphabet = draw.one_of(ALPHABETS)
        given = {"temperature": draw.one_of([0.7, 1, 1.3, 0.5 if seeded else 0])}
        given |= {"max_tokens": draw.one_of([1, 2, 3, 5, 8, 11]), **({"seed": 0} if seeded else {})}
        sampling = _settings(draw, config, kinds, given, alphabet)
        actions.append(_add(draw, config, index, _spelt_in(draw, alphabet), sampling))
        if draw.chance(45):
            actions.append(("step", {"count": draw.one_of([1, 1, 2])}))
        if draw.chance(12):
            actions.append(_abort(draw, range(index + 1)[-4:]))
    return actions


def _prefixes(draw: Draw, config: Config) -> list[Action]:
    """Long prompts that part at the edges of blocks, so that hits and evictions follow fast."""
    block, actions, prompts = config.block_size, list[Action](), [list[int]()]
    for index in range(8 if config.devices > 1 else 16):
        length = draw.one_of([1, 2, 2, 3, 3, 4]) * block + draw.one_of(
            [-2, 0, 1, 2, block // 2 + 1]
        )
        earlier = draw.one_of([prompts[-1], prompts[-1], *prompts[-3:]])
        tokens = (earlier + common_text(0, length)[len(earlier) :])[:length]
        fork = draw.one_of([0, 1, 2, 2, 3]) * block + draw.one_of([-1, 0, 0, 1, block // 2])
        if 0 <= fork < length and draw.chance(45):
            tokens[fork] = index
        prompts.append(tokens)
        sampling = {"temperature": 0, "logprobs": 1, "max_tokens": draw.one_of([1, 1, 2, 4])}
        method, request = _add(draw, config, index, tokens, sampling)
        # With every adapter, few prompts would meet one of their own.
        actions.append((method, request | {"adapter": index % 2} if "lora" in config else request))
        if draw.chance(60):
            actions.append(
                ("step", {"count": draw.one_of([1, 2, 3]) * (1 + ("chunked" in config))})
            )
    return actions


def _adapters(draw: Draw, config: Config) -> list[Action]:
    """Adapters are added and removed, as a trainer does, while requests use them."""
    actions: list[Action] = []
    for index in range(10):
        sampling = {"temperature": 0, "logprobs": 1, "max_tokens": draw.one_of([2, 4, 6])}
        actions.append(_add(draw, config, index, _spelt_in(draw, ALPHABETS[0]), sampling))
        for _ in range(2 * ("lora" in config)):
            call = {"index": draw.one_of(range(len(ADAPTERS))), "loaded": draw.chance(60)}
            actions += [("step", {"count": 1}), ("set_adapter", call)]
    return actions


THEMES: dict[str, Callable[[Draw, Config], list[Action]]] = {
    "text": _text,
    "stops": _stops,
    "turnover": _turnover,
    "seeds": partial(_turnover, seeded=True),
    "prefixes": _prefixes,
    "adapters": _adapters,
}


THEME_FOR = {
    **dict.fromkeys(("cache_hits", "prefixes_of_another_adapter"), "prefixes"),
    **dict.fromkeys(("stop_tokens_behind_drafts", "stop_strings_behind_drafts"), "stops"),
}
"""By what a test must see happen, the theme that soonest leads to it."""


def generate_theme(config: Config, theme: str, seed: int) -> Scenario:
    return Scenario(THEMES[theme](_RandomDraw(seed), config)).reseeded(seed)


class _RandomDraw(Draw):
    """A theme takes a thousand choices, and Hypothesis would begin with the simplest of each."""

    def __init__(self, seed: int) -> None:
        self._choices = random.Random(seed)

    def one_of(self, choices: Sequence[T]) -> T:
        return self._choices.choice(choices)


def _kinds(config: Config, percents: dict[str, int], **values: Any) -> list[Kind]:
    return [
        replace(
            kind,
            percent_of_requests=percents[kind.field],
            values=values.get(kind.field, kind.values),
        )
        for kind in KINDS
        if kind.field in percents and kind.percent_of_scenarios(config)
    ]


def _stop_in(draw: Draw, alphabet: list[int]) -> list[str]:
    """A part of what two of these tokens spell, which may begin or end inside either."""
    text = decode([draw.one_of(alphabet), draw.one_of(alphabet)], skip_special=False)
    text = text.replace("\ufffd", "") or "é"
    start = draw.one_of(range(len(text)))
    return [text[start : start + draw.one_of([1, 1, 2, 4])]]


def _abort(draw: Draw, indices: range) -> Action:
    return "abort", {"name": f"r{draw.one_of(indices)}", "disconnect": draw.chance(50)}


def _spelt_in(draw: Draw, alphabet: list[int]) -> list[int]:
    return [draw.one_of(alphabet) for _ in range(draw.one_of([1, 3, 5, 5]))]


def _settings(
    draw: Draw, config: Config, kinds: list[Kind], given: dict[str, Any], alphabet: list[int]
) -> dict[str, Any]:
    return draw_sampling(draw, config, kinds, given, alphabet, room=config.length - 5)


def _add(
    draw: Draw, config: Config, index: int, prompt: list[int], sampling: dict[str, Any]
) -> Action:
    request = {"name": f"r{index}", "prompt": ending_whole(prompt), "sampling": sampling}
    return "add", request | draw_options(draw, config)
