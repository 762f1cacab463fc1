"""What the warm parent imports for each kind of child. A name that a release lacks is passed by."""

from collections.abc import Collection

from vhil.core.messages import Extend
from vhil.core.packages import CHECKOUTS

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
# Most of the time that importing the stack takes. `--watch` keeps these through an edit to it.
_LIBRARIES = (
    *("torch", "torch._dynamo", "torch._inductor.lowering", "torch._inductor.compile_fx"),
    *("torch.distributed.fsdp", "torch.distributed.tensor", "torchvision", "pandas"),
    *("transformers.modeling_utils", "transformers.processing_utils", "peft", "datasets"),
    *("openai.types.chat", "openai.types.responses", "aiohttp", "fastapi", "uvicorn", "av"),
    *("ray", "ray.util.collective", "ray.util.state", "ray.dag", "hydra", "tensordict"),
    *("xgrammar", "compressed_tensors", "prometheus_client", "opentelemetry.sdk.trace"),
)
PARENT_NAMES = {(): "stock", TORCH: "torch", TRANSFORMERS: "host", ENGINE: "vllm", VERL: "verl"}


def preload_for(needs: Collection[str]) -> tuple[str, ...]:
    return VERL if "verl" in needs else ENGINE if "vllm" in needs else TORCH


def layers_of(preload: tuple[str, ...], for_edits: bool) -> tuple[Extend, ...]:
    """The steps in which shared parents import it, so that each can be copied for the next."""
    stack, verl = (CHECKOUTS, ("verl",)) if for_edits else ((), ())
    if preload not in (ENGINE, VERL):
        return (Extend(preload, stack),)
    libraries = [Extend(_LIBRARIES, stack)] * for_edits
    return *libraries, Extend(ENGINE, verl), *[Extend(VERL, ())] * (preload == VERL)
