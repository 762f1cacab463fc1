"""The reference: transformers in float32 on the host, fed the engine's own tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from vhil.child.near_ties import NearTies
from vhil.core.errors import UsageError
from vhil.core.generation import Expectation, Generation

_KEPT_BYTES = 256 << 20
# Every arm and rank of a healthy stack gives the same tokens, so one pass serves them all.
_kept: dict[object, Any] = {}


def expect(model: str, dtype: str, generations: Sequence[Generation]) -> list[Expectation]:
    with torch.inference_mode():
        return [_expect(model, dtype, generation) for generation in generations]


def _expect(model: str, dtype: str, generation: Generation) -> Expectation:
    ids, first = generation.prompt + generation.tokens[:-1], len(generation.prompt) - 1
    key = model, dtype, tuple(ids), first
    if key not in _kept:
        while sum(passes.nbytes for passes in _kept.values()) > _KEPT_BYTES:
            del _kept[next(iter(_kept))]
        _kept[key] = _passes(model, dtype, torch.tensor([ids]), first)
    exact, rounded, flipped = _kept[key]
    top_ids = torch.from_numpy(generation.top_ids)
    return Expectation(
        logprobs=exact.gather(1, top_ids).numpy(),
        best=exact.amax(dim=1).numpy(),
        rounding=(rounded - exact).gather(1, top_ids).numpy(),
        tie_shift=(flipped - exact).gather(1, top_ids).abs().amax(dim=1).numpy(),
    )


def _passes(model: str, dtype: str, ids: Any, first: int) -> Any:
    """Log-probabilities from position `first`: exact, rounded, and with near-ties flipped."""

    def logprobs(dtype: str, routing: Any) -> Any:
        loaded = _load(model, dtype)
        with routing:
            logits = loaded(ids, use_cache=False).logits[0, first:]
        wide = torch.promote_types(logits.dtype, torch.float32)
        return logits.log_softmax(-1, dtype=wide).double()

    ties = NearTies()
    exact = logprobs("float32", ties.recording())
    # Rounding shows between two dtypes, so float32's own is measured against float64.
    rounded = logprobs("float64" if dtype == "float32" else dtype, ties.holding())
    flipped = logprobs("float32", ties.flipping()) if ties.found else exact
    return torch.stack([exact, rounded, flipped])


@functools.lru_cache(maxsize=4)
def _load(model: str, dtype: str) -> Any:
    try:
        loaded = AutoModelForCausalLM.from_pretrained(
            model, dtype=getattr(torch, dtype), attn_implementation="eager"
        )
    except ValueError as error:
        raise UsageError(f"transformers cannot be the reference for {model}: {error}") from error
    # The grouped matrix product has no float64 kernel.
    if hasattr(loaded, "set_experts_implementation"):
        loaded.set_experts_implementation("eager")
    for layer in loaded.modules():
        # transformers 4 sums these experts in their weights' dtype, which its gate makes float32.
        if dtype == "float64" and hasattr(layer, "moe") and hasattr(layer, "gate"):
            layer.gate.register_forward_hook(lambda _, __, out: (out[0], out[1].double()))
    return loaded.eval()
