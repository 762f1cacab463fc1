"""Faults in the dummy batches that idle ranks run."""

from collections.abc import Callable
from typing import Any

from vhil.faults.registry import fault, replacing, witness

_PARALLEL = "dummy_batch/test_data_parallel.py::"
_EACH_RANK = f"{_PARALLEL}test_each_rank_busy_in_turn[dp2]"


def before_each_dummy_batch(act: Callable[[Any], None]) -> None:
    """Hooks the wrapper that every platform's worker is made in."""

    @replacing("vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker")
    def init_worker(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        worker, execute = wrapper.worker, wrapper.worker.execute_dummy_batch

        def execute_dummy_batch() -> Any:
            act(worker)
            return execute()

        worker.execute_dummy_batch = execute_dummy_batch


@fault("D1", _EACH_RANK, r"index out of range|device-memory-fault|operator-failure")
def idle_rank_reads_stale_input() -> None:
    """An idle rank's dummy batch reads an input buffer that nobody refreshed (vllm#26897)."""

    def spoil(model: Any, args: Any, kwargs: Any) -> None:
        witness()
        kwargs["input_ids"].fill_(2**30)

    def leave_stale(worker: Any) -> None:
        if worker.vllm_config.parallel_config.data_parallel_rank:
            # At the model's door, since vLLM's second model runner clears the buffer before that.
            worker.get_model().register_forward_pre_hook(spoil, with_kwargs=True)

    before_each_dummy_batch(leave_stale)


@fault(
    "D2",
    "dummy_batch/test_one_device.py::test_dummy_batches_move_nothing[moe-eager]",
    r"a disturbed request|moved log-probabilities",
    size=1.0,
)
def dummy_batch_writes_the_cache(size: float) -> None:
    """A dummy batch changes a few values in the cache's first blocks, by that share."""

    def write(worker: Any) -> None:
        witness()
        cache = worker.model_runner.kv_caches[0]
        for part in cache if isinstance(cache, list | tuple) else [cache]:
            part[..., 1, :] *= 1 - size

    before_each_dummy_batch(write)


@fault(
    "D3",
    f"{_PARALLEL}test_uneven_loads[dp2]",
    r"gloo|op\.preamble|^hang|^crash|collective",
    hangs=True,
)
def token_counts_disagree() -> None:
    """Each rank takes its own token count for every rank's."""

    @replacing("vllm.forward_context:DPMetadata.get_chunk_sizes_across_dp_rank")
    def sizes(original: Any, metadata: Any) -> Any:
        from vllm.distributed import get_dp_group

        counts = original(metadata)
        if len(set(counts)) > 1:
            witness()
        return [counts[get_dp_group().rank_in_group]] * len(counts)


@fault("D4", _EACH_RANK, r"^hang|gloo|op\.preamble|collective", hangs=True)
def idle_rank_skips_the_collective() -> None:
    """An idle rank runs no dummy batch, and the busy one waits for it."""

    @replacing("vllm.v1.engine.core:EngineCore.execute_dummy_batch")
    def skip(original: Any, core: Any) -> None:
        witness()
