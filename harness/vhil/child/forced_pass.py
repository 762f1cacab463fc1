"""Runs transformers with each module's input and output replaced by the engine's."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from vhil.child.model_outline import decoder_layers, outline, parts_of
from vhil.child.module_recorder import FIRST, LOGITS, Point
from vhil.child.near_ties import NearTies

# Moving one value in eight by a step is about as much error as rounding them all once more.
_SHARE_MOVED = 1 / 8


class ForcedPass:
    """What the reference computed for each point from the engine's values at those before it."""

    def __init__(
        self, model: Any, forced: Mapping[Point, Any], ties: NearTies, jitter: bool = False
    ) -> None:
        self.values: dict[Point, Any] = {}
        """In the order in which they were computed."""
        self.culprits: dict[Point, Any] = {}
        """The module that made each point of the one before."""
        self.choices: dict[Point, slice] = {}
        """The router's choices that lie between each point and its layer's input."""
        self.ran: dict[str, None] = {}
        self.encoder: Any = None
        self._model, self._forced, self._ties = model, forced, ties
        self._generator = torch.Generator().manual_seed(0) if jitter else None
        self._layers, self._decoder = decoder_layers(model)
        self._open: list[Any] = []
        self._began: set[Any] = set()
        self._ended: list[Any] = []
        self._layer_began = 0

    def run(self, inputs: Mapping[str, Any], routing: Any) -> "ForcedPass":
        self._positions = inputs["input_ids"].shape[1]
        watched = {module: name for name, module in outline(self._model).items()}
        with contextlib.ExitStack() as hooks, routing:
            for module, name in watched.items():
                before, after = partial(self._before, name), partial(self._after, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            for _, part in parts_of(self._model.base_model):
                if part not in watched and self._decoder not in part.modules():
                    hooks.enter_context(part.register_forward_hook(self._note_encoder))
            logits = self._model(**inputs, use_cache=False).logits
        self._note(LOGITS, logits[0], self._model.get_output_embeddings() or self._model)
        return self

    def _note_encoder(self, module: Any, args: Any, result: Any) -> None:
        if self.encoder is None and not isinstance(module, torch.nn.Embedding):
            self.encoder = module

    def _before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        point = name, "input"
        self.ran[name] = None
        around = self._open[-1] if self._open else self._decoder
        if not self._open and not any(layer in self._began for layer in self._layers):
            around = self._model.get_input_embeddings()
        self._began.add(module)
        if args:
            args = (self._force(point, args[0], around), *args[1:])
        elif "hidden_states" in kwargs:
            kwargs["hidden_states"] = self._force(point, kwargs["hidden_states"], around)
        self._open.append(module)
        return args, kwargs

    def _after(self, name: str, module: Any, args: Any, result: Any) -> Any:
        self._open.pop()
        point = name, "output"
        if isinstance(result, tuple):
            result = (self._force(point, result[0], module), *result[1:])
        else:
            result = self._force(point, result, module)
        if point not in self.values:
            inside = set(module.modules())
            self._ended = [*(each for each in self._ended if each not in inside), module]
        return result

    def _force(self, point: Point, value: Any, culprit: Any) -> Any:
        theirs = self._forced.get(point)
        if theirs is None or point in self.values or not isinstance(value, torch.Tensor):
            return value
        if theirs.numel() != value.numel():
            return value
        # Heads may come before positions.
        axis = value.shape.index(self._positions) if self._positions in value.shape else 0
        ours = value.movedim(axis, 0)
        self._note(point, ours.reshape(self._positions, -1), culprit)
        theirs = theirs.to(value.dtype, copy=True).reshape(ours.shape).movedim(0, axis)
        return self._moved(theirs) if self._generator else theirs

    def _note(self, point: Point, rows: Any, culprit: Any) -> None:
        self.values[point] = rows.to(torch.float32, copy=True)
        # Where one module that could not be compared lies in between, it is the likely cause.
        between = point[1] == "input" or culprit in self._layers
        alone = len(self._ended) == 1 and between and point != FIRST
        self.culprits[point] = self._ended[0] if alone else culprit
        self.choices[point] = slice(self._layer_began, self._ties.choices)
        self._ended = []
        if not self._open:  # All that follows is computed from this point alone.
            self._layer_began = self._ties.choices

    def _moved(self, value: Any) -> Any:
        draw = torch.rand(value.shape, generator=self._generator)
        towards = torch.where(draw < _SHARE_MOVED / 2, torch.inf, -torch.inf).to(value.dtype)
        return torch.where(draw < _SHARE_MOVED, value.nextafter(towards), value)
