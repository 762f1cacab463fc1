"""What a request has besides its sampling settings."""

import random
from typing import Any

from .configs import ADAPTERS, Config
from .sampling_fields import NEVER_BANNED, Draw
from .vocabulary import PAD, PIECES, SPECIAL_IDS, SPLIT_CHARACTERS


def common_text(seed: int, length: int) -> list[int]:
    """Random tokens, and among them characters that take several."""
    choices, tokens = random.Random(seed), list[int]()
    while len(tokens) < length:
        for character in choices.sample(SPLIT_CHARACTERS, len(SPLIT_CHARACTERS)):
            tokens += choices.choices(range(PAD), k=4) + character
    return tokens[:length]


def ending_whole(tokens: list[int]) -> list[int]:
    """The answer's text would otherwise depend on a character that the prompt leaves unfinished."""
    *start, last = tokens
    return [*start, NEVER_BANNED if PIECES[last][-1] >= 128 or last in SPECIAL_IDS else last]


def draw_options(draw: Draw, config: Config, crowded: bool = False) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "lora" in config and draw.chance(75):
        options["adapter"] = draw.one_of(range(len(ADAPTERS)))
    if "prefix_caching" in config and draw.chance(15):
        options["salt"] = draw.one_of(["one", "two"])
    if "priority" in config:
        options["priority"] = draw.one_of([0, 1, 2])
    if "dp" in config and draw.chance(85 if crowded else 50):
        options["rank"] = draw.one_of([0, 0, 0, 1] if crowded else [0, 1])
    if draw.chance(25):
        options["slow"] = True
    return options
