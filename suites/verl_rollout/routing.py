"""The experts that transformers' own routers choose."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def router_logits(model: Path, sequences: list[list[int]]) -> list[Any]:
    """For each sequence, an array of positions, layers and experts."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    layers: list[Any] = []
    for name, module in loaded.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda gate, x, _: layers.append(x[0] @ gate.weight.T))
    found = []
    with torch.no_grad():
        for sequence in sequences:
            loaded(torch.tensor([sequence]), use_cache=False)
            found.append(torch.stack([each.flatten(0, -2) for each in layers], dim=1).numpy())
            layers.clear()
    return found
