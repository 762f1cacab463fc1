"""Faults in verl's bucketed transfer."""

from collections.abc import Callable, Iterator
from typing import Any

from vhil.faults.registry import fault, replacing, witness

ROLLOUT = "verl.workers.rollout.vllm_rollout"
_SENDER = f"{ROLLOUT}.bucketed_weight_transfer:BucketedWeightSender"
RECEIVE = f"{ROLLOUT}.bucketed_weight_transfer:BucketedWeightReceiver.receive_weights"
_BYTES = "weight_sync/test_transfer.py::test_every_byte_arrives[shared_memory]"
_BYTES_BY_IPC = _BYTES.replace("shared_memory", "device_ipc")
LIVE = "weight_sync/test_live_engine.py::"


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
    f"{LIVE}test_verl_chooses_a_transport_that_works",
    r"chose device_ipc|Invalid device string|aclnn",
    lacks=("device_ipc",),
)
def ipc_without_a_check() -> None:
    """verl takes device IPC on a machine that has none (verl#5046)."""

    @replacing(f"{ROLLOUT}.vllm_rollout:is_support_ipc")
    def always(original: Any) -> bool:
        witness()
        return True


@fault("W1", _BYTES_BY_IPC, r"mismatch.*tensors differ", needs=("device_ipc",))
def ipc_handle_opens_a_copy() -> None:
    """A handle opens without an error, onto memory that is not the sender's."""

    @replacing(f"{ROLLOUT}.bucketed_weight_transfer:rebuild_ipc")
    def rebuild(original: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        return original(*args, **kwargs).clone()


@fault("W5", _BYTES_BY_IPC, r"mismatch.*tensors differ", needs=("device_ipc",))
def ipc_bucket_refilled_early() -> None:
    """The sender is told to refill the bucket while the receiver still reads it."""

    @replacing(RECEIVE)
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

    @replacing(RECEIVE)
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


@fault("W10", f"{LIVE}test_engine_takes_new_weights_in_one_bucket", r"mismatch.*one bucket")
def tensor_lost_at_a_bucket_boundary() -> None:
    """The tensor that opens the second bucket is never loaded."""

    @replacing(RECEIVE)
    def receive(original: Any, receiver: Any, on_bucket_received: Any) -> None:
        buckets = 0

        def load(weights: list[Any], *rest: Any) -> None:
            nonlocal buckets
            buckets += 1
            if buckets == 2:
                witness()
            on_bucket_received(weights[buckets == 2 :], *rest)

        original(receiver, load)


@fault("W11", f"{LIVE}test_jobs_on_one_host_keep_apart", r"two jobs share the socket")
def socket_shared_between_jobs() -> None:
    """The socket's name leaves out the job."""

    @replacing(f"{ROLLOUT}.utils:vLLMColocateWorkerExtension._get_zmq_handle")
    def address(original: Any, worker: Any) -> str:
        witness()
        return f"ipc:///tmp/rl-colocate-zmq-rank-{worker.local_rank}.sock"


@fault("S3", f"{LIVE}test_repeated_syncs_leak_no_memory", r"memory grew")
def buckets_leaked() -> None:
    """The receiver keeps a copy of the bucket from every sync."""
    kept = []

    @replacing(RECEIVE.replace("receive_weights", "_cleanup"))
    def clean_up(original: Any, receiver: Any) -> None:
        witness()
        kept.append(receiver.buffer.to(receiver.device, copy=True))
        original(receiver)
