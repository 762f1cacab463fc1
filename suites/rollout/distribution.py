"""What a request's settings make of the reference's logits at one position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .sampling_fields import GRAMMARS
from .vocabulary import EOS, PAD, PIECES, SECOND_EOS, spellings

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Scores:
    """Logits, and which tokens take part. One within `limit` of a cut-off may go either way."""

    values: Floats
    limit: float
    surely: Mask
    maybe: Mask

    @classmethod
    def of(cls, values: Floats, limit: float) -> "Scores":
        return cls(values, limit, np.isfinite(values), np.isfinite(values))

    @property
    def is_certain(self) -> bool:
        return bool((self.surely == self.maybe).all())

    def logprobs(self) -> Floats:
        kept = np.where(self.maybe, self.values, -np.inf)
        logprobs: Floats = kept - log_total(kept)
        return logprobs


def log_total(values: Floats) -> float:
    peak = values.max(initial=-np.inf)
    return float(peak + np.log(np.exp(values - peak).sum())) if peak > -np.inf else -np.inf


def scores_at(
    sampling: dict[str, Any], prompt: Sequence[int], output: list[int], logits: Floats, limit: float
) -> tuple[Scores, Scores]:
    """Raw and processed. vLLM applies a grammar before its sampler, so that counts as raw."""
    if not (grammar := sampling.get("structured_outputs")):
        raw = Scores.of(logits, limit)
        return raw, processed_scores(sampling, prompt, output, raw)
    texts = next(texts for known, texts in GRAMMARS if known == grammar)
    fewer = _continuations(tuple(texts), b"".join(PIECES[token] for token in output))
    # Releases differ on whether a model's second end token may end a grammar, and either is right.
    more = fewer.copy()
    more[SECOND_EOS] = fewer[EOS]
    raws = [Scores.of(np.where(allowed, logits, -np.inf), limit) for allowed in (more, fewer)]
    return _either(*raws), _either(
        *(processed_scores(sampling, prompt, output, raw) for raw in raws)
    )


def _either(more: Scores, fewer: Scores) -> Scores:
    return Scores(more.values, more.limit, more.surely & fewer.surely, more.maybe | fewer.maybe)


def processed_scores(
    sampling: dict[str, Any], prompt: Sequence[int], output: list[int], raw: Scores
) -> Scores:
    values = raw.values.copy()
    values[banned(sampling, output)] = -np.inf
    for token, bias in sampling.get("logit_bias", {}).items():
        values[token] += bias
    if (repetition := sampling.get("repetition_penalty", 1)) != 1:
        seen = np.unique([*prompt, *output])
        values[seen] *= np.where(values[seen] > 0, 1 / repetition, repetition)
    counts = np.bincount(output, minlength=len(values)) if output else np.zeros(len(values))
    values -= sampling.get("frequency_penalty", 0) * counts
    values -= sampling.get("presence_penalty", 0) * (counts > 0)
    limit = raw.limit * max(repetition, 1 / repetition)
    if not (temperature := sampling.get("temperature", 1)):
        return Scores.of(values, limit)
    values, limit = values / temperature, limit * max(1, 1 / temperature)
    # A token stays if it would with every rival at its highest, and may if with each at its lowest.
    surely, maybe = (_kept(sampling, values, slack) for slack in (2 * limit, -2 * limit))
    return Scores(values, limit, surely, maybe)


def banned(sampling: dict[str, Any], output: list[int]) -> Mask:
    mask = np.full(len(PIECES), "allowed_token_ids" in sampling)
    mask[sampling.get("allowed_token_ids", [])] = False
    for word in sampling.get("bad_words", ()):
        for *start, last in spellings(word):
            mask[last] |= not start or output[-len(start) :] == start
    if len(output) < sampling.get("min_tokens", 0):
        mask[[EOS, SECOND_EOS, *sampling.get("stop_token_ids", ())]] = True
    return mask


def _kept(sampling: dict[str, Any], values: Floats, slack: float) -> Mask:
    kept: Mask = np.isfinite(values)
    if not kept.any() or not sampling.keys() & {"min_p", "top_k", "top_p"}:
        return kept
    if "top_p" in sampling:
        # The mass that top-p divides up is smallest, and so cuts the most, with the fewest tokens.
        pool = _kept({k: v for k, v in sampling.items() if k != "top_p"}, values, slack)
        weights = np.exp(values - values.max())
        ahead = _sum_of_rivals(values, weights, slack)
        kept &= ahead * np.exp(slack) < sampling["top_p"] * max(weights[pool].sum(), 1)
    if min_p := sampling.get("min_p"):
        kept &= values - slack >= values.max() + np.log(min_p)
    if sampling.get("top_k", 0) > 0:
        kept &= _sum_of_rivals(values, np.ones(len(values)), slack) < sampling["top_k"]
    return kept


def _sum_of_rivals(values: Floats, weights: Floats, slack: float) -> Floats:
    """For each token, over the others that score more than `slack` below it."""
    order = np.argsort(-values)
    totals = np.concatenate([[0], np.cumsum(weights[order])])
    ahead: Floats = totals[np.searchsorted(-values[order], slack - values)]
    return ahead - weights * (slack > 0)


@cache
def _continuations(texts: tuple[str, ...], so_far: bytes) -> Mask:
    endings = [text.encode()[len(so_far) :] for text in texts if text.encode().startswith(so_far)]
    mask = np.array([any(ending.startswith(piece) for ending in endings) for piece in PIECES])
    mask[PAD:] = False
    mask[EOS] = b"" in endings
    return mask
