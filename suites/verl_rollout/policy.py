"""A policy that says what its script says, with numbers that depend on all that came before."""

import zlib
from collections import Counter
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from vhil import Mismatch

from .conversations import Conversation, Turn
from .scripted import Reply, Request
from .templates import Template

_TAGS = "<tool_call>", "</tool_call>"


def logprobs_of(tokens: list[int], first: int) -> list[float]:
    """From that place on, and exact in float32."""
    sums = accumulate(tokens, lambda so_far, token: zlib.crc32(b"%d," % token, so_far), initial=0)
    return [-(1 + each % 4096) / 512 for each in sums][first + 1 :]


def experts_of(tokens: list[int]) -> Any:
    """A row for each token, of two layers with two experts each. Some do not fit in a byte."""
    rows = np.arange(len(tokens)) * 7 + np.array(tokens, dtype=np.int64)
    return (1 + (rows[:, None, None] + [[0, 1], [2, 3]]) % 300).astype(np.int32)


class Policy:
    def __init__(
        self, tokenizer: Any, template: Template, conversations: list[Conversation], config: Any
    ) -> None:
        self.tokenizer, self.template, self.seen = tokenizer, template, Counter[str]()
        self.faults: list[Mismatch] = []
        """Raised here, verl would only log them."""
        self._conversations, self._budget = (
            conversations,
            config.actor_rollout_ref.rollout.response_length,
        )
        self._aborted_unheard: set[tuple[int, ...]] = set()
        self._piece = cache(self.encode)
        preamble = config.data.apply_chat_template_kwargs.preamble
        self._header = self.encode(template.start.format("assistant") + preamble)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def tokens_of(self, turn: Turn) -> list[int]:
        """A character at a time, which is not how the tokenizer would split the text again."""
        text = turn.text
        for place, tag in enumerate(_TAGS):
            text = text.replace(tag, chr(place))
        pieces = [_TAGS[ord(each)] if ord(each) < len(_TAGS) else each for each in text]
        return [token for piece in (*pieces, self.template.stop) for token in self._piece(piece)]

    def __call__(self, request: Request) -> Reply:
        prompt = request.prompt
        turn, said = self._place(prompt)
        room = request.sampling.max_tokens
        if said + room > self._budget:
            self.faults.append(
                Mismatch(
                    f"budget: a turn that had {said} tokens was allowed {room} more, "
                    f"and response_length is {self._budget}"
                )
            )
        rest = self.tokens_of(turn)[said:]
        tokens, reason = rest[:room], "stop" if len(rest) <= room else "length"
        unheard = tuple(prompt) not in self._aborted_unheard
        for after in (each - said for each in turn.aborts):
            if 0 < after < len(tokens) or (after == said == 0 and unheard):
                self._aborted_unheard.add(tuple(prompt))
                tokens, reason = tokens[:after], "abort"
                break
        self.seen[f"ended_by_{reason}"] += 1
        whole = prompt + tokens
        logprobs = logprobs_of(whole, len(prompt))
        # The last token has been through no router.
        return Reply(tokens, logprobs, experts_of(whole[:-1]) if tokens else None, reason)

    def _place(self, prompt: list[int]) -> tuple[Turn, int]:
        """Which turn this is, and how many of its tokens have been said."""
        text, size = self.tokenizer.decode(prompt), len(self._header)
        conversation = next((each for each in self._conversations if each.mark in text), None)
        starts = [at + size for at in range(len(prompt)) if prompt[at : at + size] == self._header]
        if not (conversation and 0 < len(starts) <= len(conversation.turns)):
            self.faults.append(Mismatch(f"tokens: the engine was asked to go on from {text!r}"))
            return Turn("", [], []), 0
        return conversation.turns[len(starts) - 1], len(prompt) - starts[-1]
