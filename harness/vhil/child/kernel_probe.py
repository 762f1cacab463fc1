"""The one real kernel that `vhil doctor` runs."""

import torch

from vhil.child.context import current


def multiply(left: list[list[int]], right: list[list[int]]) -> list[list[float]]:
    """The matrix product, on the first leased device and in the target's dtype."""
    context = current()
    device, dtype = context.worker.select(0), getattr(torch, context.dtype)
    first, second = (torch.tensor(rows, dtype=dtype).to(device) for rows in (left, right))
    product: list[list[float]] = (first @ second).cpu().float().tolist()
    return product
