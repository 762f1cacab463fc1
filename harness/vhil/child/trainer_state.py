"""A checkpoint as a trainer holds it, and as verl hands that to the sender."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from vhil.core.attach import import_if_present

_FIRST_EXPERT = re.compile(r"(.*\.mlp\.experts)\.0\.gate_proj\.weight")


def trainer_state(model: Path) -> dict[str, Any]:
    state = {}
    for shard in sorted(model.glob("*.safetensors")):
        state.update(load_file(shard))
    # A checkpoint holds a tied tensor once, and a trainer under both names.
    if "model.embed_tokens.weight" in state:
        state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    return state


def as_verl_sends(state: dict[str, Any], model: Path) -> Iterable[tuple[str, Any]]:
    """transformers 5 packs a layer's experts into two tensors, which verl takes apart again."""
    unfuse = getattr(import_if_present("verl.workers.engine.fsdp.utils"), "unfuse_moe_params", None)
    if unfuse is None:
        return state.items()
    for layer in [found[1] for found in map(_FIRST_EXPERT.fullmatch, state) if found]:
        gate, up, down = (_stacked(state, layer, part) for part in ("gate", "up", "down"))
        state[f"{layer}.gate_up_proj"], state[f"{layer}.down_proj"] = torch.cat([gate, up], 1), down
    model_type = json.loads((model / "config.json").read_text())["model_type"]
    return list(unfuse(iter(state.items()), model_type))


def _stacked(state: dict[str, Any], layer: str, part: str) -> Any:
    experts: list[Any] = []
    while (name := f"{layer}.{len(experts)}.{part}_proj.weight") in state:
        experts.append(state.pop(name))
    return torch.stack(experts)
