"""Faults in loading synced weights into an engine, and in sleeping."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vhil.faults.registry import fault, on_each_worker, replacing, witness
from vhil.faults.transfer import LIVE, ROLLOUT

_EXTENSION = f"{ROLLOUT}.utils:vLLMColocateWorkerExtension"
_MANY_BUCKETS = f"{LIVE}test_engine_takes_new_weights_over_many_buckets"
_EVERY_RANK = f"{LIVE}test_every_rank_takes_new_weights"
_SLEEP = "weight_sync/test_sleep.py::test_sleep_frees_memory_and_loses_nothing"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_ONE_NORM = "layers.1.post_attention_layernorm.weight"


def _on_each_tensor_loaded(change: Callable[[Any, str, Any], Any]) -> None:
    """`change(worker, name, tensor)` returns what is loaded instead, or None for nothing."""

    @replacing(f"{_EXTENSION}._update_weights")
    def update(original: Any, worker: Any, weights: Any, *args: Any, **kwargs: Any) -> None:
        changed = [(name, tensor, change(worker, name, tensor)) for name, tensor in weights]
        if any(instead is not tensor for _, tensor, instead in changed):
            witness()
        original(worker, [(n, new) for n, _, new in changed if new is not None], *args, **kwargs)


def _on_each_sleep(sleep: Callable[[Any, Any, int], None]) -> None:
    def change(worker: Any) -> None:
        worker.sleep = partial(sleep, worker.sleep, worker)

    on_each_worker(change)


def _skip(part_of_name: str) -> None:
    _on_each_tensor_loaded(lambda _, name, tensor: None if part_of_name in name else tensor)


@fault("W7", f"{_MANY_BUCKETS}[dense]", rf"1 of \d+ tensors differ.*{_ONE_NORM}", size=0.05)
def one_norm_weight_wrong(size: float) -> None:
    """One norm's weights are loaded too large, by the size."""
    _on_each_tensor_loaded(lambda _, name, t: t * (1 + size) if _ONE_NORM in name else t)


@fault("W7", f"{_MANY_BUCKETS}[moe]", r"tensors differ.*layers\.0.*w2_weight")
def one_expert_skipped() -> None:
    """One projection of one expert keeps its old weights."""
    _skip("layers.0.mlp.experts.11.down_proj")


@fault("W7", f"{_MANY_BUCKETS}[shared_experts]", r"tensors differ.*e_score_correction_bias")
def router_bias_skipped() -> None:
    """The router's correction bias, a buffer in the trainer, keeps its old value."""
    _skip("e_score_correction_bias")


@fault("W8", f"{_MANY_BUCKETS}[tied]", r"tensors differ.*lm_head")
def tied_head_left_behind() -> None:
    """The output head comes untied from the embedding, and keeps the old weights."""

    @replacing(f"{_EXTENSION}.update_weights_from_ipc")
    def update(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        import copy

        model = worker.get_model()
        if model.config.tie_word_embeddings:
            witness()
            head = copy.copy(model.lm_head)
            head._parameters = {"weight": type(head.weight)(head.weight.data.clone(), False)}
            model.lm_head = head
        original(worker, *args, **kwargs)


@fault("W9", f"{_MANY_BUCKETS}[moe]", r"tensors differ.*w13_weight")
def layout_change_repeated() -> None:
    """The step after loading swaps the experts' gate and up halves once more."""

    @replacing(f"{_EXTENSION}.update_weights_from_ipc")
    def update(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        for name, weight in worker.get_model().named_parameters():
            if name.endswith("w13_weight"):
                witness()
                weight.data.copy_(weight.data.roll(weight.shape[1] // 2, 1))


@fault(
    "G2",
    f"{LIVE}test_compiled_engine_serves_new_weights[full_and_piecewise]",
    r"mismatch.*(differs from the reference|not finite)|^device-memory-fault",
    needs=("graphs",),
)
def sync_rebinds_a_captured_tensor() -> None:
    """A sync gives one weight new memory, and the graphs go on reading the old."""

    @replacing(f"{_EXTENSION}.update_weights_from_ipc")
    def update(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        for name, weight in worker.get_model().named_parameters():
            if name.endswith("layers.1.self_attn.o_proj.weight"):
                witness()
                weight.data = weight.data.clone()
        original(worker, *args, **kwargs)


@fault("W11", f"{_EVERY_RANK}[shared_experts-tensor_parallel]", r"on rank 1, 1 of")
def second_shard_skipped() -> None:
    """At TP=2, the second rank misses one tensor."""
    _on_each_tensor_loaded(lambda w, name, t: None if w.rank and "1.self_attn.o_" in name else t)


@fault("W11", f"{_EVERY_RANK}[shared_experts-data_parallel]", r"on rank 1, \d+ of")
def second_replica_skipped() -> None:
    """At DP=2, the second replica receives the weights and loads none."""
    _on_each_tensor_loaded(
        lambda worker, _, t: None if worker.vllm_config.parallel_config.data_parallel_rank else t
    )


@fault("W12", f"{LIVE}test_cached_prefix_does_not_outlive_a_sync", r"a prompt cached earlier")
def prefix_cache_kept() -> None:
    """verl leaves the prefix cache as it was."""

    @replacing(f"{ROLLOUT}.vllm_async_server:vLLMHttpServer.clear_kv_cache")
    async def clear(original: Any, server: Any) -> None:
        witness()


@fault("S1", f"{_SLEEP}[2]", r"mismatch", needs=("deep_sleep",))
def buffers_lost_in_sleep() -> None:
    """Sleep at level 2 keeps no copy of the model's buffers (vllm#16564)."""

    def sleep(original: Any, worker: Any, level: int) -> None:
        original(level)
        if worker._sleep_saved_buffers:
            witness()
            worker._sleep_saved_buffers.clear()

    _on_each_sleep(sleep)


@fault(
    "S1",
    "weight_sync/test_sleep.py::test_waking_alone_restores_the_engine[dense]",
    r"after waking.*tensors differ",
    needs=("sleep", "deep_sleep"),
)
def weights_lost_in_sleep() -> None:
    """Sleep at level 1 discards the weights, as level 2 does."""

    def sleep(original: Any, worker: Any, level: int) -> None:
        witness()
        original(2)

    _on_each_sleep(sleep)


@fault("S3", f"{_SLEEP}[1]", r"freed only", needs=("sleep",))
def sleep_frees_nothing() -> None:
    """Sleep never reaches the workers."""

    @replacing(f"{_EXECUTOR}.sleep")
    def sleep(original: Any, *args: Any, **kwargs: Any) -> None:
        witness()


@fault("S2", "weight_sync/test_sleep.py::test_nothing_runs_while_asleep[1]", r"ran with its cache")
def half_awake_engine_runs() -> None:
    """Waking the weights alone lets the scheduler go on."""

    @replacing("vllm.v1.engine.core:EngineCore.wake_up")
    def wake_up(original: Any, core: Any, tags: Any = None) -> Any:
        result = original(core, tags)
        if tags == ["weights"]:
            witness()
            core.resume_scheduler()
        return result


@fault("W7", f"{LIVE}test_verl_chooses_a_transport_that_works", r"differs from the reference")
def sync_silently_skipped() -> None:
    """The sender goes through its motions with no tensor."""

    @replacing(f"{ROLLOUT}.bucketed_weight_transfer:BucketedWeightSender.async_send_weights")
    def send(original: Any, sender: Any, weights: Any) -> Any:
        witness()
        return original(sender, iter(()))
