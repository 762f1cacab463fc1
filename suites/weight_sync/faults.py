"""Faults in verl's bucketed transfer, in loading what it sends, and in sleeping."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from vhil.workload import fault, on_each_worker, replacing, witness

_ROLLOUT = "verl.workers.rollout.vllm_rollout"
_SENDER = f"{_ROLLOUT}.bucketed_weight_transfer:BucketedWeightSender"
_RECEIVE = f"{_ROLLOUT}.bucketed_weight_transfer:BucketedWeightReceiver.receive_weights"
_BYTES = "test_transfer.py::test_every_byte_arrives[shared_memory]"
_BYTES_BY_IPC = _BYTES.replace("shared_memory", "device_ipc")
_LIVE = "test_live_engine.py::"
_EXTENSION = f"{_ROLLOUT}.utils:vLLMColocateWorkerExtension"
_MANY_BUCKETS = f"{_LIVE}test_engine_takes_new_weights_over_many_buckets"
_EVERY_RANK = f"{_LIVE}test_every_rank_takes_new_weights"
_SLEEP = "test_sleep.py::test_sleep_frees_memory_and_loses_nothing"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_ALL_OF_IT = f"{_LIVE}test_all_of_an_engine_takes_new_weights"
_ONE_NORM = "layers.1.post_attention_layernorm.weight"


def _on_each_tensor_sent(change: Callable[[Any, Any], Any]) -> None:
    """`change(sender, tensor)` returns what is sent instead, or None for nothing."""

    @replacing(f"{_SENDER}.async_send_weights")
    def send(original: Any, sender: Any, weights: Any) -> Any:
        def changed() -> Iterator[tuple[str, Any]]:
            for name, tensor in weights:
                if (instead := change(sender, tensor)) is not tensor:
                    witness()
                if instead is not None:
                    yield name, instead

        return original(sender, changed())


@fault(
    "W1",
    f"{_LIVE}test_verl_chooses_a_transport_that_works",
    r"chose device_ipc|Invalid device string|aclnn",
    lacks=("device_ipc",),
)
def ipc_without_a_check() -> None:
    """verl takes device IPC on a machine that has none (verl#5046)."""

    @replacing(f"{_ROLLOUT}.vllm_rollout:is_support_ipc")
    def always(original: Any) -> bool:
        witness()
        return True


@fault("W1", _BYTES_BY_IPC, r"mismatch.*tensors differ", needs=("device_ipc",))
def ipc_handle_opens_a_copy() -> None:
    """A handle opens without an error, onto memory that is not the sender's."""

    @replacing(f"{_ROLLOUT}.bucketed_weight_transfer:rebuild_ipc")
    def rebuild(original: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        return original(*args, **kwargs).clone()


@fault("W5", _BYTES_BY_IPC, r"mismatch.*tensors differ", needs=("device_ipc",))
def ipc_bucket_refilled_early() -> None:
    """The sender is told to refill the bucket while the receiver still reads it."""

    @replacing(_RECEIVE)
    def receive(original: Any, receiver: Any, on_bucket_received: Any) -> None:
        def answer_first(weights: list[Any], is_last: bool) -> None:
            if not is_last:
                witness()
                receiver.socket.send(b"")
                # That stands for the answer that verl sends next.
                vars(receiver.socket)["send"] = lambda _: vars(receiver.socket).pop("send")
            on_bucket_received(weights, is_last)

        original(receiver, answer_first)


@fault("W2", _BYTES, r"mismatch.*fills_a_bucket")
def bucket_sized_tensor_lost() -> None:
    """A tensor of exactly the bucket's size is dropped."""
    _on_each_tensor_sent(lambda sender, t: None if t.nbytes == sender.bucket_size else t)


@fault("W3", _BYTES, r"storage_offset|mismatch.*after_odd")
def offsets_unaligned() -> None:
    """The offsets that the receiver is told leave out the alignment."""

    @replacing("zmq.sugar.socket:Socket.send_pyobj")
    def send(original: Any, socket: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        offset = 0
        for meta in message.get("bucket_meta", {}).values() if isinstance(message, dict) else ():
            if meta["offset"] != offset:
                witness()
            meta["offset"] = offset
            offset += meta["shape"].numel() * meta["dtype"].itemsize
        return original(socket, message, *args, **kwargs)


@fault("W4", _BYTES, r"mismatch.*transposed")
def strides_ignored() -> None:
    """A strided tensor is sent in the order of its storage."""

    def as_stored(sender: Any, tensor: Any) -> Any:
        if tensor.is_contiguous():
            return tensor
        return tensor.as_strided(tensor.shape, tensor.contiguous().stride())

    _on_each_tensor_sent(as_stored)


@fault("W5", _BYTES, r"mismatch.*tensors differ")
def bucket_view_kept() -> None:
    """The receiver holds views of the bucket while the sender refills it."""

    @replacing(_RECEIVE)
    def receive(original: Any, receiver: Any, on_bucket_received: Any) -> None:
        held: list[Any] = []

        def hold(weights: list[Any], is_last: bool) -> None:
            if receiver.use_shm and receiver.device.type != "cpu":
                # Going to the device has copied them, so stale views are made by hand.
                for _, earlier in held:
                    earlier.zero_()
            held.extend(weights)
            if is_last:
                witness()
                on_bucket_received(held, is_last)
                held.clear()

        original(receiver, hold)


@fault("W6", _BYTES, r"mismatch.*beyond_bfloat16")
def float32_sent_as_bfloat16() -> None:
    """float32 tensors pass through bfloat16 on the way."""
    _on_each_tensor_sent(
        lambda _, t: t.bfloat16().float() if str(t.dtype) == "torch.float32" else t
    )


@fault("W10", f"{_LIVE}test_engine_takes_new_weights_in_one_bucket", r"mismatch.*one bucket")
def tensor_lost_at_a_bucket_boundary() -> None:
    """The tensor that opens the second bucket is never loaded."""

    @replacing(_RECEIVE)
    def receive(original: Any, receiver: Any, on_bucket_received: Any) -> None:
        buckets = 0

        def load(weights: list[Any], *rest: Any) -> None:
            nonlocal buckets
            buckets += 1
            if buckets == 2:
                witness()
            on_bucket_received(weights[buckets == 2 :], *rest)

        original(receiver, load)


@fault("W11", f"{_LIVE}test_jobs_on_one_host_keep_apart", r"two jobs share the socket")
def socket_shared_between_jobs() -> None:
    """The socket's name leaves out the job."""

    @replacing(f"{_ROLLOUT}.utils:vLLMColocateWorkerExtension._get_zmq_handle")
    def address(original: Any, worker: Any) -> str:
        witness()
        return f"ipc:///tmp/rl-colocate-zmq-rank-{worker.local_rank}.sock"


@fault("S3", f"{_LIVE}test_repeated_syncs_leak_no_memory", r"memory grew")
def buckets_leaked() -> None:
    """The receiver keeps a copy of the bucket from every sync."""
    kept = []

    @replacing(_RECEIVE.replace("receive_weights", "_cleanup"))
    def clean_up(original: Any, receiver: Any) -> None:
        witness()
        kept.append(receiver.buffer.to(receiver.device, copy=True))
        original(receiver)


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
    f"{_LIVE}test_compiled_engine_serves_new_weights[full_and_piecewise]",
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


@fault("W12", f"{_LIVE}test_cached_prefix_does_not_outlive_a_sync", r"a prompt cached earlier")
def prefix_cache_kept() -> None:
    """verl leaves the prefix cache as it was."""

    @replacing(f"{_ROLLOUT}.vllm_async_server:vLLMHttpServer.clear_kv_cache")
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
    "test_sleep.py::test_waking_alone_restores_the_engine[dense]",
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


@fault("S2", "test_sleep.py::test_nothing_runs_while_asleep[1]", r"ran with its cache")
def half_awake_engine_runs() -> None:
    """Waking the weights alone lets the scheduler go on."""

    @replacing("vllm.v1.engine.core:EngineCore.wake_up")
    def wake_up(original: Any, core: Any, tags: Any = None) -> Any:
        result = original(core, tags)
        if tags == ["weights"]:
            witness()
            core.resume_scheduler()
        return result


@fault("W7", f"{_LIVE}test_verl_chooses_a_transport_that_works", r"differs from the reference")
def sync_silently_skipped() -> None:
    """The sender goes through its motions with no tensor."""

    @replacing(f"{_ROLLOUT}.bucketed_weight_transfer:BucketedWeightSender.async_send_weights")
    def send(original: Any, sender: Any, weights: Any) -> Any:
        witness()
        return original(sender, iter(()))


@fault(
    "S1",
    f"{_SLEEP}[2-ep2]",
    r"tensors differ.*expert_map|IndexError: index \d+ is out of bounds",
    needs=("deep_sleep", "expert_parallel"),
)
def expert_map_lost_in_sleep() -> None:
    """Sleep at level 2 keeps every buffer but the maps of which experts a rank holds."""

    def sleep(original: Any, worker: Any, level: int) -> None:
        original(level)
        for name in [name for name in worker._sleep_saved_buffers if "expert_map" in name]:
            witness()
            del worker._sleep_saved_buffers[name]

    _on_each_sleep(sleep)


@fault("W9", f"{_ALL_OF_IT}[block_fp8]", r"tensors differ.*weight_scale", needs=("block_fp8",))
def scale_stale_after_sync() -> None:
    """Weights are quantized anew as they arrive, and their scales stay the old ones."""

    @replacing("verl.utils.vllm.vllm_quant_utils:quant_weights")
    def quantize(original: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        return (pair for pair in original(*args, **kwargs) if not pair[0].endswith("_scale_inv"))


@fault("W11", f"{_ALL_OF_IT}[pp2]", r"on rank 1, \d+ of .*lm_head")
def last_stage_not_synced() -> None:
    """The last pipeline stage receives the weights, and loads none."""

    @replacing(f"{_EXTENSION}._update_weights")
    def update(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        from vllm.distributed import get_pp_group

        if get_pp_group().is_first_rank:
            original(worker, *args, **kwargs)
        else:
            witness()


@fault("W7", f"{_ALL_OF_IT}[drafter]", r"tensors differ: drafter\.")
def drafter_not_synced() -> None:
    """A sync reaches the model and not its drafter, which changes no answer."""

    @replacing(f"{_EXTENSION}._use_mtp_drafter_weight_sync")
    def is_synced(original: Any, worker: Any) -> bool:
        witness()
        return False
