"""Each field of `SamplingParams`: how it is drawn and which rule holds it, or why none does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .configs import Config
from .vocabulary import EOS, PAD, PIECES, SECOND_EOS, token_of

T = TypeVar("T")

RULE_FOR = {
    "distribution": (
        *("temperature", "top_k", "top_p", "min_p", "logit_bias", "allowed_token_ids"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words"),
        *("min_tokens", "structured_outputs"),
    ),
    "log-probabilities": ("logprobs", "prompt_logprobs", "logprob_token_ids", "flat_logprobs"),
    "stopping": ("max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection"),
    "text": (
        "detokenize",
        "skip_special_tokens",
        "spaces_between_special_tokens",
        "include_stop_str_in_output",
    ),
    "stream": ("n", "output_kind"),
    "repeatability": ("seed",),
    "prefix cache": ("skip_reading_prefix_cache",),
    # With no plugin, these must change nothing.
    "every rule": ("skip_clone", "extra_args"),
}
NO_RULE_BECAUSE = {
    "output_text_buffer_length": "vLLM sets it from `stop`",
    "thinking_token_budget": "it needs a reasoning parser, and a model with thinking tokens",
    "routed_experts_prompt_start": "it needs routed experts returned, which no engine here does",
}

# Few tokens, so that drafts are accepted and stop strings, bad words and repeats come up.
NEVER_BANNED = ord("C")
ALPHABETS = [
    [NEVER_BANNED, *map(token_of, pieces)]
    for pieces in (
        [b"A", b"B"],
        [b"a"],
        [b"a", b"b", b"ab", b"ba", b"abc"],
        [b"A", b"B", b" A", b"<eos>"],
        [b"a", b"b", b"<pad>", b"<eot>", b"<tool>"],
        [b"\xc3", b"\xa9", b"\xe4", b"\xbd", b"\xa0", b"\xe4\xbd", b"x\xe4", b"x\xc3"],
        [b"a", b"<pad>", b"<tool>", b"\xc3"],
    )
]
# Each grammar, and every text that it allows.
GRAMMARS: list[tuple[dict[str, Any], list[str]]] = [
    ({"choice": ["abc", "abab", "notes"]}, ["abc", "abab", "notes"]),
    (
        {"regex": "(ab|A){2,3}"},
        [x + y + z for x in ("ab", "A") for y in ("ab", "A") for z in ("ab", "A", "")],
    ),
    ({"regex": "C{6,12}[aé]"}, ["C" * count + last for count in range(6, 13) for last in "aé"]),
]


class Draw(ABC):
    @abstractmethod
    def one_of(self, choices: Sequence[T]) -> T: ...

    def chance(self, percent: int) -> bool:
        return self.one_of(range(100)) >= 100 - percent

    def some_of(self, choices: Sequence[T]) -> list[T]:
        return list(dict.fromkeys(self.one_of(choices) for _ in range(self.one_of([1, 2, 3]))))


@dataclass(frozen=True)
class Kind:
    field: str
    values: Sequence[Any] | Callable[[Draw, list[int]], Any]
    """A function is given the request's alphabet."""
    percent: int = 35
    percent_with_drafts: int | None = None
    percent_of_requests: int = 60
    """In a scenario that has it."""

    def percent_of_scenarios(self, config: Config) -> int:
        if "speculation" not in config or self.percent_with_drafts is None:
            return self.percent
        # What helps n-grams to be accepted hinders a drafter, which knows nothing of settings.
        most = self.percent if "eagle" in config else 100
        return min(self.percent_with_drafts, most)


def _stop_token_ids(draw: Draw, alphabet: list[int]) -> list[int]:
    often = [token for token in range(0, PAD, 9) if token != NEVER_BANNED]
    return draw.one_of([often, alphabet[-1:], [*often, alphabet[1]]])


def _stop_strings(draw: Draw, alphabet: list[int]) -> list[str]:
    """Some are spelt in the request's own alphabet, so that they come up, and span tokens."""
    letters = [PIECES[token].decode() for token in alphabet if PIECES[token].isalpha()]
    own = [letters[-1], letters[0] + letters[-1], letters[-1] + letters[0] + letters[-1]]
    return draw.some_of([*own, *own, "e", "t", "ab", "BA", "CCa", "é", "你"])


def _logit_bias(draw: Draw, alphabet: list[int]) -> dict[int, float]:
    tokens = draw.some_of([EOS, EOS, SECOND_EOS, *alphabet])
    return {token: draw.one_of([6.0, 8.0, 4.0, -8.0]) for token in tokens}


KINDS = [
    Kind("logprobs", [0, 1, 2, 5, 1, 3, 0, -1], 85, percent_of_requests=75),
    Kind("prompt_logprobs", [0, 1, 2, 0, 3, -1], 45, 60),
    Kind(
        "logprob_token_ids",
        lambda draw, _: draw.some_of(range(0, len(PIECES), 13)),
        18,
        percent_of_requests=35,
    ),
    Kind("flat_logprobs", [True]),
    Kind("output_kind", ["DELTA", "DELTA", "FINAL_ONLY"], 85, percent_of_requests=75),
    Kind("n", [2, 3, 4], 45),
    Kind("top_k", [1, 2, 5, 40, -1, len(PIECES), 2 * len(PIECES)], 45),
    Kind("top_p", [0.1, 0.5, 0.8, 0.95, 1e-9]),
    # vLLM refuses these two beside speculation.
    Kind("min_p", [0.02, 0.2, 0.7], 35, 0),
    Kind("logit_bias", _logit_bias, 40, 0),
    Kind("presence_penalty", [1.5, 0.5, -1.0], 25),
    Kind("frequency_penalty", [1.0, 0.3, -0.7], 25),
    Kind("repetition_penalty", [1.5, 1.1, 0.7], 25),
    Kind("allowed_token_ids", lambda _, alphabet: alphabet, 55, 85),
    Kind("bad_words", lambda draw, _: draw.some_of(["A", "B", "AB", "BA", "BB", "CA", "ABA"])),
    Kind("structured_outputs", [grammar for grammar, _ in GRAMMARS], 15, percent_of_requests=35),
    Kind("min_tokens", [1, 2, 3, 6, 10], 50),
    Kind("stop_token_ids", _stop_token_ids, 40),
    Kind("stop", _stop_strings, 55),
    Kind("include_stop_str_in_output", [True]),
    Kind("ignore_eos", [True]),
    Kind(
        "repetition_detection",
        [
            {"max_pattern_size": 2, "min_count": 3},
            {"max_pattern_size": 3, "min_pattern_size": 2, "min_count": 2},
        ],
        20,
    ),
    Kind("detokenize", [False], 20),
    Kind("skip_special_tokens", [False]),
    Kind("spaces_between_special_tokens", [False], 25),
    Kind("skip_reading_prefix_cache", [True], 10, percent_of_requests=35),
    Kind("skip_clone", [True], 20),
    Kind("extra_args", [{"rollout": 1}], 10, percent_of_requests=35),
]
_NOT_BESIDE_A_GRAMMAR = (
    *("allowed_token_ids", "bad_words", "min_tokens", "stop_token_ids", "ignore_eos"),
)


def draw_sampling(
    draw: Draw,
    config: Config,
    kinds: Sequence[Kind],
    given: dict[str, Any],
    alphabet: list[int],
    room: int,
) -> dict[str, Any]:
    """Settings that vLLM accepts, and that always leave some token to sample."""
    sampling = {"max_tokens": draw.one_of([12, 20, 7, 16, 3, 1, 2, 24]), **given}
    for kind in kinds:
        if draw.chance(kind.percent_of_requests):
            values = kind.values
            sampling[kind.field] = (
                values(draw, alphabet) if callable(values) else draw.one_of(values)
            )
    # Drawn apart, a stop string that is kept and that comes up would be rare.
    if "stop" in sampling and sampling["max_tokens"] in (12, 20, 24):
        sampling["include_stop_str_in_output"] = True
    # The whole vocabulary at each position is slow.
    if sampling.get("logprobs") == -1:
        sampling["max_tokens"] = min(sampling["max_tokens"], 3)
    if "min_tokens" in sampling:
        sampling["min_tokens"] = min(sampling["min_tokens"], sampling["max_tokens"])
    if room <= 30 and sampling.get("logprobs") != -1 and draw.chance(50):
        sampling["max_tokens"] = None
        sampling |= (
            {"min_tokens": min(sampling["min_tokens"], room)} if "min_tokens" in sampling else {}
        )
    unfit = [*_NOT_BESIDE_A_GRAMMAR] * ("structured_outputs" in sampling)
    unfit += ["n"] * (not sampling["temperature"])
    unfit += ["stop"] * ("detokenize" in sampling)
    unfit += ["logprobs"] * ("logprob_token_ids" in sampling)
    if sampling.get("prompt_logprobs") == -1 and config.length - room > 5:
        sampling["prompt_logprobs"] = 1
    return {name: value for name, value in sampling.items() if name not in unfit}
