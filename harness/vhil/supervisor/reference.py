"""The supervisor's handle on the reference."""

from collections.abc import Sequence

from vhil.core.generation import Expectation, Generation
from vhil.supervisor.bench import Bench
from vhil.supervisor.models import Model


class ModelReference:
    def __init__(self, bench: Bench, model: Model) -> None:
        self.record = bench.trial.record
        self.dtype = bench.target.dtype
        self._bench = bench
        self._model = model

    def expect(self, generations: Sequence[Generation]) -> list[Expectation]:
        arguments = str(self._model.path), self.dtype, list(generations)
        return list(self._bench.run_on_host("vhil.child.reference:expect", *arguments))
