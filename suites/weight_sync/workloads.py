"""The two ends of verl's transfer on their own, and probes for vLLM's workers."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vhil import child_context
from vhil.workload import around, digest, hook, make_adapter, member, model_of, watching_sender

_ROLLOUT = "verl.workers.rollout.vllm_rollout"
_TRANSFER = f"{_ROLLOUT}.bucketed_weight_transfer"
_BUCKET_MB = 1
_BUCKET_BYTES = _BUCKET_MB << 20


def _tensors(oversized: bool, seed: int, device: Any) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape: int, dtype: Any = torch.float32) -> Any:
        values = torch.randn(shape, generator=generator)
        return (values if dtype.is_floating_point else values * 40).to(dtype).to(device)

    if oversized:
        return {"before": drawn(5), "oversized": drawn(_BUCKET_BYTES // 4 + 1), "after": drawn(5)}
    return {
        "odd_bfloat16": drawn(3, dtype=torch.bfloat16),
        "float32_after_odd": drawn(7),
        "odd_int8": drawn(5, dtype=torch.int8),
        "int64_after_odd": drawn(3, dtype=torch.int64) + 2**40,
        "mask": drawn(9) > 0,
        "float16": drawn(11, 3, dtype=torch.float16),
        "beyond_bfloat16": 1 + drawn(64).abs() * 2**-12,
        "special_values": torch.tensor([-0.0, 1e-42, float("inf"), float("nan")], device=device),
        "scalar": drawn(),
        "empty": drawn(0, 4),
        "transposed": drawn(48, 32).t(),
        "square_transposed": drawn(32, 32, dtype=torch.bfloat16).t(),
        "every_other": drawn(40, 6)[1::2, 2:],
        "on_the_host": drawn(33).cpu(),
        "fills_a_bucket": drawn(_BUCKET_BYTES // 4),
        **{f"most_of_a_bucket_{n}": drawn(_BUCKET_BYTES // 6) for n in range(3)},
        "last": drawn(1, dtype=torch.bfloat16),
    }


def send(
    address: str, transport: str, oversized: bool, seed: int
) -> tuple[str | None, dict[str, str]]:
    """Sends twice, with other values. Returns the transport seen, and what was sent."""
    device = child_context().worker.select(0)
    digests: dict[str, str] = {}
    for turn in range(2):
        tensors = _tensors(oversized, 2 * seed + turn, device)
        digests |= {f"{name} (sync {turn + 1})": digest(t) for name, t in tensors.items()}
        sender = hook(f"{_TRANSFER}:BucketedWeightSender")(
            f"{address}-{turn}", bucket_size_mb=_BUCKET_MB, use_shm=transport == "shared_memory"
        )
        with watching_sender() as sent:
            asyncio.run(sender.async_send_weights(iter(tensors.items())))
    return sent.transport, digests


def receive(address: str, transport: str) -> dict[str, str]:
    device = child_context().worker.select(0)
    digests: dict[str, str] = {}
    for turn in range(2):

        def on_bucket(tensors: list[tuple[str, Any]], *_: Any, sync: int = turn + 1) -> None:
            # A slow reader, so that a sender that does not wait for it overwrites the bucket.
            time.sleep(0.05)
            digests.update({f"{name} (sync {sync})": digest(t) for name, t in tensors})

        hook(f"{_TRANSFER}:BucketedWeightReceiver")(
            f"{address}-{turn}", device=device, use_shm=transport == "shared_memory"
        ).receive_weights(on_bucket_received=on_bucket)
    return digests


def leave_stale_socket(worker: Any) -> str:
    """Leaves a dead socket at this rank's address, as a crashed job does."""
    path = socket_address(worker).removeprefix("ipc://")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(path)
    return path


def socket_address(worker: Any) -> str:
    return str(member(worker, "_get_zmq_handle")())


def socket_pairs() -> list[tuple[str, str]]:
    extension = hook(f"{_ROLLOUT}.utils:vLLMColocateWorkerExtension")
    pairs = []
    for rank in range(8):
        parallel = SimpleNamespace(
            tensor_parallel_size=2,
            data_parallel_size=2,
            data_parallel_size_local=2,
            data_parallel_rank_local=rank // 2 % 2,
        )
        worker = object.__new__(extension)
        worker.local_rank = rank % 2
        worker.model_runner = SimpleNamespace(vllm_config=SimpleNamespace(parallel_config=parallel))
        with mock.patch.dict(os.environ, VERL_RAY_JOB_ID="job", VERL_REPLICA_RANK=str(rank // 4)):
            sender = member(make_adapter("job", rank, (2, 2)), "zmq_handle")
            pairs.append((sender, socket_address(worker)))
    return pairs


def verl_would_use_ipc(driver: str, toolkit: str) -> bool:
    return bool(hook("verl.utils.device:check_ipc_version_support")(driver, toolkit))


def watch_loading(worker: Any) -> None:
    model = model_of(worker)
    model.register_buffer("watched_buffer", torch.zeros(2, device=worker.device))
    steps = worker.loading_steps = []

    def noting(step: str) -> Callable[..., Any]:
        def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            steps.append(step)
            return method(*args, **kwargs)

        return call

    around(model, "load_weights", noting("load"))
    linear = hook("vllm.model_executor.layers.linear:LinearBase")
    layer = next(module for module in model.modules() if isinstance(module, linear))
    around(layer.quant_method, "process_weights_after_loading", noting("post-load"))


def loading_seen(worker: Any) -> tuple[list[str], list[float]]:
    return worker.loading_steps, model_of(worker).watched_buffer.tolist()


def tensor_addresses(worker: Any) -> dict[str, str]:
    return {name: hex(tensor.data_ptr()) for name, tensor in model_of(worker).named_parameters()}


def expert_placement(worker: Any) -> dict[str, str]:
    """The load balancer's maps, which are none of the model's tensors."""
    [state] = member(member(worker.model_runner, "eplb_state"), "model_states").values()
    names = "physical_to_logical_map", "logical_to_physical_map", "logical_replica_count"
    return {name: digest(member(state, name)) for name in names}


def watch_sleep(worker: Any) -> None:
    """Notes a pass over sleeping memory, and wakes that first: a device's fault would say less."""
    asleep: set[str] = set()
    worker.ran_asleep, worker.sleeps = [], 0
    wake_now = worker.wake_up

    def sleep(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        asleep.update(("weights", "kv_cache"))
        worker.sleeps += 1

    def wake_up(method: Callable[..., Any], tags: list[str] | None = None) -> None:
        if not worker.ran_asleep:
            method(tags)
        asleep.difference_update(tags or set(asleep))

    def note(what: str) -> None:
        if asleep:
            worker.ran_asleep.append(what)
            wake_now(sorted(asleep))
            asleep.clear()

    def step(method: Callable[..., Any], scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduled.total_num_scheduled_tokens:
            note("a step")
        return method(scheduled, *args, **kwargs)

    def dummy_batch(method: Callable[..., Any]) -> Any:
        note("a dummy batch")
        return method()

    around(worker, "sleep", sleep)
    around(worker, "wake_up", wake_up)
    around(worker, "execute_model", step)
    around(worker, "execute_dummy_batch", dummy_batch)


def sleep_seen(worker: Any) -> tuple[int, list[str]]:
    return worker.sleeps, worker.ran_asleep
