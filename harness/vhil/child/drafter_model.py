"""Gives a random model an MTP layer whose drafts are accepted about half of the time."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

# So large that the last token has most of the say in the next, and one layer can guess that.
EMBEDDING_SIZE = 5.0


def make_last_layer_a_drafter(folder: Path, seed: int) -> None:
    config = json.loads((folder / "config.json").read_text())
    config["num_hidden_layers"] -= 1
    tensors = load_file(folder / "model.safetensors")
    width, final_norm = config["hidden_size"], tensors["model.norm.weight"]
    generator = torch.Generator().manual_seed(seed)
    enorm, hnorm = 1 + torch.randn(2, width, generator=generator).clamp(-2, 2) / 4
    from_hidden = torch.randn(width, width, generator=generator) * width**-0.5 / 2
    own = {
        "enorm": enorm,
        "hnorm": hnorm,
        "eh_proj": torch.cat([torch.diag(EMBEDDING_SIZE / enorm), from_hidden], dim=1),
        "shared_head.norm": final_norm,
    }
    for name, tensor in own.items():
        key = f"model.layers.{config['num_hidden_layers']}.{name}.weight"
        tensors[key] = tensor.to(final_norm.dtype, copy=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
