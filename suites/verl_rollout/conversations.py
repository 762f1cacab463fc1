"""Draws the agent loop's settings, and what a policy says in each turn."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_WORDS = ["the", "sum", "is", "not", "0", "\n", " ", "é", "你"]
ROOMY = 2000
"""A `response_length` that nothing reaches."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    text: str
    calls: list[Call]
    """Those in `text` that can be read."""
    aborts: list[int]
    """After how many tokens the engine aborts it."""


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    mark: str
    """Ends the prompt, and tells the policy which conversation it is in."""
    turns: list[Turn]


def draw_settings(draw: random.Random, number: int, tools: bool) -> dict[str, Any]:
    """Each value comes up within four numbers in a row."""
    turn: dict[str, list[Any]] = {
        "max_assistant_turns": [None, 3, None, 2],
        "max_user_turns": [None, None, 1, None],
        "max_parallel_calls": [2, 1, 3, 2],
        "max_tool_response_length": [12, 256, 15, 9],
        "tool_response_truncate_side": ["left", "middle", "right", "middle"],
    }
    settings = {
        "rollout.prompt_length": draw.choice([64, 96, 160]),
        "rollout.response_length": [ROOMY, 210, ROOMY, 150][number % 4] if tools else 24,
        "rollout.calculate_log_probs": number % 5 != 4,
        "rollout.enable_rollout_routing_replay": number % 3 != 2,
        "rollout.n": draw.choice([1, 2]),
        "rollout.agent.num_workers": draw.choice([1, 2]),
        "+data.apply_chat_template_kwargs.preamble": draw.choice(["", "<think></think>"]),
    }
    if tools:
        settings |= {
            f"rollout.multi_turn.{name}": each[(number + number // 4 * (len(name) % 3)) % 4]
            for name, each in turn.items()
        }
        settings["rollout.multi_turn.enable"] = True
        settings["rollout.multi_turn.function_tool_path"] = str(Path(__file__).parent / "tools.py")
        settings["rollout.agent.default_agent_loop"] = "tool_agent"
    return settings


def draw_conversation(
    draw: random.Random, index: int, tools: bool, aborting: bool, roomy: bool
) -> Conversation:
    mark = f"#{index}#"
    messages = [{"role": "system", "content": _text(draw, 3)}] * draw.choice([0, 1])
    messages += [{"role": "user", "content": _text(draw, draw.choice([1, 5, 70])) + mark}]
    turns = []
    for left in reversed(range(draw.choice([1, 2, 3, 4]) if tools else 1)):
        text = _text(draw, draw.choice([0, 2, 6] if tools else [0, 3, 8, 30]))
        calls = [_call(draw, roomy) for _ in range(draw.choice([1, 1, 2, 3]) if left else 0)]
        for call in calls:
            text += f"<tool_call>{json.dumps(vars(call), separators=(',', ':'))}</tool_call>"
        if tools and draw.random() < 0.2:
            text += '<tool_call>{"name":</tool_call>'
        aborts = sorted(draw.sample(range(14), draw.choice([0, 1, 2]))) if aborting else []
        turns.append(Turn(text, calls, aborts))
    return Conversation(messages, mark, turns)


def _call(draw: random.Random, roomy: bool) -> Call:
    # verl words the reply to a bad call, so only verl knows whether that fits.
    if roomy and draw.random() < 0.25:
        return draw.choice([Call("fail", {"reason": "no way"}), Call("absent", {})])
    start = draw.randrange(9)
    return Call("count", {"start": start, "stop": start + draw.choice([0, 2, 4, 12][: 3 + roomy])})


def _text(draw: random.Random, words: int) -> str:
    return "".join(draw.choices(_WORDS, k=words))
