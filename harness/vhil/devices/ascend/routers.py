"""How vllm-ascend and torch_npu choose experts, each behind the `Router` signature."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vhil.core.attach import hook
from vhil.core.device_worker import Router, Routing, Unsupported
from vhil.devices.ascend.ids import is_310

# The newest layout first.
_ENTRIES = (
    "vllm_ascend.ops.fused_moe.router.router_factory:create_ascend_fused_moe_router",
    "vllm_ascend._310p.fused_moe.experts_selector:select_experts",
    "vllm_ascend.ops.fused_moe.experts_selector:select_experts",
    "vllm_ascend.ops.moe.experts_selector:select_experts",
    "vllm_ascend.ops.layers.experts_selector:select_experts",
    "vllm_ascend.ops.fused_moe:select_experts",
)
ROUTER_FUNCTIONS = tuple(entry for entry in _ENTRIES if entry.endswith(":select_experts"))
# vllm-ascend picks its kernel by the hidden size, so this is a real model's, DeepSeek-V3's.
_HIDDEN_SIZE = 7168
_MOST_EXPERTS = 2048


def engine_router(chip: str) -> Router:
    # What vllm-ascend's worker does before it builds a model.
    apply_patches = hook("vllm_ascend.utils:adapt_patch")
    apply_patches(is_global_patch=True)
    apply_patches(is_global_patch=False)
    hook("vllm_ascend.utils:enable_custom_op")()

    entry = hook(*(name for name in _ENTRIES if is_310(chip) or "._310p." not in name))
    through = _through_selector if entry.__name__ == "select_experts" else _through_factory
    return partial(through, entry)


def _through_factory(
    create: Callable[..., Any], routing: Routing, logits: Any, bias: Any
) -> tuple[Any, Any]:
    from vhil.child.routers import routing_arguments

    router = create(global_num_experts=routing.experts, **routing_arguments(routing, bias))
    # The layer calls the inner method, where there is one.
    select = getattr(router, "_select_experts", None) or router.select_experts
    weights, ids = select(hidden_states=_hidden_states(logits), router_logits=logits)
    return weights, ids


def _through_selector(
    select: Callable[..., Any], routing: Routing, logits: Any, bias: Any
) -> tuple[Any, Any]:
    from vhil.child.routers import routing_arguments

    # In the layouts before 0.13, the model scales the layer's output instead.
    scales = select.__module__.endswith(".fused_moe.experts_selector")
    arguments = {
        **routing_arguments(routing if scales else replace(routing, scale=1.0), bias),
        "num_experts": routing.experts,
        "global_num_experts": routing.experts,
    }
    taken = inspect.signature(select).parameters
    for optional in ("num_experts", "global_num_experts", "routed_scaling_factor"):
        if optional not in taken:
            del arguments[optional]
    with _outside_an_engine(importlib.import_module(select.__module__)):
        weights, ids = select(
            hidden_states=_hidden_states(logits), router_logits=logits, **arguments
        )[:2]
    return (weights if scales else weights * routing.scale), ids


@contextmanager
def _outside_an_engine(selector: Any) -> Iterator[None]:
    """Older selectors read an engine's state: here, no prefetching and no redundant experts."""
    no_prefetch = SimpleNamespace(maybe_prefetch_moe_weight_preprocess=lambda *_: None)
    state = {
        "get_weight_prefetch_method": no_prefetch,
        "get_forward_context": SimpleNamespace(weight_prefetch_method=None),
        "get_ascend_config": SimpleNamespace(init_redundancy_expert=0),
    }
    with ExitStack() as patches:
        for getter in filter(partial(hasattr, selector), state):
            patches.enter_context(mock.patch.object(selector, getter, return_value=state[getter]))
        yield


def _hidden_states(logits: Any) -> Any:
    return logits.new_zeros(1, _HIDDEN_SIZE).expand(len(logits), -1)


def vendor_routers(chip: str) -> dict[str, Router]:
    return {
        "npu_moe_gating_top_k_softmax": partial(_top_k_softmax, chip),
        "npu_moe_gating_top_k": partial(_top_k, chip),
    }


def _top_k_softmax(chip: str, routing: Routing, logits: Any, bias: Any) -> tuple[Any, Any]:
    on_310 = is_310(chip)
    _require(routing.scoring == "softmax", "softmax scores")
    _require(not routing.groups and bias is None, "neither groups nor a bias")
    _require(1 <= routing.top_k <= min(routing.experts, 1024), "1 <= k <= min(experts, 1024)")
    _require(not on_310 or len(logits) <= 1024, "at most 1024 rows on a 310P")
    _require(not on_310 or str(logits.dtype) == "torch.float16", "float16 on a 310P")
    weights, ids, _ = hook("torch_npu:npu_moe_gating_top_k_softmax")(logits, None, k=routing.top_k)
    return _renormalized_and_scaled(weights, routing), ids


def _top_k(chip: str, routing: Routing, logits: Any, bias: Any) -> tuple[Any, Any]:
    groups, top_groups = (routing.groups, routing.top_groups) if routing.groups else (1, 1)
    size, left_over = divmod(routing.experts, groups)
    sigmoid = routing.scoring == "sigmoid"
    _require(not is_310(chip), "a chip other than the 310P")
    _require(not left_over and size > 2, "equal groups of more than 2 experts")
    _require(
        (size + -size % 32) * groups <= _MOST_EXPERTS,
        f"at most {_MOST_EXPERTS} experts, with each group padded to a multiple of 32",
    )
    _require(1 <= top_groups <= groups, "1 <= top groups <= groups")
    _require(1 <= routing.top_k <= top_groups * size, "1 <= k <= the experts in the top groups")
    _require(routing.renormalize or not sigmoid, "sigmoid weights to be renormalised")
    weights, ids, _ = hook("torch_npu:npu_moe_gating_top_k")(
        # The two must share a dtype, and rounding the bias instead would change the choice.
        logits if bias is None else logits.to(bias.dtype),
        k=routing.top_k,
        bias=bias,
        k_group=top_groups,
        group_count=groups,
        group_select_mode=int(bias is not None),
        renorm=0,
        norm_type=int(sigmoid),
        routed_scaling_factor=routing.scale if sigmoid else 1.0,
        eps=1e-20,
    )
    # The operator renormalises sigmoid weights only.
    return (weights if sigmoid else _renormalized_and_scaled(weights, routing)), ids


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(f"this operator needs {what}")


def _renormalized_and_scaled(weights: Any, routing: Routing) -> Any:
    weights = weights.float()
    if routing.renormalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights * routing.scale
