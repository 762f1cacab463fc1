"""The supervisor's handles on trainers, which have a process beside each of an engine's ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from vhil.child.preload import VERL
from vhil.core.deferred import call, call_of, deferred_imports
from vhil.core.engine_spec import Sent, Transport
from vhil.core.errors import UsageError
from vhil.core.messages import Host, OnHosted, Request
from vhil.process.child import Child, gather
from vhil.supervisor.children import Supervisor
from vhil.supervisor.engine import Engine
from vhil.supervisor.host_memory import measure_host_memory
from vhil.supervisor.models import Model

with deferred_imports():
    from vhil.child.engine import LiveEngine
    from vhil.child.trainer import send
    from vhil.child.verl_trainer import TrainerRank

P = ParamSpec("P")
R = TypeVar("R")
Sample = Mapping[str, Sequence[float]]


class Trainer:
    """Holds a checkpoint's tensors, and trains nothing."""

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
        supervisor, senders = self._supervisor, self._senders(engine, transport, bucket_mb, extra)
        engine.retire()
        serving = engine.child, OnHosted(call_of(LiveEngine.serve_trainer, (), {}))
        sent: list[Sent] = gather([serving, *senders], supervisor.limits.call_seconds)[1:]
        engine.weights_from = Path() if sent[0].adapter else self._weights_folder
        sync = replace(
            sent[0],
            buckets=min(rank.buckets for rank in sent),
            left_behind=[segment for rank in sent for segment in rank.left_behind],
        )
        supervisor.trial.record.evidence(transport=sync.transport, buckets=sync.buckets)
        supervisor.trial.record.measure("sync", sync.seconds, unit="s", kind="time")
        measure_host_memory(senders[0][0], supervisor.trial.record, "trainer_memory")
        return sync

    def close(self) -> None:
        while self._ranks:
            self._ranks.pop().close()

    @property
    def _weights_folder(self) -> Path:
        return self._model.path

    def _senders(
        self,
        engine: Engine,
        transport: Transport | None,
        bucket_mb: int | None,
        extra: dict[str, list[float]] | None,
    ) -> list[tuple[Child, Request]]:
        spec = engine.spec
        if spec.verl_config is not None:
            raise UsageError("verl launched this engine, so give trainer() a verl_config too.")
        while len(self._ranks) < spec.ranks:
            self._ranks.append(self._supervisor.start("trainer", VERL, spec.stock))
        where, shape = (self._model.unquantized.path, engine.child.scratch), _shape(engine)
        return [
            (child, call(send, *where, rank, shape, transport, bucket_mb, extra or {}))
            for rank, child in enumerate(self._ranks[: spec.ranks])
        ]


class VerlTrainer(Trainer):
    """verl's own, sharded over the test's devices."""

    def __init__(self, supervisor: Supervisor, model: Model, settings: dict[str, Any]) -> None:
        __tracebackhide__ = True
        super().__init__(supervisor, model)
        self._steps, count = 0, supervisor.trial.device_count
        self._ranks = [supervisor.start("trainer", VERL, supervisor.cold) for _ in range(count)]
        self._folder = self._ranks[0].scratch
        starts = [
            (
                child,
                Host(
                    call(TrainerRank, model.unquantized.path, settings, rank, count, self._folder)
                ),
            )
            for rank, child in enumerate(self._ranks)
        ]
        gather(starts, supervisor.limits.start_seconds)

    def compute_log_prob(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """For each sample, the `log_probs` and the `entropy` of its response's tokens."""
        __tracebackhide__ = True
        shares = self._on_ranks(TrainerRank.compute_log_prob, self._divisible(samples))
        return [scored for share in shares for scored in share]

    def step(self, samples: Sequence[Sample] | None = None) -> dict[str, float]:
        """One update, by default on random samples. Returns verl's metrics."""
        __tracebackhide__ = True
        self._steps += 1
        given = None if samples is None else self._divisible(samples)
        return self._on_ranks(TrainerRank.step, given)[0]

    def weights(self, dtype: str | None = None) -> Model:
        """What it holds now, with any adapter merged in. It lasts as long as the trainer."""
        __tracebackhide__ = True
        folder = self._weights_folder.with_suffix(f".{dtype}" if dtype else "")
        if not folder.exists():
            self._on_ranks(TrainerRank.save, folder, dtype or self._supervisor.target.dtype)
        return Model(self._model.role, folder)

    @property
    def _weights_folder(self) -> Path:
        return self._folder / f"step-{self._steps}"

    def _senders(
        self,
        engine: Engine,
        transport: Transport | None,
        bucket_mb: int | None,
        extra: dict[str, list[float]] | None,
    ) -> list[tuple[Child, Request]]:
        if extra:
            raise UsageError("verl's own trainer sends its model alone. Leave out `extra`.")
        if engine.spec.ranks != len(self._ranks):
            raise UsageError(
                f"verl's trainer has {len(self._ranks)} ranks, one for each of the test's devices, "
                f"and the engine has {engine.spec.ranks}. Make the engine span them all."
            )
        arguments = engine.child.scratch, _shape(engine), transport, bucket_mb
        sending = OnHosted(call_of(TrainerRank.send, arguments, {}))
        return [(child, sending) for child in self._ranks]

    def _divisible(self, samples: Sequence[Sample]) -> list[Sample]:
        if not samples or len(samples) % len(self._ranks):
            raise UsageError(
                f"{len(samples)} samples cannot be shared by {len(self._ranks)} ranks. "
                "Pass a multiple of that."
            )
        return list(samples)

    def _on_ranks(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        __tracebackhide__ = True
        request = OnHosted(call_of(method, args, kwargs))
        seconds = self._supervisor.limits.call_seconds
        return gather([(child, request) for child in self._ranks], seconds)


def _shape(engine: Engine) -> tuple[int, int]:
    """verl knows no pipeline stages. Each rank is sent every tensor, and keeps its own."""
    return engine.spec.tensor_parallel * engine.spec.stages, engine.spec.data_parallel
