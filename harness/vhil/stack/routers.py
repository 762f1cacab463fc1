"""Builds vLLM's own router, as its MoE layer does."""

from typing import Any

import torch

from vhil.devices.worker import Routing
from vhil.stack.attach import hook

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"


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
    create_router = hook(f"{_FUSED_MOE}.router.router_factory:create_fused_moe_router")
    with hook("vllm.config:set_current_vllm_config")(hook("vllm.config:VllmConfig")()):
        router = create_router(
            global_num_experts=routing.experts, **routing_arguments(routing, bias)
        )
        hidden_states = torch.zeros(len(logits), 512, dtype=logits.dtype, device=logits.device)
        weights, ids = router.select_experts(hidden_states=hidden_states, router_logits=logits)
    return weights, ids
