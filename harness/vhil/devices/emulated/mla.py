"""The kernels under vLLM's MLA layer and its Triton backend, by the names that vLLM calls."""

from collections.abc import Callable
from typing import Any

import torch

from vhil.devices.emulated.attention import check_block_table, check_slots
from vhil.devices.emulated.graphs import kernel


def attend(query: Any, key: Any, value: Any, scale: float, causal: bool) -> tuple[Any, Any]:
    """From [token, head, width], the output and the log of the sum as [head, token]."""
    scores = query.transpose(0, 1).float() @ key.permute(1, 2, 0).float() * scale
    if causal:
        later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)
        scores.masked_fill_(later, float("-inf"))
    output = scores.softmax(-1) @ value.transpose(0, 1).float()
    return output.transpose(0, 1).to(query.dtype), scores.logsumexp(-1)


def for_strided_heads(rotate: Callable[..., None]) -> Callable[..., None]:
    """MLA rotates only the end of each head, and the CPU's kernel takes a packed row a token."""

    def rotary_embedding(positions: Any, query: Any, key: Any, *args: Any, **kwargs: Any) -> None:
        # A copy even where a single token is packed already, since it is copied back below.
        packed = [None if h is None else h.flatten(1).contiguous().clone() for h in (query, key)]
        rotate(positions, *packed, *args, **kwargs)
        for heads, rotated in zip((query, key), packed, strict=True):
            if rotated is not None:
                heads.copy_(rotated.view(heads.shape))

    return rotary_embedding


def _cached(cache: Any, blocks: Any, start: int, stop: int) -> Any:
    positions = torch.arange(start, stop)
    return cache[blocks[positions // cache.shape[1]], positions % cache.shape[1]]


@kernel
def concat_and_cache_mla(
    kv_c: Any, k_pe: Any, kv_cache: Any, slot_mapping: Any, kv_cache_dtype: str, scale: Any
) -> None:
    slots = kv_cache.flatten(0, 1)
    check_slots(slot_mapping, len(kv_c), len(slots))
    [rows] = (slot_mapping >= 0).nonzero(as_tuple=True)
    slots[slot_mapping[rows]] = torch.cat([kv_c[rows], k_pe[rows]], dim=-1)


@kernel
def gather_and_maybe_dequant_cache(
    *, src_cache: Any, dst: Any, block_table: Any, cu_seq_lens: Any, seq_starts: Any, **_: Any
) -> None:
    bounds = cu_seq_lens.tolist()
    for blocks, start, first, last in zip(block_table, seq_starts.tolist(), bounds, bounds[1:]):  # noqa: B905
        dst[first:last] = _cached(src_cache, blocks, start, start + last - first)


def _compute_num_kv_splits(max_seq_len: int, sm_count: int) -> int:
    return 1


@kernel
def decode_attention_fwd(
    query: Any,
    keys: Any,
    values: Any,
    output: Any,
    lse: Any,
    block_table: Any,
    seq_lens: Any,
    workspace: Any,
    splits: int,
    scale: float,
    block_size: int,
    **_: Any,
) -> None:
    check_block_table(block_table, seq_lens, len(keys), block_size)
    for row, length in enumerate(seq_lens.tolist()):
        # Every head reads the one latent, so the heads can stand for tokens.
        key, value = (_cached(cache, block_table[row], 0, length) for cache in (keys, values))
        attended, total = attend(query[row, :, None], key, value, scale, causal=False)
        output[row], lse[row] = attended[:, 0], total[0]


@kernel
def merge_attn_states(
    output: Any,
    prefix_output: Any,
    prefix_lse: Any,
    suffix_output: Any,
    suffix_lse: Any,
    output_lse: Any = None,
    prefill_tokens_with_context: int | None = None,
) -> None:
    prefix_lse = prefix_lse.clone()
    if prefill_tokens_with_context is not None:
        prefix_lse[:, prefill_tokens_with_context:] = float("-inf")
    total = prefix_lse.logaddexp(suffix_lse)
    # Where neither part has a key, both weigh nothing.
    weights = [(part - total).exp().nan_to_num().T[..., None] for part in (prefix_lse, suffix_lse)]
    output.copy_(prefix_output * weights[0] + suffix_output * weights[1])
    if output_lse is not None:
        output_lse.copy_(total)
