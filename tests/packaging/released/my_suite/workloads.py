import torch

from vhil import child_context


def sum_of_ones(length: int) -> float:
    device = child_context().worker.select(0)
    return torch.ones(length, device=device).sum().item()
