"""The supervisor's handle on a trainer: a process beside each of an engine's ranks."""

from dataclasses import replace

from vhil.child.preload import VERL
from vhil.core.deferred import call, call_of, deferred_imports
from vhil.core.engine_spec import Sent, Transport
from vhil.core.messages import OnHosted, Request
from vhil.process.child import Child, gather
from vhil.supervisor.children import Supervisor
from vhil.supervisor.engine import Engine
from vhil.supervisor.models import Model

with deferred_imports():
    from vhil.child.engine import LiveEngine
    from vhil.child.trainer import send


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
    ) -> Sent:
        """By default verl chooses the transport, and the buckets are as small as they can be.

        `extra` is sent beside the model's own tensors.
        """
        __tracebackhide__ = True
        engine.retire()
        engine.weights_from = self._model.path
        spec, supervisor = engine.spec, self._supervisor
        while len(self._ranks) < spec.ranks:
            self._ranks.append(supervisor.start("trainer", VERL, spec.stock))
        shape = spec.tensor_parallel, spec.data_parallel
        serving = OnHosted(call_of(LiveEngine.serve_trainer, (), {}))
        calls: list[tuple[Child, Request]] = [(engine.child, serving)]
        for rank, child in enumerate(self._ranks[: spec.ranks]):
            where = self._model.path, engine.child.scratch, rank, shape
            calls.append((child, call(send, *where, transport, bucket_mb, extra or {})))
        sent: list[Sent] = gather(calls, supervisor.limits.call_seconds)[1:]
        sync = replace(
            sent[0],
            buckets=min(rank.buckets for rank in sent),
            left_behind=[segment for rank in sent for segment in rank.left_behind],
        )
        supervisor.trial.record.evidence(transport=sync.transport, buckets=sync.buckets)
        supervisor.trial.record.measure("sync", sync.seconds, unit="s", kind="time")
        return sync

    def close(self) -> None:
        while self._ranks:
            self._ranks.pop().close()
