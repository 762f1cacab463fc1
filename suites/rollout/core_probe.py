"""Has vLLM's engine core step on request, and say what it scheduled. It changes no decision.

A failure's script holds this file, so it imports nothing of vhil's.
"""

import contextlib
from concurrent.futures import Future
from typing import Any

from .cache_probe import CacheProbe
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
        self._batches: list[set[str]] = []
        self._scheduler = scheduler = core.scheduler
        self._cache = CacheProbe(scheduler.kv_cache_manager)
        self._schedule, scheduler.schedule = scheduler.schedule, self._note_schedule
        self._update, scheduler.update_from_output = scheduler.update_from_output, self._note_update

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
        # Some state is about the latest steps, and stays until there is another.
        ended = set[str]().union(*self._batches[:-2]).difference(*self._batches[-2:])
        self._batches = []
        workers = self._core.collective_rpc(_left_in_worker, args=(ended,))
        return {
            **self._cache.leftovers(),
            "requests in the scheduler": len(self._scheduler.requests),
            **holders_of(ended, self._scheduler),
            **{what: count for left in workers for what, count in left.items() if count},
        }

    def _is_busy(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def _note_schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        self._cache.begin_step()
        running = list(scheduler.running)
        output = self._schedule(*args, **kwargs)
        drafts = output.scheduled_spec_decode_tokens
        slots = [
            (name, scheduler.requests[name].num_computed_tokens - n, n, len(drafts.get(name, ())))
            for name, n in output.num_scheduled_tokens.items()
        ]
        preempted = [each.request_id for each in running if each.status.name == "PREEMPTED"]
        waiting = [name for name, r in scheduler.requests.items() if r not in scheduler.running]
        told = getattr(output, "preempted_req_ids", preempted)
        self._events.append(
            {
                "slots": slots,
                "preempted": preempted,
                "preempted_untold": [name for name in preempted if name not in told],
                "waiting": waiting,
                "running": [each.request_id for each in scheduler.running],
                "common_blocks": output.num_common_prefix_blocks,
                **self._cache.end_step([*output.num_scheduled_tokens]),
            }
        )
        self._batches += [{*output.num_scheduled_tokens}] * bool(slots)
        return output

    def _note_update(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        requests = map(self._scheduler.requests.get, scheduled.num_scheduled_tokens)
        before = [(request, request.num_output_tokens) for request in requests if request]
        outputs = self._update(scheduled, *args, **kwargs)
        for request, count in before:
            if new := request.num_output_tokens - count:
                drafts = list(scheduled.scheduled_spec_decode_tokens.get(request.request_id, ()))
                self._events.append({"request": request.request_id, "new": new, "drafts": drafts})
        return outputs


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
