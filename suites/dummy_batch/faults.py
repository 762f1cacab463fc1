"""Faults in the dummy batches that idle ranks run."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from vhil.workload import fault, on_each_worker, replacing, witness

_PARALLEL = "test_data_parallel.py::"
_EACH_RANK = f"{_PARALLEL}test_each_rank_busy_in_turn[dp2]"
_STALE = r"^device-memory-fault|^operator-failure"


def _around_each_dummy_batch(run: Callable[[Callable[[], Any], Any], Any]) -> None:
    """`run(execute, worker)` takes each dummy batch's place."""

    def change(worker: Any) -> None:
        worker.execute_dummy_batch = partial(run, worker.execute_dummy_batch, worker)

    on_each_worker(change)


def _before_each_dummy_batch(act: Callable[[Any], None]) -> None:
    def run(execute: Callable[[], Any], worker: Any) -> Any:
        act(worker)
        return execute()

    _around_each_dummy_batch(run)


def _keep_the_last_steps_metadata(execute: Callable[[], Any], worker: Any) -> Any:
    """A dummy run builds metadata only for a full graph, once it has refreshed the buffers."""
    runner = worker.model_runner
    tables = runner.input_batch.block_table.block_tables
    buffers = [runner.query_start_loc, runner.seq_lens, *(table.slot_mapping for table in tables)]
    on_device = [getattr(buffer, "gpu", buffer) for buffer in buffers]
    stale = [tensor.clone() for tensor in on_device]

    def build_none(*args: Any, **kwargs: Any) -> tuple[None, None]:
        witness()
        for tensor, contents in zip(on_device, stale, strict=True):
            tensor.copy_(contents)
        return None, None

    with mock.patch.object(runner, "_build_attention_metadata", build_none):
        return execute()


@fault(
    "D1",
    f"{_PARALLEL}test_idle_after_a_prefill[dp2-ep-graphs]",
    _STALE,
    needs=("graphs", "expert_parallel"),
)
def idle_rank_replays_stale_metadata() -> None:
    """An idle rank replays a full graph over its last step's attention metadata (vllm#26897)."""
    _around_each_dummy_batch(_keep_the_last_steps_metadata)


@fault(
    "D1",
    "test_one_device.py::test_dummy_batches_move_nothing[moe-full]",
    rf"{_STALE}|a disturbed request|moved log-probabilities",
    needs=("graphs",),
)
def dummy_batch_replays_stale_metadata() -> None:
    """The same on one device, where a dummy batch comes between two steps."""
    _around_each_dummy_batch(_keep_the_last_steps_metadata)


@fault("D1", _EACH_RANK, r"index out of range|device-memory-fault|operator-failure")
def idle_rank_reads_stale_input() -> None:
    """An idle rank's dummy batch reads an input buffer that nobody refreshed."""

    def spoil(model: Any, args: Any, kwargs: Any) -> None:
        witness()
        kwargs["input_ids"].fill_(2**30)

    def leave_stale(worker: Any) -> None:
        if worker.vllm_config.parallel_config.data_parallel_rank:
            # At the model's door, since vLLM's second model runner clears the buffer before that.
            worker.get_model().register_forward_pre_hook(spoil, with_kwargs=True)

    _before_each_dummy_batch(leave_stale)


@fault(
    "D2",
    "test_one_device.py::test_dummy_batches_move_nothing[moe-eager]",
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

    _before_each_dummy_batch(write)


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


@fault(
    "D5",
    f"{_PARALLEL}test_each_rank_busy_in_turn[dp2-ep-graphs]",
    r"mismatch.*differs from the reference",
    needs=("graphs", "expert_parallel"),
)
def expert_map_swaps_two() -> None:
    """Once the weights are loaded, the second rank takes two of its experts for each other."""

    def load_model(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        maps = (getattr(layer, "expert_map", None) for layer in worker.get_model().modules())
        for expert_map in {id(each): each for each in maps if each is not None}.values():
            if expert_map[-1] >= 0:
                witness()
                expert_map[-2:] = expert_map[-2:].flip(0)

    def change(worker: Any) -> None:
        worker.load_model = partial(load_model, worker.load_model, worker)

    on_each_worker(change)


@fault(
    "D4",
    f"{_PARALLEL}test_request_reaches_the_length_limit[dp2-drafter]",
    r"^hang|gloo|op\.preamble|collective",
    hangs=True,
)
def drafter_skips_a_collective() -> None:
    """A rank whose request is too long to draft for leaves the others waiting (vllm#44185)."""

    def sample(original: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(
            worker.model_runner.drafter, "dummy_run", side_effect=lambda **_: witness()
        ):
            return original(*args, **kwargs)

    def change(worker: Any) -> None:
        worker.sample_tokens = partial(sample, worker.sample_tokens, worker)

    on_each_worker(change)


@fault(
    "D2",
    "test_one_device.py::test_dummy_batches_move_nothing[recurrent-eager]",
    r"a disturbed request|moved log-probabilities",
    needs=("bfloat16",),
)
def dummy_batch_writes_recurrent_state() -> None:
    """A dummy batch steps the state of the last step's first request, as a stale index would."""

    def write(worker: Any) -> None:
        runner = worker.model_runner
        groups = runner.kv_cache_config.kv_cache_groups
        for group, table in zip(groups, runner.input_batch.block_table.block_tables, strict=True):
            layer = runner.compilation_config.static_forward_context[group.layer_names[0]]
            if hasattr(layer, "A_log"):
                witness()
                # With no input, a step only lets the state decay.
                layer.kv_cache[1][table.get_numpy_array()[0].tolist()] *= 0.5

    _before_each_dummy_batch(write)
