"""Has vLLM's engine core step on request, and say what it scheduled. It changes no decision.

A failure's script holds this file, so it imports nothing of vhil's.
"""

import contextlib
from concurrent.futures import Future
from typing import Any

from .leaks import holders_of


def attach_probe(core_class: Any) -> None:
    """Adds utility calls to `EngineCoreProc`. Until `probe_start`, the core runs as ever."""
    run_step = core_class._process_engine_step

    def step_when_asked(core: Any) -> Any:
        probe = getattr(core, "probe", None)
        if not (probe and probe.lockstep):
            return run_step(core)
        asked, probe.asked = probe.asked, None
        if asked is None:
            core._handle_client_request(*core.input_queue.get())
            return False
        try:
            executed = run_step(core)
        except Exception as error:
            asked.set_exception(error)
            return False
        asked.set_result(probe.report())
        return executed

    def start(core: Any, lockstep: bool, seed: int) -> None:
        core.probe = getattr(core, "probe", None) or Probe(core)
        core.probe.lockstep = lockstep
        core.collective_rpc(_seed_worker, args=(16 * seed + core.engine_index,))

    core_class._process_engine_step = step_when_asked
    core_class.probe_start = start
    core_class.probe_step = lambda core: core.probe.step()
    core_class.probe_report = lambda core: core.probe.report()
    core_class.probe_leftovers = lambda core: core.probe.leftovers()


class Probe:
    def __init__(self, core: Any) -> None:
        self.lockstep = False
        self.asked: Future[dict[str, Any]] | None = None
        self._core = core
        self._events: list[dict[str, Any]] = []
        self._evicted: list[int] = []
        self._refused: list[tuple[str, int, int, int]] = []
        self._reused: list[tuple[str, list[int]]] = []
        self._batches: list[set[str]] = []
        self._scheduler = scheduler = core.scheduler
        self._cache = cache = scheduler.kv_cache_manager
        self._pool = pool = cache.block_pool
        specs = [group.kv_cache_spec for group in cache.kv_cache_config.kv_cache_groups]
        self._layout = {
            "groups": [(spec.block_size, getattr(spec, "sliding_window", None)) for spec in specs],
            "sparse_windows": getattr(cache.coordinator, "retention_interval", None) is not None,
        }
        self._allocate, cache.allocate_slots = cache.allocate_slots, self._note_allocation
        self._schedule, scheduler.schedule = scheduler.schedule, self._note_schedule
        self._update, scheduler.update_from_output = scheduler.update_from_output, self._note_update
        self._evict = pool._maybe_evict_cached_block
        pool._maybe_evict_cached_block = self._note_eviction

    def step(self) -> Any:
        if not (self.lockstep and self._is_busy()):
            return self.report()
        # Grammars compile in a thread, and would make a request's first step a matter of luck.
        for request in self._scheduler.requests.values():
            with contextlib.suppress(AttributeError):
                request.structured_output_request._grammar.exception()
        self.asked = Future()
        return self.asked

    def report(self) -> dict[str, Any]:
        events, self._events = self._events, []
        pausing = self._scheduler.pause_state.name != "UNPAUSED"
        return {"events": events, "busy": self._is_busy(), "pausing": pausing}

    def leftovers(self) -> dict[str, int]:
        blocks = [block for block in self._pool.blocks if not block.is_null]
        # Some state is about the latest steps, and stays until there is another.
        ended = set[str]().union(*self._batches[:-2]).difference(*self._batches[-2:])
        self._batches = []
        workers = self._core.collective_rpc(_left_in_worker, args=(ended,))
        return {
            "blocks in use": sum(block.ref_cnt != 0 for block in blocks),
            "blocks off the free list": len(blocks) - self._pool.get_num_free_blocks(),
            "requests in the scheduler": len(self._scheduler.requests),
            **holders_of(ended, self._scheduler),
            **{what: count for left in workers for what, count in left.items() if count},
        }

    def _is_busy(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def _note_schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduler, self._evicted, self._refused, self._reused = self._scheduler, [], [], []
        running = list(scheduler.running)
        output = self._schedule(*args, **kwargs)
        drafts = output.scheduled_spec_decode_tokens
        slots = [
            (name, scheduler.requests[name].num_computed_tokens - n, n, len(drafts.get(name, ())))
            for name, n in output.num_scheduled_tokens.items()
        ]
        preempted = [each.request_id for each in running if each.status.name == "PREEMPTED"]
        waiting = [name for name, r in scheduler.requests.items() if r not in scheduler.running]
        tables = {
            name: [[None if b.is_null else b.block_id for b in row] for row in self._blocks(name)]
            for name in output.num_scheduled_tokens
        }
        step = {"slots": slots, "preempted": preempted, "waiting": waiting, **self._layout}
        step |= {"evicted": self._evicted, "refused": self._refused, "tables": tables}
        told = getattr(output, "preempted_req_ids", preempted)
        step |= {"preempted_untold": [name for name in preempted if name not in told]}
        step |= {"reused": self._reused, "common_blocks": output.num_common_prefix_blocks}
        self._events.append({**step, "running": [each.request_id for each in scheduler.running]})
        self._batches += [set(tables)] * bool(tables)
        return output

    def _blocks(self, name: str) -> Any:
        return self._cache.get_blocks(name).blocks

    def _note_allocation(self, request: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        blocks = self._allocate(request, count, *args, **kwargs)
        hit = getattr(kwargs.get("new_computed_blocks"), "blocks", ())
        if blocks is not None and hit:
            self._reused.append((request.request_id, [*map(len, hit)]))
        elif blocks is None:
            has = sum(b.is_null or b.ref_cnt > 0 for row in hit for b in row)
            has += sum(map(len, self._blocks(request.request_id)))
            tokens = request.num_computed_tokens + kwargs.get("num_new_computed_tokens", 0) + count
            # A request is started only if all of its prompt fits.
            tokens = max(tokens, request.num_tokens * (request.status.name != "RUNNING"))
            self._refused.append(
                (request.request_id, tokens, has, self._pool.get_num_free_blocks())
            )
        return blocks

    def _note_update(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        requests = map(self._scheduler.requests.get, scheduled.num_scheduled_tokens)
        before = [(request, request.num_output_tokens) for request in requests if request]
        outputs = self._update(scheduled, *args, **kwargs)
        for request, count in before:
            if new := request.num_output_tokens - count:
                drafts = list(scheduled.scheduled_spec_decode_tokens.get(request.request_id, ()))
                self._events.append({"request": request.request_id, "new": new, "drafts": drafts})
        return outputs

    def _note_eviction(self, block: Any) -> Any:
        evicted = self._evict(block)
        self._evicted += [block.block_id] * bool(evicted)
        return evicted


def _seed_worker(worker: Any, seed: int) -> None:
    import numpy
    import torch

    torch.manual_seed(seed)
    numpy.random.seed(seed % 2**32)


def _left_in_worker(worker: Any, ended: set[str]) -> dict[str, int]:
    runner = worker.model_runner
    batch = getattr(runner, "input_batch", None)
    return {
        "requests in a worker": len(getattr(runner, "requests", ())),
        "seeded generators in a worker": len(getattr(batch, "generators", ())),
        **holders_of(ended, runner),
    }
