"""The worker half of the `cpu` plugin."""

import ctypes
import gc
import resource
from collections.abc import Sequence
from functools import partial
from inspect import isclass
from typing import Any

import psutil

from vhil.core.attach import hook
from vhil.core.device_plugin import Device
from vhil.core.device_worker import DeviceWorker, Router, Routing, Unsupported
from vhil.devices.cpu.verl_adaptations import TRAINING_OVERRIDES

_ROUTERS = (
    "vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter",
    "vllm.model_executor.layers.fused_moe.cpu_fused_moe:select_experts",
    "vllm.model_executor.layers.fused_moe.experts.cpu_moe:select_experts",
)


class CpuWorker(DeviceWorker):
    device_type = "cpu"
    collective_backend = "gloo"
    router_functions: tuple[str, ...] = _ROUTERS[1:]

    def confirm(self, leased: Sequence[Device]) -> None:
        """Every process sees the one host, so there is nothing to mistake."""

    def select(self, position: int) -> Any:
        import torch

        return torch.device("cpu")

    def memory_in_use(self) -> int:
        gc.collect()
        # vLLM preloads tcmalloc into the workers that it spawns.
        for release in ("malloc_trim", "MallocExtension_ReleaseFreeMemory"):
            if trim := getattr(ctypes.CDLL(None), release, None):
                trim(0)
        return psutil.Process().memory_info().rss

    def memory_of_this_process(self) -> tuple[int, int]:
        now = psutil.Process().memory_info().rss
        return now, max(now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)

    def memory_total(self) -> int:
        return psutil.virtual_memory().total

    def engine_arguments(self) -> dict[str, Any]:
        # The CPU's kernel for gated delta nets takes its state in no other dtype.
        return {"mamba_ssm_cache_dtype": "float32"}

    def training_overrides(self) -> list[str]:
        return list(TRAINING_OVERRIDES)

    def engine_router(self) -> Router:
        found = hook(*_ROUTERS)
        return super().engine_router() if isclass(found) else partial(_through_function, found)

    def vendor_routers(self) -> dict[str, Router]:
        return {"grouped_topk": _portable_grouped_topk}


def _portable_grouped_topk(routing: Routing, logits: Any, bias: Any) -> tuple[Any, Any]:
    """The plain-torch router that accelerators fall back on, which a CPU can run too."""
    import torch

    from vhil.child.routers import as_on_an_accelerator, vllm_router

    if routing.groups < 2:
        raise Unsupported("it routes by groups")
    with torch.compiler.set_stance("force_eager"), as_on_an_accelerator():
        return vllm_router(routing, logits, bias)


def _through_function(
    select_experts: Any, routing: Routing, logits: Any, bias: Any
) -> tuple[Any, Any]:
    """A CPU with no router object of its own passes over vLLM's, and calls this function."""
    from vhil.child.routers import routing_arguments

    weights, ids = select_experts(
        hidden_states=logits, router_logits=logits, **routing_arguments(routing, bias)
    )
    return weights, ids
