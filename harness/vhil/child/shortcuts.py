"""Start-up costs that say nothing about the stack. A stock engine pays them all."""

import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from vhil.core.attach import import_if_present
from vhil.process.hooks import after_import


def take_shortcuts(eager: bool) -> None:
    # On a CPU this spares a single rank a worker process of its own.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if eager:
        # Even an eager engine compiles its sampler.
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        torch._dynamo.config.disable = True
    else:
        _remember_instruction_sets()
    after_import("vllm.v1.spec_decode.ngram_proposer")(_interpret_numba_functions)
    # vLLM reads a model class's traits in a new interpreter, which imports everything again.
    registry: Any = sys.modules.get("vllm.model_executor.models.registry")
    if hasattr(registry, "_run_in_subprocess"):
        registry._run_in_subprocess = lambda function: function()


def _interpret_numba_functions(module: Any) -> None:
    """numba would compile them anew in each engine, which takes seconds."""
    for name, function in list(vars(module).items()):
        setattr(module, name, getattr(function, "py_func", function))


def _remember_instruction_sets() -> None:
    """Inductor tries each of the processor's instruction sets in a new interpreter."""
    module: Any = import_if_present("torch._inductor.cpu_vec_isa")
    fingerprint = getattr(module, "_get_isa_dry_compile_fingerprint", None)
    if fingerprint is None or not hasattr(module.VecISA, "check_build"):
        return
    check_build = module.VecISA.check_build
    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])

    def check_once(isa: Any, code: str) -> bool:
        trial = f"{platform.node()} {fingerprint(isa._arch_flags)} {code}"
        worked = folder / f"isa-{hashlib.sha256(trial.encode()).hexdigest()[:16]}"
        if not worked.exists() and check_build(isa, code):
            worked.touch()
        return worked.exists()

    module.VecISA.check_build = check_once
