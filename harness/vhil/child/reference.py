"""The reference: transformers in float32 on the host, fed the engine's own tokens."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from vhil.child.families import UNQUANTIZED
from vhil.child.near_ties import NearTies
from vhil.child.quantizing import round_activations
from vhil.child.tiny_models import model_class
from vhil.core.errors import UsageError
from vhil.core.generation import Expectation, Generation, prompts

_NOISE_TOKENS, _NOISE_LIKELIEST = 96, 20
_KEPT_BYTES = 256 << 20
# Every arm and rank of a healthy stack gives the same tokens, so one pass serves them all.
_kept: dict[object, Any] = {}
_loaded: dict[tuple[str, str], tuple[Any, int]] = {}


def expect(model: str, dtype: str, generations: Sequence[Generation]) -> list[Expectation]:
    with torch.inference_mode():
        return [_expect(model, dtype, generation) for generation in generations]


def logits(
    model: str, dtype: str, sequences: list[list[int]]
) -> tuple[float, list[tuple[Any, Any]]]:
    """The model's rounding noise, and each sequence's logits with how far near-ties move them."""
    results = []
    with torch.inference_mode():
        for sequence in sequences:
            ids, ties = torch.tensor([sequence]), NearTies()
            exact = flipped = _logits(model, "float32", ids, ties.recording())
            if ties.has_routing:
                _logits(model, _other(dtype), ids, ties.holding())
                flipped = _logits(model, "float32", ids, ties.flipping()) if ties.found else exact
            results.append((exact.numpy(), (flipped - exact).abs().amax(dim=1).double().numpy()))
        return _noise(model, dtype), results


@functools.cache
def _noise(model: str, dtype: str) -> float:
    """Measured once, on one prompt: the pass in the other dtype is by far the slowest."""
    exact, rounded, _ = _passes(
        model,
        dtype,
        torch.tensor(prompts(1, _NOISE_TOKENS))
        % load(model, "float32").config.get_text_config().vocab_size,
        0,
    )
    likeliest = exact.topk(_NOISE_LIKELIEST).indices
    return float((rounded - exact).gather(1, likeliest).square().mean().sqrt())


def _other(dtype: str) -> str:
    """Rounding shows between two dtypes, so float32's own is measured against float64."""
    return "float64" if dtype == "float32" else dtype


def _logits(model: str, dtype: str, ids: Any, routing: Any) -> Any:
    loaded = load(model, dtype)
    with routing:
        return loaded(ids, use_cache=False).logits[0]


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
        logits = _logits(model, dtype, ids, routing)[first:]
        wide = torch.promote_types(logits.dtype, torch.float32)
        return logits.log_softmax(-1, dtype=wide).double()

    ties = NearTies()
    exact = logprobs("float32", ties.recording())
    rounded = logprobs(_other(dtype), ties.holding())
    flipped = logprobs("float32", ties.flipping()) if ties.found else exact
    return torch.stack([exact, rounded, flipped])


def load(model: str, dtype: str) -> Any:
    """The latest four are kept, and any more that are small."""
    key = model, dtype
    _loaded[key] = _loaded.pop(key) if key in _loaded else _read(model, dtype)
    while len(_loaded) > 4 and sum(size for _, size in _loaded.values()) > _KEPT_BYTES:
        del _loaded[next(iter(_loaded))]
    return _loaded[key][0]


def _read(model: str, dtype: str) -> tuple[Any, int]:
    if is_quantized := Path(model, UNQUANTIZED).is_dir():
        model = str(Path(model, UNQUANTIZED))
    try:
        loaded = model_class(AutoConfig.from_pretrained(model)).from_pretrained(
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
    if is_quantized and dtype != "float32":
        round_activations(loaded)
    return loaded.eval(), loaded.get_memory_footprint()
