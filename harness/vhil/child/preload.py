"""What the warm parent imports for each kind of child. A name that a release lacks is passed by."""

from collections.abc import Collection

TORCH = ("torch",)
TRANSFORMERS = (
    "vhil.child.module_reference",
    "vhil.child.shrunk_models",
    "vhil.child.tiny_models",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
)
ENGINE = (
    "vllm.engine.arg_utils",
    "vllm.v1.engine.async_llm",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.models.registry",
    "vllm.model_executor.models.qwen2",
    "vllm.model_executor.models.qwen3_moe",
    "vhil.child.engine",
    "vhil.child.extension",
    "vhil.child.module_recorder",
)
VERL = (
    *ENGINE,
    "vhil.child.verl_server",
    "vhil.child.verl_launch",
    "vhil.child.verl_trainer",
    "verl.workers.engine_workers",
    "verl.workers.rollout.llm_server",
    "verl.trainer.ppo.v1",
    "transformers.models.qwen2.modeling_qwen2",
)
PARENT_NAMES = {(): "stock", TORCH: "torch", TRANSFORMERS: "host", ENGINE: "vllm", VERL: "verl"}


def preload_for(needs: Collection[str]) -> tuple[str, ...]:
    return VERL if "verl" in needs else ENGINE if "vllm" in needs else TORCH
