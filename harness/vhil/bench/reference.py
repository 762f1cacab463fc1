"""The supervisor's handle on the reference."""

from collections.abc import Sequence

from vhil.bench.bench import Bench
from vhil.bench.models import Model
from vhil.checks.generation import Expectation, Generation


class ModelReference:
    def __init__(self, bench: Bench, model: Model) -> None:
        self.record = bench.trial.record
        self.dtype = bench.target.dtype
        self._bench = bench
        self._model = model

    def expect(self, generations: Sequence[Generation]) -> list[Expectation]:
        arguments = str(self._model.path), self.dtype, list(generations)
        return list(self._bench.run_on_host("vhil.stack.reference:expect", *arguments))
