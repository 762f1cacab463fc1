"""Builds vLLM's own router, as its MoE layer does."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from vhil.core.attach import hook, import_if_present
from vhil.core.device_worker import Routing

_FACTORY = "vllm.model_executor.layers.fused_moe.router.router_factory"


def routing_arguments(routing: Routing, bias: Any) -> dict[str, Any]:
    return {
        "top_k": routing.top_k,
        "renormalize": routing.renormalize,
        "use_grouped_topk": routing.groups > 0,
        "num_expert_group": routing.groups or None,
        "topk_group": routing.top_groups or None,
        "scoring_func": routing.scoring,
        "routed_scaling_factor": routing.scale,
        "e_score_correction_bias": bias,
    }


def vllm_router(routing: Routing, logits: Any, bias: Any) -> tuple[Any, Any]:
    create_router = hook(f"{_FACTORY}:create_fused_moe_router")
    with hook("vllm.config:set_current_vllm_config")(hook("vllm.config:VllmConfig")()):
        router = create_router(
            global_num_experts=routing.experts, **routing_arguments(routing, bias)
        )
        hidden_states = torch.zeros(len(logits), 512, dtype=logits.dtype, device=logits.device)
        weights, ids = router.select_experts(hidden_states=hidden_states, router_logits=logits)
    return weights, ids


@contextlib.contextmanager
def as_on_an_accelerator() -> Iterator[None]:
    """Keeps the factory from choosing the CPU's own router, in releases that have one."""
    factory = import_if_present(_FACTORY)
    platform = mock.Mock(wraps=getattr(factory, "current_platform", None), is_cpu=lambda: False)
    with mock.patch.object(factory or platform, "current_platform", platform, create=True):
        yield


def moe_entries(model: Any) -> Iterator[tuple[Any, str]]:
    """Where each MoE layer keeps its operator, or on a CPU the function behind that."""
    for module in model.modules():
        if hasattr(module, "_forward_entry"):
            yield module, "_forward_entry"
        elif hasattr(getattr(module, "runner", None), "moe_forward"):
            yield module.runner, "moe_forward"
