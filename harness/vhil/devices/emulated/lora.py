"""The two Triton kernels under vLLM's GPU wrapper for LoRA, by the names that it calls."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vhil.devices.emulated.graphs import check_access


def _tokens_by_adapter(metadata: list[Tensor], rows: int) -> Iterator[tuple[int, Any]]:
    order, counts, starts, slots = metadata
    for index, slot in enumerate(slots.tolist()):
        if slot >= 0:
            tokens = order[int(starts[index]) :][: int(counts[index])].long()
            check_access((tokens < rows).all(), "LoRA's metadata names a row past the batch")
            yield slot, tokens


# As operators, each is one launch to a graph, and the compiler does not look inside.
@torch.library.custom_op("vhil::lora_shrink", mutates_args=["output"])
def _shrink(
    inputs: Tensor, weights: list[Tensor], output: Tensor, metadata: list[Tensor], scale: float
) -> None:
    output.zero_()
    for slot, tokens in _tokens_by_adapter(metadata, rows=len(inputs)):
        for part, weight in zip(output, weights, strict=True):
            product = inputs[tokens] @ weight[slot].flatten(0, -2).T
            part[tokens] = scale * product.to(part.dtype)


@torch.library.custom_op("vhil::lora_expand", mutates_args=["output"])
def _expand(
    inputs: Tensor,
    weights: list[Tensor],
    output: Tensor,
    metadata: list[Tensor],
    start: int,
    add: bool,
) -> None:
    for slot, tokens in _tokens_by_adapter(metadata, rows=len(output)):
        columns = output[:, start:]
        for part, weight in zip(inputs, weights, strict=True):
            product = part[tokens].to(weight.dtype) @ weight[slot].flatten(0, -2).T
            width = min(product.shape[1], columns.shape[1])
            earlier = columns[tokens, :width] if add else 0
            columns[tokens, :width] = (earlier + product[:, :width]).to(output.dtype)
            columns = columns[:, width:]


def lora_shrink(inputs: Any, weights: Any, output: Any, _: Any, *rest: Any) -> None:
    _shrink(inputs, list(weights), output, list(rest[:4]), float(rest[-1]))


def lora_expand(
    inputs: Any,
    weights: Any,
    output: Any,
    _: Any,
    *rest: Any,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    _expand(inputs, list(weights), output, list(rest[:4]), offset_start, add_inputs)
