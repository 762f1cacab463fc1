"""The supervisor's handle on a trainer: a process beside each of an engine's ranks."""

from dataclasses import dataclass
from typing import Literal

from vhil.child.preload import VERL
from vhil.core.messages import Call
from vhil.process.child import Child, gather
from vhil.supervisor.children import Supervisor
from vhil.supervisor.engine import Engine
from vhil.supervisor.models import Model

Transport = Literal["device_ipc", "shared_memory"]


@dataclass(frozen=True)
class Sync:
    transport: Transport
    buckets: int
    left_behind: list[str]
    """Shared-memory segments that outlived the sync."""


class Trainer:
    def __init__(self, supervisor: Supervisor, model: Model) -> None:
        self._supervisor = supervisor
        self._model = model
        self._ranks: list[Child] = []

    def sync_to(
        self,
        engine: Engine,
        transport: Transport | None = None,
        bucket_mb: int | None = None,
        extra: dict[str, list[float]] | None = None,
    ) -> Sync:
        """By default verl chooses the transport, and the buckets are as small as they can be.

        `extra` is sent beside the model's own tensors.
        """
        __tracebackhide__ = True
        engine.retire()
        spec, supervisor = engine.spec, self._supervisor
        while len(self._ranks) < spec.ranks:
            self._ranks.append(supervisor.start("trainer", VERL, spec.stock))
        shape = spec.tensor_parallel, spec.data_parallel
        calls = [(engine.child, Call(".serve_trainer", (), {}))]
        for rank, child in enumerate(self._ranks[: spec.ranks]):
            arguments = self._model.path, engine.child.scratch, rank, shape, transport, bucket_mb
            calls.append(
                (child, Call("vhil.child.trainer:send", arguments, {"extra": extra or {}}))
            )
        _, *sent = gather(calls, supervisor.limits.call_seconds)
        sync = Sync(
            sent[0]["transport"],
            min(rank["buckets"] for rank in sent),
            [segment for rank in sent for segment in rank["left_behind"]],
        )
        supervisor.trial.record.evidence(transport=sync.transport, buckets=sync.buckets)
        supervisor.trial.record.measure("sync", sent[0]["seconds"], unit="s", kind="time")
        return sync

    def close(self) -> None:
        while self._ranks:
            self._ranks.pop().close()
