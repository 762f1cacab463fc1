"""Notes what vLLM's KV cache does in a step. It changes no decision.

A failure's script holds this file, so it imports nothing of vhil's.
"""

from itertools import count
from typing import Any


class CacheProbe:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._pool = pool = cache.block_pool
        self._blocks = [block for block in pool.blocks if not block.is_null]
        specs = [group.kv_cache_spec for group in cache.kv_cache_config.kv_cache_groups]
        self._layout = {
            "groups": [(spec.block_size, getattr(spec, "sliding_window", None)) for spec in specs],
            "sparse_windows": getattr(cache.coordinator, "retention_interval", None) is not None,
        }
        self._noted: dict[str, list[Any]] = {}
        self._freed_at: dict[int, int] = {}
        self._clock = count()
        self._allocate, cache.allocate_slots = cache.allocate_slots, self._note_allocation
        self._free, pool.free_blocks = pool.free_blocks, self._note_freeing
        self._evict = pool._maybe_evict_cached_block
        pool._maybe_evict_cached_block = self._note_eviction

    def begin_step(self) -> None:
        self._noted = {"evicted": [], "evicted_early": [], "refused": [], "reused": []}

    def end_step(self, scheduled: list[str]) -> dict[str, Any]:
        return {
            **self._noted,
            **self._layout,
            "tables": {name: self._table(name) for name in scheduled},
            "unindexed": self._unindexed(),
        }

    def leftovers(self) -> dict[str, int]:
        return {
            "blocks in use": sum(block.ref_cnt != 0 for block in self._blocks),
            "blocks off the free list": len(self._blocks) - self._pool.get_num_free_blocks(),
        }

    def _table(self, name: str) -> list[list[int | None]]:
        rows = self._cache.get_blocks(name).blocks
        return [[None if block.is_null else block.block_id for block in row] for row in rows]

    def _unindexed(self) -> list[int]:
        # An entry is one block, or several with the same tokens by their ids.
        entries = self._pool.cached_block_hash_to_block._cache.values()
        indexed = {i for e in entries for i in (e if isinstance(e, dict) else [e.block_id])}
        return [b.block_id for b in self._blocks if b.block_hash and b.block_id not in indexed]

    def _note_allocation(self, request: Any, new: int, *args: Any, **kwargs: Any) -> Any:
        blocks = self._allocate(request, new, *args, **kwargs)
        name, hit = request.request_id, getattr(kwargs.get("new_computed_blocks"), "blocks", ())
        if blocks is None:
            has = sum(b.is_null or b.ref_cnt > 0 for row in hit for b in row)
            has += sum(map(len, self._table(name)))
            tokens = request.num_computed_tokens + kwargs.get("num_new_computed_tokens", 0) + new
            # A request is started only if all of its prompt fits.
            tokens = max(tokens, request.num_tokens * (request.status.name != "RUNNING"))
            self._noted["refused"].append((name, tokens, has, self._pool.get_num_free_blocks()))
        elif hit:
            self._noted["reused"].append((name, [*map(len, hit)]))
        return blocks

    def _note_freeing(self, blocks: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = list(blocks)
        self._freed_at |= dict.fromkeys((block.block_id for block in blocks), next(self._clock))
        return self._free(blocks, *args, **kwargs)

    def _note_eviction(self, block: Any) -> Any:
        if evicted := self._evict(block):
            self._noted["evicted"].append(block.block_id)
            idle = (each for each in self._blocks if each.block_hash and not each.ref_cnt)
            if any(self._freed_at[e.block_id] < self._freed_at[block.block_id] for e in idle):
                self._noted["evicted_early"].append(block.block_id)
        return evicted
