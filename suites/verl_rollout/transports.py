"""Drives vLLM's weight-transfer API and verl's checkpoint engines, beside a live engine.

Their own transports need NCCL, RDMA or a Ray cluster, so each gets one here, by the interface that
it offers for that.
"""

import asyncio
import base64
import pickle
import queue
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from safetensors.torch import load_file

from vhil import child_context
from vhil.workload import (
    LocalActor,
    after_import,
    become_rank,
    hand_down,
    hook,
    member,
    server_manager,
    verl_config,
)

from .live import roll_out_around

_NATIVE = "vllm.distributed.weight_transfer"
_CHECKPOINT = "verl.checkpoint_engine.base"
_BATCHES = 3
# Smaller than most tensors, and a multiple of no tensor's row.
_CHUNK_BYTES = 100_000


def offer_files() -> None:
    """vLLM's IPC backend, but for where the tensors come from."""
    hand_down(offer_files)

    @after_import(f"{_NATIVE}.factory")
    def register(module: Any) -> None:
        member(module, "WeightTransferEngineFactory").register_engine(
            "files", __name__, "FromFiles"
        )


@dataclass
class _Names:
    file: str
    names: list[str]


def __getattr__(name: str) -> Any:
    """Made when vLLM asks, since a release may lack what it extends."""
    if name != "FromFiles":
        raise AttributeError(name)

    def receive_weights(engine: Any, update: _Names) -> None:
        tensors = load_file(update.file)
        engine.model.load_weights((name, tensors[name].to(engine.device)) for name in update.names)

    base = hook(f"{_NATIVE}.ipc_engine:IPCWeightTransferEngine")
    return type(name, (base,), {"update_info_cls": _Names, "receive_weights": receive_weights})


async def transfer_natively(llm: Any, model: Path, backend: str) -> None:
    """In several updates, which cut through layers."""
    file, loop = model / "model.safetensors", asyncio.get_running_loop()
    tensors = load_file(file)

    def update(**fields: Any) -> None:
        request = hook(f"{_NATIVE}.base:WeightTransferUpdateRequest")(fields)
        asyncio.run_coroutine_threadsafe(llm.update_weights(request), loop).result()

    def pass_on(info: Any) -> None:
        handles = base64.b64encode(pickle.dumps(info.ipc_handles)).decode()
        update(**vars(info) | {"ipc_handles": None, "ipc_handles_pickled": handles})

    def send(names: list[str]) -> None:
        if backend == "files":
            update(file=str(file), names=names)
            return
        device = child_context().worker.select(0)
        sender = hook(f"{_NATIVE}.ipc_engine:IPCWeightTransferEngine").trainer_send_weights
        sender(((name, tensors[name].to(device)) for name in names), {"send_mode": pass_on})

    await llm.pause_generation(mode="keep")
    await llm.init_weight_transfer_engine(hook(f"{_NATIVE}.base:WeightTransferInitRequest")())
    await member(llm, "start_weight_update")()
    for batch in range(_BATCHES):
        await asyncio.to_thread(send, sorted(tensors)[batch::_BATCHES])
    await llm.finish_weight_update()
    await llm.resume_generation()


class _ThroughAQueue:
    """A checkpoint engine that sends in verl's own chunks."""

    chunks: queue.Queue[Any] = queue.Queue()

    def __init__(self, **_: Any) -> None:
        self._connected = False

    def prepare(self) -> None:
        """It needs no buffers."""

    @classmethod
    def build_topology(cls, senders: int, receivers: int, _: Any) -> tuple[Any, Any]:
        return {"rank": [*range(senders)]}, {"rank": [*range(receivers)]}

    def init_process_group(self, rank: int) -> None:
        self._connected = True

    def finalize(self) -> None:
        self._connected = False

    async def send_weights(self, weights: Any, **_: Any) -> None:
        assert self._connected, "verl sends before it has built the process group"
        async for meta, chunk in hook(f"{_CHECKPOINT}:split_weight_chunks")(weights, _CHUNK_BYTES):
            self.chunks.put((meta, chunk.clone()))
        self.chunks.put(None)

    async def receive_weights(self, **_: Any) -> AsyncIterator[Any]:
        async def chunks() -> AsyncIterator[Any]:
            while chunk := await asyncio.to_thread(self.chunks.get):
                yield chunk

        async for pair in hook(f"{_CHECKPOINT}:merge_weight_chunks")(chunks(), _CHUNK_BYTES):
            yield pair


class _Group:
    """Stands for `RayWorkerGroup`, with one worker."""

    world_size = 1

    def __init__(self, worker_handles: list[Any], **_: Any) -> None:
        [self._worker] = worker_handles

    def update_weights(self, **kwargs: Any) -> list[Any]:
        return [self._worker.update_weights.remote(**kwargs)]

    def execute_checkpoint_engine(self, *args: Any, **kwargs: Any) -> list[Any]:
        call = self._worker.execute_checkpoint_engine.remote
        return [call(*(each[0] for each in args), **{k: each[0] for k, each in kwargs.items()})]


def sync_by_checkpoint_engine(model: Path) -> Any:
    """Returns a function that sends that model's weights as a trainer on other devices would."""
    registry = hook(f"{_CHECKPOINT}:CheckpointEngineRegistry")
    registry.register("queue")(_ThroughAQueue)
    settings = {"backend": "queue", "update_weights_bucket_megabytes": 2}
    config = verl_config(
        model, {f"rollout.checkpoint_engine.{name}": value for name, value in settings.items()}
    ).actor_rollout_ref
    config.actor.strategy = "fsdp2"
    become_rank(0, 1, Path.cwd())
    actor = hook("verl.workers.engine_workers:ActorRolloutRefWorker")(config, role="actor")
    actor.init_model()
    rollout = hook("verl.utils.config:omega_conf_to_dataclass")(config.rollout)
    receiver = hook(f"{_CHECKPOINT}:CheckpointEngineWorker")(rollout, config.model, replica_rank=0)
    [replica] = server_manager().get_replicas()
    replica.workers = [LocalActor(receiver)]
    manager = hook(f"{_CHECKPOINT}:CheckpointEngineManager")(
        rollout.checkpoint_engine, _Group([LocalActor(actor)]), [replica]
    )

    def sync() -> None:
        with mock.patch(f"{_CHECKPOINT}.RayWorkerGroup", _Group):
            manager.update_weights(global_steps=1)

    return sync


async def sync_during_rollouts(llm: Any, model: Path, prompts: list[Any]) -> Any:
    sync = sync_by_checkpoint_engine(model)
    return await roll_out_around(llm, prompts, lambda: asyncio.to_thread(sync))


def checkpoint_engines() -> list[str]:
    """Those whose libraries are installed."""
    hook("verl.checkpoint_engine:CheckpointEngineManager")
    names = member(hook(f"{_CHECKPOINT}:CheckpointEngineRegistry"), "_registry")
    return sorted(names.keys() - {"naive"})
