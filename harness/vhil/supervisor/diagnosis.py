"""After an output has differed from the reference's: finds the first module that does."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from vhil.checks.logprobs import OutputMismatch
from vhil.checks.modules import curve_of, first_mismatch
from vhil.checks.record import Record
from vhil.core.engine_spec import SHORTEST_CONTEXT, EngineSpec
from vhil.core.errors import Mismatch, ModuleMismatch
from vhil.core.records import ErrorCurve, Result
from vhil.core.text import some
from vhil.process.failures import summarise
from vhil.supervisor.causes import excerpt
from vhil.supervisor.children import Supervisor
from vhil.supervisor.engine import Engine
from vhil.supervisor.fit import require_unquantized
from vhil.supervisor.reference import ModelReference

_TOKENS = 16
_MOST_TOKENS = 256
_LONGEST_ADVICE = 1000
# A test's other arguments decide which tokens run when, and not what a module makes of them.
_OF_THE_MODEL = (
    *("hf_overrides", "trust_remote_code", "model_impl", "quantization", "kv_cache_dtype"),
    *("attention_backend", "attention_config", "enable_expert_parallel", "moe_backend"),
    *("mamba_ssm_cache_dtype", "max_model_len", "skip_tokenizer_init"),
)
_AGREES_HERE = (
    "Every module of this eager engine agrees with the reference on that prompt alone, which "
    "points at scheduling, batching, the prefix cache or the sampler."
)
_AGREES_ANEW = (
    "Every module agrees with the reference in a new eager engine, which points at compilation, "
    "graphs or scheduling, or at what the test did to its own engine."
)
_LEFT_OUT = {"enable_lora": "LoRA", "speculative_config": "speculation"}


@dataclass(frozen=True)
class Diagnosis:
    advice: str
    mismatch: ModuleMismatch | None = None
    curve: ErrorCurve | None = None

    def add_to(self, result: Result) -> None:
        """The cause's line stays, since known issues and faults are matched against that."""
        if (cause := result.cause) and cause.kind == "mismatch":
            cause.advice = f"{cause.advice} {excerpt(self.advice, _LONGEST_ADVICE)}".strip()
            result.module_curve = self.curve
            if found := self.mismatch:
                cause.module, cause.rank, cause.phase = found.module, found.rank, found.phase


def diagnose(supervisor: Supervisor, error: BaseException | None) -> Diagnosis | None:
    """Called while the test's children still run. Nothing that goes wrong here is its failure."""
    trial = supervisor.trial
    if not trial.specs or not isinstance(error, Mismatch) or isinstance(error, ModuleMismatch):
        return None
    (reference, prompt), tokens = trial.last_logits, _TOKENS
    if isinstance(error, OutputMismatch):
        reference, prompt = error.reference, error.generation.prompt
        tokens = min(max(tokens, len(error.generation.tokens)), _MOST_TOKENS)
    if not (isinstance(reference, ModelReference) and error.of_the_model):
        return None
    record, trial.record = trial.record, Record()
    try:
        return _compare(supervisor, reference, prompt, tokens)
    except (Exception, pytest.skip.Exception) as problem:
        reason = summarise(problem).partition("\n")[0]
        return Diagnosis(f"The modules could not be compared: {reason}")
    finally:
        trial.record = record


def _compare(
    supervisor: Supervisor, reference: ModelReference, prompt: list[int], tokens: int
) -> Diagnosis:
    engine: Engine | None = supervisor.trial.last_engine
    # The test's own engine shows what a sync or a sleep left wrong.
    if engine and engine.weights_from == reference.model.path and engine.is_free_to_record():
        label, agrees = "the test's engine", _AGREES_HERE
    else:
        theirs = supervisor.trial.specs[-1]
        require_unquantized(theirs)
        supervisor.close_children()
        engine = Engine(supervisor, _plain(theirs, reference.model.path), Path())
        left_out = [what for name, what in _LEFT_OUT.items() if theirs.overrides.get(name)]
        left_out += ["data parallelism"] * (theirs.data_parallel > 1)
        left_out += ["pipeline parallelism"] * (theirs.stages > 1)
        label, agrees = "a new eager engine", _AGREES_ANEW
        agrees += f" The new one had no {' or '.join(left_out)}." * bool(left_out)
    context = engine.spec.arguments({})["max_model_len"]
    context = context if isinstance(context, int) and context > 0 else SHORTEST_CONTEXT
    prompt = prompt[: context - _TOKENS]
    recording = engine.record_modules(prompt, min(tokens, context - len(prompt)))
    comparison = reference.compare_modules(recording)
    if not_alone := [*comparison.unmatched, *comparison.unjudged]:
        agrees += f" Not compared on their own: {some(not_alone, 5)}."
    mismatch = first_mismatch(comparison, label)
    return Diagnosis(f"{mismatch}." if mismatch else agrees, mismatch, curve_of(comparison, label))


def _plain(spec: EngineSpec, model: Path) -> EngineSpec:
    kept = {*_OF_THE_MODEL, *spec.from_profile} - {"speculative_config", "enforce_eager"}
    kept.discard("pipeline_parallel_size")
    overrides = {name: value for name, value in spec.overrides.items() if name in kept}
    if not any(model.glob("tokenizer*")):  # As in a model that was made only for the reference.
        overrides["skip_tokenizer_init"] = True
    return replace(
        spec,
        model=str(model),
        mode="eager",
        data_parallel=1,
        stock=False,
        verl=False,
        prepare=None,
        overrides=overrides,
    )
