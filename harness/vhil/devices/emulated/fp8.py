"""The kernels for weights in FP8 with a scale for each block, by the names that vLLM calls."""

from typing import Any

import torch

from vhil.core.attach import hook
from vhil.devices.emulated.graphs import kernel

_ORACLE = "vllm.model_executor.layers.fused_moe.oracle.fp8"
_LARGEST = 448


def select_fp8_moe_backend(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    backend = hook(f"{_ORACLE}:Fp8MoeBackend").TRITON
    return backend, hook(f"{_ORACLE}:backend_to_kernel_cls")(backend)[0]


@kernel
def per_token_group_quant_fp8(values: Any, group_size: int, **_: Any) -> tuple[Any, Any]:
    groups = values.float().unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(dim=-1).clamp(min=1e-10) / _LARGEST
    steps = (groups / scales[..., None]).clamp(-_LARGEST, _LARGEST)
    return steps.flatten(-2).to(torch.float8_e4m3fn), scales


@kernel
def silu_and_mul_per_block_quant(both: Any, group_size: int, **_: Any) -> Any:
    gate, up = both.float().chunk(2, dim=-1)
    return per_token_group_quant_fp8(torch.nn.functional.silu(gate) * up, group_size)


@kernel
def w8a8_triton_block_scaled_mm(
    inputs: Any, weight: Any, input_scales: Any, weight_scales: Any, block: list[int], dtype: Any
) -> Any:
    rows = dequantized(inputs, input_scales, [1, block[1]])
    return (rows @ dequantized(weight, weight_scales, block).T).to(dtype)


def dequantized(steps: Any, scales: Any, block: list[int]) -> Any:
    spread = scales.repeat_interleave(block[0], dim=0).repeat_interleave(block[1], dim=1)
    return steps.float() * spread[: steps.shape[0], : steps.shape[1]]
