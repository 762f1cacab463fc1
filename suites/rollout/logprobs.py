"""Every returned log-probability, rank and decoded token, against the reference."""

import math
from collections.abc import Sequence

import numpy as np

from .answers import Violation
from .distribution import Scores, log_total
from .trace import Row
from .vocabulary import PIECES, decode

_RULE = "log-probabilities"


def check_tokens_listed(row: Row, token: int, asked: int | Sequence[int], where: str) -> None:
    """`asked` is how many of the likeliest tokens, or else which."""
    if isinstance(asked, int):
        count = len(PIECES) if asked == -1 else asked
        top = {each: rank for each, (_, rank, _) in row.items() if rank <= count}
        right = row.keys() <= {*top, token} and sorted(top.values()) == [*range(1, count + 1)]
    else:
        right = row.keys() == {*asked, token}
    if token not in row or not right:
        ranks = {each: rank for each, (_, rank, _) in list(row.items())[:8]}
        raise Violation(
            _RULE, f"{where} asked for {asked} and token {token}, and got ranks {ranks}"
        )


def check_values(row: Row, scores: Scores, as_logits: bool, ranked: bool, where: str) -> float:
    """Returns the largest error, as a share of its limit."""
    values, limit, worst = scores.values, scores.limit, 0.0
    rivals = [np.sort(values[mask]) for mask in (scores.surely, scores.maybe)]
    most, least = (log_total(values[mask]) for mask in (scores.maybe, scores.surely))
    for token, (got, rank, _) in row.items():
        if not 0 <= token < len(values):
            raise Violation(_RULE, f"{where} lists token {token}, which is not in the vocabulary")
        value = float(values[token])
        if got == -math.inf and not scores.surely[token]:
            if ranked and rank <= scores.surely.sum():
                raise Violation(_RULE, f"{where} has -inf at rank {rank}, in place of a token")
            continue
        low = high = value
        if not scores.maybe[token]:
            low = high = -math.inf
        elif not as_logits:
            low = value - most
            high = value - (least if scores.surely[token] else float(np.logaddexp(least, value)))
        if not (error := max(low - got, got - high) if math.isfinite(got) else math.inf) <= limit:
            raise Violation(
                _RULE,
                f"{where}: token {token} has {got:.6f}, expected {low:.6f} (limit {limit:.2g})",
            )
        worst = max(worst, error / limit)
        if ranked:
            edges = zip(rivals, (value + 2 * limit, value - 2 * limit), strict=True)
            ahead = [len(ordered) - np.searchsorted(ordered, edge) for ordered, edge in edges]
            if not ahead[0] < rank <= ahead[1]:
                raise Violation(
                    _RULE, f"{where}: token {token} has rank {rank}, not {ahead[0] + 1}"
                )
    return worst


def check_decoded(row: Row, before: Sequence[int], detokenize: bool, where: str) -> None:
    """A token that ends a character has the text of all its tokens. One that ends none has none."""
    for token, (_, _, got) in row.items():
        alone = decode([token], skip_special=False) if 0 <= token < len(PIECES) else ""
        if not detokenize:
            right = got is None
        elif not alone.endswith("\ufffd"):
            right = got == alone
        else:
            texts = (decode([*before[-count:], token], skip_special=False) for count in (1, 2, 3))
            whole = next((text for text in texts if not text.endswith("\ufffd")), None)
            right = got == whole if whole else got in ("", alone)
        if not right:
            raise Violation("text", f"{where}: token {token}, {alone!r}, is decoded as {got!r}")
