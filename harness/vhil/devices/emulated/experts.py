"""The kernels under vLLM's routers and its Triton experts, by the names that vLLM calls."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vhil.core.attach import hook
from vhil.devices.emulated.fp8 import dequantized
from vhil.devices.emulated.graphs import check_access, kernel

_ORACLE = "vllm.model_executor.layers.fused_moe.oracle.unquantized"
_NOT_ON_THIS_RANK = -1

# All that the experts' Python reads of `triton.language`.
tl = SimpleNamespace(float32=torch.float32, float16=torch.float16, bfloat16=torch.bfloat16)


def select_unquantized_moe_backend(moe_config: Any) -> tuple[Any, Any]:
    backend = hook(f"{_ORACLE}:UnquantizedMoeBackend").TRITON
    return backend, hook(f"{_ORACLE}:backend_to_kernel_cls")(backend)


def _gate(score: Callable[[Any], Any]) -> Callable[..., None]:
    def top_k(
        weights: Any, ids: Any, _: Any, logits: Any, renormalize: bool = False, bias: Any = None
    ) -> None:
        scores = score(logits.float())
        chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
        picked = scores.gather(1, chosen)
        weights.copy_(picked / picked.sum(1, keepdim=True) if renormalize else picked)
        ids.copy_(chosen)

    return kernel(top_k)


topk_softmax = _gate(lambda logits: logits.softmax(-1))
topk_sigmoid = _gate(torch.sigmoid)


@kernel
def eplb_map_to_physical_and_record(
    topk_ids: Any,
    expert_load_view: Any,
    logical_to_physical_map: Any,
    logical_replica_count: Any,
    record_enabled: Any,
    num_unpadded_tokens: Any = None,
) -> Any:
    """Tokens take an expert's replicas in turn, and each replica's tokens are counted."""
    logical = topk_ids.long()
    replica = torch.arange(len(logical))[:, None] % logical_replica_count[logical].clamp(min=1)
    check_access(
        (replica < logical_to_physical_map.shape[1]).all(), "an expert has no such replica"
    )
    physical = logical_to_physical_map[logical, replica]
    if record_enabled:
        real = physical[:num_unpadded_tokens].flatten()
        real = real[(real >= 0) & (real < len(expert_load_view))]
        expert_load_view += real.bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


@kernel
def moe_align_block_size(
    topk_ids: Any,
    experts: int,
    block_size: int,
    sorted_ids: Any,
    block_experts: Any,
    padded_count: Any,
    expert_map: Any = None,
) -> None:
    """Sorts the (token, choice) pairs by expert, and pads each expert's to whole blocks."""
    ids = topk_ids.flatten().long()
    check_access(((ids >= 0) & (ids < experts)).all(), "a token was routed to no expert")
    ids = ids if expert_map is None else expert_map[ids]
    sorted_ids.fill_(len(ids))
    block_experts.fill_(_NOT_ON_THIS_RANK)
    block = 0
    for expert in ids[ids >= 0].unique().tolist():
        [pairs] = (ids == expert).nonzero(as_tuple=True)
        sorted_ids[block * block_size :][: len(pairs)] = pairs
        blocks = -(-len(pairs) // block_size)
        block_experts[block : block + blocks] = expert
        block += blocks
    padded_count.fill_(block * block_size)


@kernel
def invoke_fused_moe_triton_kernel(
    inputs: Any,
    weights: Any,
    output: Any,
    input_scale: Any,
    weight_scale: Any,
    topk_weights: Any,
    sorted_ids: Any,
    block_experts: Any,
    padded_count: Any,
    multiply: bool,
    top_k: int,
    config: dict[str, Any],
    B_bias: Any = None,
    block_shape: list[int] | None = None,
    **_: Any,
) -> None:
    """One matrix product for each (token, choice) pair, with that pair's expert."""
    rows = output.flatten(0, 1)
    if block_shape:
        inputs = dequantized(inputs, input_scale, [1, block_shape[1]])
    if sorted_ids is None:
        pairs, experts = torch.arange(len(rows)), block_experts
    else:
        pairs = sorted_ids[: int(padded_count)].long()
        experts = block_experts.repeat_interleave(config["BLOCK_SIZE_M"])[: len(pairs)]
        pairs, experts = pairs[pairs < len(rows)], experts[pairs < len(rows)]
    for expert in experts.unique().tolist():
        chosen = pairs[experts == expert]
        if expert == _NOT_ON_THIS_RANK:
            rows[chosen] = 0
            continue
        check_access(0 <= expert < len(weights), f"this rank holds no expert {expert}")
        bias = None if B_bias is None else B_bias[expert]
        weight = weights[expert]
        weight = dequantized(weight, weight_scale[expert], block_shape) if block_shape else weight
        product = torch.nn.functional.linear(inputs[chosen // top_k], weight, bias)
        scaled = product * topk_weights.flatten()[chosen, None] if multiply else product
        rows[chosen] = scaled.to(rows.dtype)


@kernel
def moe_sum(choices: Any, output: Any) -> None:
    output.copy_(choices.sum(1))


@kernel
def swigluoai_and_mul(output: Any, both: Any, alpha: float = 1.702, limit: float = 7.0) -> None:
    """gpt-oss's activation, whose gate and up values alternate."""
    gate, up = both.float().unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=limit)
    output.copy_(gate * (alpha * gate).sigmoid() * (1 + up.clamp(-limit, limit)))
