"""What an engine produced, and what the reference expects of the same tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Prompt = Sequence[int]

# Ordinary tokens in the tiny vocabulary and in any real one.
_PROMPT_TOKENS = range(16, 496)


def prompts(count: int, length: int = 24, seed: int = 0) -> list[list[int]]:
    """Different prompts of token ids, each a little longer than the last."""
    generator = np.random.default_rng([seed, length])
    return [
        [int(token) for token in generator.choice(_PROMPT_TOKENS, length + index)]
        for index in range(count)
    ]


@dataclass(frozen=True)
class Generation:
    """A greedy answer to one prompt."""

    prompt: list[int]
    tokens: list[int]
    top_ids: NDArray[np.int64]
    """[position, rank]: the likeliest tokens, with the sampled one first."""
    logprobs: NDArray[np.float64]
    """Those of `top_ids`."""
    asked: int
    """How many tokens there should be."""
    cached_tokens: int = 0
    rank: int | None = None

    @classmethod
    def from_logprobs(
        cls,
        prompt: list[int],
        tokens: list[int],
        rows: Sequence[Mapping[int, float]],
        asked: int,
        cached_tokens: int = 0,
        rank: int | None = None,
    ) -> "Generation":
        """`rows` has each position's log-probabilities, by token."""
        width = min(map(len, rows), default=0)
        tops = [
            sorted(row.items(), key=lambda item: item[0] != token)[:width]
            for token, row in zip(tokens, rows, strict=False)
        ]
        top_ids = np.array([[token for token, _ in row] for row in tops], dtype=np.int64)
        logprobs = np.array([[value for _, value in row] for row in tops])
        return cls(prompt, tokens, top_ids, logprobs, asked, cached_tokens, rank)


@dataclass(frozen=True)
class Completion:
    """One answer to a request with any settings."""

    prompt: list[int]
    tokens: list[int]
    text: str
    logprobs: list[dict[int, float]]
    """By position and token. Empty unless they were asked for, as is `prompt_logprobs`."""
    prompt_logprobs: list[dict[int, float]]
    finish_reason: str | None
    stop_reason: int | str | None
    cached_tokens: int


@dataclass(frozen=True)
class Logits:
    """The reference's, for one sequence."""

    values: NDArray[np.float32]
    """[position, token], for the token that follows each position."""
    limits: NDArray[np.float64]
    """By position, how far an engine's may differ. NaN where a router near-tie decides."""
    noise: float
    """The root-mean-square rounding error that the limits are drawn from."""


@dataclass(frozen=True)
class Expectation:
    logprobs: NDArray[np.float64]
    """The reference's, for the generation's `top_ids`."""
    best: NDArray[np.float64]
    """By position, the reference's highest log-probability."""
    rounding: NDArray[np.float64]
    """As `logprobs`: how far the target's dtype moves the reference, with its routing held."""
    tie_shift: NDArray[np.float64]
    """By position, how far the reference moves if each router near-tie goes the other way."""
