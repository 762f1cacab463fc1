"""The reference: transformers in float32 on the host, fed the engine's own tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from vhil.checks.generation import Expectation, Generation
from vhil.stack.near_ties import NearTies


def expect(model: str, dtype: str, generations: Sequence[Generation]) -> list[Expectation]:
    # Rounding shows between two dtypes, so float32's own is measured against float64.
    pair = _load(model, "float32"), _load(model, "float64" if dtype == "float32" else dtype)
    with torch.inference_mode():
        return [_expect(generation, *pair) for generation in generations]


def _expect(generation: Generation, model: Any, in_other_dtype: Any) -> Expectation:
    ids = torch.tensor([generation.prompt + generation.tokens[:-1]])
    top_ids = torch.from_numpy(generation.top_ids)

    def logprobs(model: Any, routing: Any) -> Any:
        with routing:
            logits = model(ids, use_cache=False).logits[0, len(generation.prompt) - 1 :]
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    ties = NearTies()
    exact = logprobs(model, ties.recording()).double()
    rounded = logprobs(in_other_dtype, ties.holding())
    flipped = logprobs(model, ties.flipping()) if ties.found else exact
    return Expectation(
        logprobs=exact.gather(1, top_ids).numpy(),
        best=exact.amax(dim=1).numpy(),
        rounding=(rounded - exact).gather(1, top_ids).numpy(),
        tie_shift=(flipped - exact).gather(1, top_ids).abs().amax(dim=1).numpy(),
    )


@functools.lru_cache(maxsize=4)
def _load(model: str, dtype: str) -> Any:
    loaded = AutoModelForCausalLM.from_pretrained(
        model, dtype=getattr(torch, dtype), attn_implementation="eager"
    )
    # The grouped matrix product has no float64 kernel.
    if hasattr(loaded, "set_experts_implementation"):
        loaded.set_experts_implementation("eager")
    for layer in loaded.modules():
        # transformers 4 sums these experts in their weights' dtype, which its gate makes float32.
        if dtype == "float64" and hasattr(layer, "moe") and hasattr(layer, "gate"):
            layer.gate.register_forward_hook(lambda _, __, out: (out[0], out[1].double()))
    return loaded.eval()
