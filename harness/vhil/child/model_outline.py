"""Finds a model's layers, norms, attention and MLPs by structure, in vLLM or in transformers."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vhil.core.attach import missing

_ENCODER = re.compile(r"vis(ion|ual)|audio")
_MIXES_TOKENS = re.compile(r"Attention|Attn|Mixer|Mamba|DeltaNet|Conv$|MLA")
_NORM = re.compile(r"Norm(?!.*(Attention|Linear))")


def decoder_layers(model: Any) -> tuple[Any, Any]:
    """The list of decoder layers, and the module that has it."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not _ENCODER.search(name)
    ]
    if not lists:
        raise missing(f"list of layers in {type(model).__name__}")
    name, layers = max(lists, key=lambda each: sum(p.numel() for p in each[1].parameters()))
    return layers, model.get_submodule(name.rpartition(".")[0])


def outline(model: Any) -> dict[str, Any]:
    """By a name that is the same whatever the decoder and its list of layers are called."""
    layers, decoder = decoder_layers(model)
    found = {name: child for name, child in decoder.named_children() if kind_of(child) == "norm"}
    for index, layer in enumerate(layers):
        found[f"layers.{index}"] = layer
        for name, part in parts_of(layer):
            found[f"layers.{index}.{name}"] = part
            for inner_name, inner in part.named_modules():
                if inner_name and kind_of(inner) == "norm":
                    found[f"layers.{index}.{name}.{inner_name}"] = inner
    return found


def parts_of(module: Any) -> Iterator[tuple[str, Any]]:
    """Its children that compute something of their own, which a dropout does not."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList):
            yield from ((f"{name}.{index}", each) for index, each in parts_of(child))
        elif kind_of(child) == "norm" or next(child.parameters(), None) is not None:
            yield name, child


def kind_of(module: Any) -> str:
    name = type(module).__name__
    if _NORM.search(name):
        return "norm"
    if _MIXES_TOKENS.search(name):
        return "attention"
    return "mlp" if next(module.children(), None) is not None else "linear"


def pair(ours: Mapping[str, str], theirs: Mapping[str, str]) -> dict[str, str]:
    """Each has kinds by name. Those of one name pair up, and then what is left of one kind."""
    pairs = {name: name for name in ours if name in theirs}
    for name in sorted(ours, key=lambda name: name.count(".")):
        parent, _, own = name.rpartition(".")
        their_parent = pairs.get(parent, parent)
        if name in pairs:
            continue
        if f"{their_parent}.{own}" in theirs:
            pairs[name] = f"{their_parent}.{own}"
            continue
        left = _children(ours, parent, ours[name], set(pairs))
        free = _children(theirs, their_parent, ours[name], set(pairs.values()))
        if len(left) == len(free):
            pairs.update(zip(left, free, strict=True))
    return pairs


def _children(kinds: Mapping[str, str], parent: str, kind: str, taken: set[str]) -> list[str]:
    inside = (name for name in kinds if name.rpartition(".")[0] == parent)
    return [name for name in inside if kinds[name] == kind and name not in taken]


class CheckpointNames:
    """transformers renames some modules as it loads them, so these are found by their weights."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._own: dict[Any, str] = {module: name for name, module in model.named_modules()}
        self._by_values: dict[object, str] = {}
        self._prefixes: set[str] = set()
        for shard in folder.glob("*.safetensors"):
            with safe_open(shard, "pt") as file:
                for key in file.keys():  # noqa: SIM118  It is no dict.
                    parts = key.split(".")
                    self._prefixes.update(".".join(parts[:end]) for end in range(len(parts)))
                    if shape := (tensor := file.get_slice(key)).get_shape():
                        self._by_values[_signature(shape, tensor)] = key

    def of(self, module: Any) -> str:
        own = self._own[module]
        if own in self._prefixes or own == "lm_head":
            return own
        for name, tensor in module.named_parameters():
            if tensor.ndim and (key := self._by_values.get(_signature(tensor.shape, tensor))):
                return key.rsplit(".", name.count(".") + 1)[0]
        return own


def _signature(shape: Any, tensor: Any) -> object:
    first = tensor[:] if len(shape) == 1 else tensor[:1]
    return tuple(shape), first.detach().flatten()[:4096].float().numpy().tobytes()
