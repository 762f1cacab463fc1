"""The supervisor's handle on the reference."""

from collections.abc import Sequence

from vhil.core.generation import Expectation, Generation
from vhil.supervisor.children import Supervisor
from vhil.supervisor.models import Model


class ModelReference:
    def __init__(self, supervisor: Supervisor, model: Model) -> None:
        self.record = supervisor.trial.record
        self.dtype = supervisor.target.dtype
        self._supervisor = supervisor
        self._model = model

    def expect(self, generations: Sequence[Generation]) -> list[Expectation]:
        arguments = str(self._model.path), self.dtype, list(generations)
        return list(self._supervisor.run_on_host("vhil.child.reference:expect", *arguments))
