"""The trajectory that the chat template, the loop's settings and the policy imply."""

import operator
import re
from collections import Counter
from itertools import takewhile
from typing import Any

from vhil import Mismatch

from .conversations import Call, Conversation
from .policy import Policy, experts_of, logprobs_of
from .trajectory import Trajectory

_TOOLS = [{"function": {"name": name}} for name in ("count", "fail")]
# Stands for words of verl's own.
_ANY = "\0"
_SAID = "\1"


class Expectation:
    def __init__(self, policy: Policy, config: Any) -> None:
        self._policy, self._rollout = policy, config.actor_rollout_ref.rollout
        self._loop = self._rollout.multi_turn
        self._options = dict(config.data.apply_chat_template_kwargs)
        self._options["tools"] = _TOOLS if self._loop.enable else None
        self.seen = Counter[str]()

    def check(self, got: Trajectory, conversation: Conversation) -> None:
        policy, budget = self._policy, self._rollout.response_length
        whole = policy.encode(self._rendered(conversation.messages))
        prompt = whole[-self._rollout.prompt_length :]
        self.seen["prompts_cut"] += prompt != whole
        self._same("the prompt", got.prompt, prompt)
        response: list[int] = []
        mask: list[int] = []
        turns, rewards = 1, []
        for number, turn in enumerate(conversation.turns, start=1):
            said = policy.tokens_of(turn)
            response, mask, turns = response + said, mask + [1] * len(said), turns + 1
            limits = self._loop.max_assistant_turns, (self._loop.max_user_turns or -1) + 1
            if len(response) >= budget or number in limits or not turn.calls:
                break
            calls = turn.calls[: self._loop.max_parallel_calls]
            rewards += [call.arguments.get("start", 0) for call in calls]
            between = self._between(calls)
            # Where the model opens the next turn itself, that token is the template's.
            kept = len(response) - (not policy.template.end)
            added = self._as_worded(between, got, kept)
            if kept + len(added) >= budget:
                self.seen["tool_turns_that_did_not_fit"] += 1
                break
            response, mask = response[:kept] + added, mask[:kept] + [0] * len(added)
            turns += 1
            self.seen.update(tool_turns=1, parallel_calls=len(calls) > 1)
        self.seen.update(trajectories=1, responses_cut=len(response) > budget)
        self._same("the response", got.response, response[:budget])
        self._check_numbers(got, mask[:budget])
        _require("turns", "num_turns is", got.turns, turns)
        _require("rewards", "tool_rewards is", list(got.extra["tool_rewards"]), rewards)

    def _check_numbers(self, got: Trajectory, mask: list[int]) -> None:
        _require("mask", "response_mask is", got.mask, mask)
        whole, start = got.prompt + got.response, len(got.prompt)
        logprobs = [each * own for each, own in zip(logprobs_of(whole, start), mask, strict=True)]
        wanted = logprobs if self._rollout.calculate_log_probs else None
        _require("log-probabilities", "rollout_log_probs is", got.logprobs, wanted)
        routed = None if got.routed_experts is None else got.routed_experts[:-1].tolist()
        replays = self._rollout.enable_rollout_routing_replay
        wanted = experts_of(whole[:-1]).tolist() if replays else None
        _require("routed experts", "routed_experts is", routed, wanted)

    def _between(self, calls: list[Call]) -> str:
        """What the template has from the end of the policy's words to the start of its next."""
        messages = [{"role": "user", "content": ""}, {"role": "assistant", "content": _SAID}]
        messages += [{"role": "tool", "content": self._reply(call)} for call in calls]
        text, template = self._rendered(messages).partition(_SAID)[2], self._policy.template
        return text.removeprefix(template.stop) if template.end else text

    def _reply(self, call: Call) -> str:
        if call.name != "count":
            self.seen["bad_calls"] += 1
            return f"{_ANY}{call.arguments.get('reason', call.name)}{_ANY}"
        text = " ".join(map(str, range(call.arguments["start"], call.arguments["stop"])))
        if len(text) <= (most := self._loop.max_tool_response_length):
            return text
        self.seen["replies_cut"] += 1
        return {
            "left": f"{_ANY}...{text[-most:]}",
            "right": f"{text[:most]}...{_ANY}",
            "middle": f"{text[: most // 2]}...{_ANY}...{text[-(most // 2) :]}",
        }[self._loop.tool_response_truncate_side]

    def _as_worded(self, text: str, got: Trajectory, start: int) -> list[int]:
        if _ANY in text:
            length = len([*takewhile(lambda own: not own, got.mask[start:])])
            theirs = self._policy.tokenizer.decode(got.response[start : start + length])
            if re.fullmatch("[^<>]*".join(map(re.escape, text.split(_ANY))), theirs):
                text = theirs
        return self._policy.encode(text.replace(_ANY, "…"))

    def _rendered(self, messages: list[dict[str, Any]]) -> str:
        render = self._policy.tokenizer.apply_chat_template
        return str(render(messages, add_generation_prompt=True, tokenize=False, **self._options))

    def _same(self, what: str, got: list[int], expected: list[int]) -> None:
        if got != expected:
            at = _alike(got, expected)
            before, theirs, ours = map(
                self._policy.tokenizer.decode,
                (got[max(at - 1, 0) : at], got[at : at + 6], expected[at : at + 6]),
            )
            raise Mismatch(
                f"tokens: after {before!r}, {what} has {theirs!r}, not {ours!r}, "
                f"at {at} of {len(got)} tokens"
            )


def _require(rule: str, what: str, got: Any, expected: Any) -> None:
    if got != expected:
        if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
            at = _alike(got, expected)
            got, expected = f"{got[at]} at {at}", expected[at]
        raise Mismatch(f"{rule}: {what} {str(got)[:80]}, not {str(expected)[:80]}")


def _alike(one: list[Any], other: list[Any]) -> int:
    """For how long."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
