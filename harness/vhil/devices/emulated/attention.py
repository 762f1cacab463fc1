"""The CPU's paged attention, made to behave as a device's does inside a graph."""

from typing import Any

from vhil.core.attach import hook, member
from vhil.devices.emulated.graphs import check_access, kernel


def make_capturable(backend: Any) -> None:
    """The CPU plans its work when the metadata is built, and a graph would keep the first plan."""
    ops = backend.ops
    plan = member(ops, "cpu_attn_get_scheduler_metadata")
    attend = member(ops, "cpu_attention_with_kv_cache")
    store = member(ops, "cpu_attn_reshape_and_cache")
    instruction_set = member(backend, "_get_attn_isa")

    @kernel
    def attention(
        *, query: Any, query_start_loc: Any, seq_lens: Any, block_table: Any, **rest: Any
    ) -> None:
        # Requests that only pad the batch come last, and have no query.
        requests = int((query_start_loc.diff() > 0).sum())
        if not requests:
            return
        starts, lengths = query_start_loc[: requests + 1], seq_lens[:requests]
        blocks, kv_heads, block_size, head_size = rest["key_cache"].shape
        told = f"attention was told of {int(starts.max())} queries, in a batch of {len(query)}"
        check_access(starts.max() <= len(query), told)
        check_access((starts.diff() > 0).all(), "attention was told of a negative query length")
        check_access((starts.diff() <= lengths).all(), "a query is longer than its sequence")
        check_block_table(block_table[:requests], lengths, blocks, block_size)
        rest["scheduler_metadata"] = plan(
            num_reqs=requests,
            num_heads=query.shape[1],
            num_kv_heads=kv_heads,
            head_dim=head_size,
            seq_lens=lengths,
            dtype=query.dtype,
            query_start_loc=starts,
            causal=rest["causal"],
            sliding_window_size=rest["sliding_window"],
            isa=instruction_set(query.dtype, block_size, head_size),
            enable_kv_split=False,
        )
        attend(
            query=query, query_start_loc=starts, seq_lens=lengths, block_table=block_table, **rest
        )

    @kernel
    def cache(
        key: Any, value: Any, keys: Any, values: Any, slots: Any, *args: Any, **kwargs: Any
    ) -> None:
        check_slots(slots, len(key), keys.shape[0] * keys.shape[2])
        # Rows beyond the slots are padding.
        store(key[: len(slots)], value[: len(slots)], keys, values, slots, *args, **kwargs)

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attention_with_kv_cache, ops.cpu_attn_reshape_and_cache = attention, cache
    support = hook("vllm.v1.attention.backend:AttentionCGSupport")
    member(backend, "CPUAttentionMetadataBuilder")._cudagraph_support = support.ALWAYS


def check_slots(slots: Any, rows: int, capacity: int) -> None:
    check_access(len(slots) <= rows, f"the cache was given {len(slots)} slots for {rows} tokens")
    check_access((slots < capacity).all(), "a slot lies beyond the KV cache")


def check_block_table(table: Any, lengths: Any, blocks: int, block_size: int) -> None:
    check_access(lengths.max() <= table.shape[1] * block_size, "a sequence outruns its block table")
    for row, length in zip(table.tolist(), lengths.tolist(), strict=True):
        used = row[: -(-length // block_size)]
        check_access(all(0 <= block < blocks for block in used), "a block lies beyond the KV cache")
