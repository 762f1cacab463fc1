"""Start-up costs that say nothing about the stack. A stock engine pays them all."""

import os
import sys
from typing import Any

import torch


def take_shortcuts(eager: bool) -> None:
    # On a CPU this spares a single rank a worker process of its own.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if eager:
        # Even an eager engine compiles its sampler.
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        torch._dynamo.config.disable = True
    # vLLM reads a model class's traits in a new interpreter, which imports everything again.
    registry: Any = sys.modules.get("vllm.model_executor.models.registry")
    if hasattr(registry, "_run_in_subprocess"):
        registry._run_in_subprocess = lambda function: function()
