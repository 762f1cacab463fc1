"""A trainer rank: sends a checkpoint through verl's own rollout adapter."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray
import torch

from vhil.child.context import confirm_devices, current
from vhil.child.trainer_state import as_verl_sends, trainer_state
from vhil.child.transport import watching_sender
from vhil.child.verl_server import SOCKET
from vhil.core.attach import hook, member
from vhil.core.engine_spec import Sent, Transport

_Adapter: Any = hook("verl.workers.rollout.vllm_rollout.vllm_rollout:ServerAdapter")
_MEGABYTE = 1 << 20
_steps = itertools.count(1)


class _RemoteMethod:
    """Stands where Ray's actor handle does: `.remote()` sends at once, and can be awaited."""

    def __init__(self, server: Connection, name: str) -> None:
        self._server = server
        self._name = name

    def remote(self, *args: Any, **kwargs: Any) -> "_RemoteMethod":
        self._server.send((self._name, args, kwargs))
        return self

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.to_thread(self._server.recv).__await__()


class _ServerHandle:
    def __init__(self, server: Connection) -> None:
        self._server = server

    def __getattr__(self, name: str) -> _RemoteMethod:
        return _RemoteMethod(self._server, name)


def send(
    model: Path,
    engine_folder: Path,
    rank: int,
    shape: tuple[int, int],
    transport: Transport | None,
    bucket_mb: int | None,
    extra: dict[str, Any],
) -> Sent:
    """`shape` is the engine's (tensor, data) parallel sizes. No `transport` leaves it to verl."""
    confirm_devices()
    device = current().worker.select(rank)
    state = {name: tensor.to(device) for name, tensor in trainer_state(model).items()}
    state |= {name: torch.tensor(values, device=device) for name, values in extra.items()}
    tensors = list(as_verl_sends(state, model))
    bucket_mb = bucket_mb or buckets_for(tensor for _, tensor in tensors)
    adapter = make_adapter(engine_folder.name, rank, shape, bucket_mb)
    as_verl_calls = {"peft_config": None, "base_sync_done": True, "global_steps": next(_steps)}
    with connected(adapter, engine_folder, transport), watching_sender() as sent:
        asyncio.run(adapter.update_weights((pair for pair in tensors), **as_verl_calls))
    return sent


def buckets_for(tensors: Iterable[Any]) -> int:
    """The smallest bucket that holds every tensor, in megabytes, so that there are many buckets."""
    return int(-(-max(tensor.nbytes for tensor in tensors) // _MEGABYTE))


@contextlib.contextmanager
def connected(adapter: Any, engine_folder: Path, transport: Transport | None) -> Iterator[None]:
    if transport:
        member(adapter, "use_shm")
        adapter.use_shm = transport == "shared_memory"
    server = _connect(engine_folder / SOCKET) if os.environ["RANK"] == "0" else None
    if server:
        adapter.server_handle = _ServerHandle(server)
    yield
    if server:
        server.send(None)


def make_adapter(job_id: str, rank: int, shape: tuple[int, int], bucket_mb: int = 1) -> Any:
    """A `rank` beyond the engine's own belongs to a further replica."""
    config = hook("verl.workers.config:RolloutConfig")(name="vllm")
    return adapter_for(config, job_id, rank, shape, bucket_mb)


def adapter_for(config: Any, job_id: str, rank: int, shape: tuple[int, int], bucket_mb: int) -> Any:
    os.environ.update(RANK=str(rank), RAY_LOCAL_WORLD_SIZE=str(shape[0] * shape[1]))
    config = replace(
        config,
        tensor_model_parallel_size=shape[0],
        data_parallel_size=shape[1],
        checkpoint_engine=hook("verl.workers.config:CheckpointEngineConfig")(
            update_weights_bucket_megabytes=bucket_mb
        ),
    )
    job = SimpleNamespace(get_job_id=lambda: job_id)
    with mock.patch.object(ray, "get_runtime_context", return_value=job):
        return _Adapter(config=config, model_config=None, device_mesh=None)


def _connect(address: Path) -> Connection:
    while True:
        try:
            return Client(str(address), "AF_UNIX")
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.01)
