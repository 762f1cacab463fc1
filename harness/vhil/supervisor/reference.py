"""The supervisor's handle on the reference."""

from collections.abc import Sequence

from vhil.checks.logprobs import limits_for
from vhil.core.deferred import call, deferred_imports
from vhil.core.generation import Expectation, Generation, Logits, Prompt
from vhil.core.module_comparison import ModuleComparison, Recording
from vhil.supervisor.children import Supervisor
from vhil.supervisor.models import Model

with deferred_imports():
    from vhil.child import module_reference, reference


class ModelReference:
    def __init__(self, supervisor: Supervisor, model: Model) -> None:
        self.record = supervisor.trial.record
        self.dtype = model.dtype or supervisor.target.dtype
        self._supervisor = supervisor
        self.model = model

    def expect(self, generations: Sequence[Generation]) -> list[Expectation]:
        work = call(reference.expect, str(self.model.path), self.dtype, list(generations))
        return self._supervisor.run_on_host(work)

    def logits(self, sequences: Sequence[Prompt]) -> list[Logits]:
        work = call(reference.logits, str(self.model.path), self.dtype, [*map(list, sequences)])
        self._supervisor.trial.last_logits = self, max([[], *map(list, sequences)], key=len)
        noise, results = self._supervisor.run_on_host(work)
        return [
            Logits(values, limits_for(noise, shift, self.dtype), noise) for values, shift in results
        ]

    def compare_modules(self, recording: Recording) -> ModuleComparison:
        work = call(module_reference.compare, str(self.model.path), recording)
        return self._supervisor.run_on_host(work)
