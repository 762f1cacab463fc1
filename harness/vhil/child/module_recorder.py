"""Records what goes into and comes out of each module, in one of vLLM's workers."""

import contextlib
import inspect
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vhil.child.model_outline import decoder_layers, kind_of, outline
from vhil.child.model_runner import model_of
from vhil.core.attach import hook, member

Point = tuple[str, str]
"""A module's name in the outline, and `input` or `output`."""

FIRST: Point = "layers.0", "input"
LOGITS: Point = "lm_head", "output"


@dataclass
class Recorded:
    """One rank's tensors, each with a row for every position."""

    kinds: dict[str, str]
    values: dict[Point, Any]
    shares: dict[Point, Any]
    """What this rank gave to the all-reduce that came just before."""
    logit_positions: list[int]
    """Only these have a row of logits."""


class _Recorder:
    def __init__(self, worker: Any) -> None:
        model = model_of(worker)
        self._steps: list[int] = []
        self.hooks = contextlib.ExitStack()
        self._kinds: dict[str, str] = {}
        self._values: dict[Point, list[Any]] = defaultdict(list)
        self._shares: dict[Point, list[Any]] = defaultdict(list)
        self._reduced: list[Any] = []
        self._logits: dict[int, Any] = {}
        layers = set(decoder_layers(model)[0])
        for name, module in outline(model).items():
            self._kinds[name] = kind_of(module)
            before, after = (
                partial(self._before, name),
                partial(self._after, name, module in layers),
            )
            self.hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self.hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
        self._wrap(worker, "execute_model", self._step)
        self._wrap(model, "compute_logits", self._compute_logits)
        if (group := hook("vllm.distributed.parallel_state:get_tp_group")()).world_size > 1:
            self._wrap(group, "all_reduce", self._all_reduce)

    def result(self) -> Recorded:
        # A runner may pad a step with further rows.
        padded = [len(first) if first.ndim == 2 else 0 for first in self._values[FIRST]]
        padded = padded if len(padded) == len(self._steps) else self._steps
        steps = [(tokens, max(tokens, n)) for tokens, n in zip(self._steps, padded, strict=True)]
        values, shares = _by_position(self._values, steps), _by_position(self._shares, steps)
        if self._logits:
            values[LOGITS] = torch.cat(list(self._logits.values()))
        return Recorded(self._kinds, values, shares, list(self._logits))

    def _wrap(self, owner: Any, name: str, wrapper: Any) -> None:
        wrapped = partial(wrapper, member(owner, name))
        self.hooks.enter_context(mock.patch.object(owner, name, wrapped))

    def _step(self, execute_model: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if tokens := getattr(scheduled, "total_num_scheduled_tokens", 0):
            self._steps.append(tokens)
        return execute_model(scheduled, *args, **kwargs)

    def _before(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        given = _activations(module, args, kwargs)
        residual = given.pop("residual", None)
        given.pop("output", None)
        if given:
            self._keep((name, "input"), next(iter(given.values())), residual)

    def _after(
        self, name: str, is_layer: bool, module: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        if result is None:  # It wrote into a buffer.
            result = _activations(module, args, kwargs).get("output")
        first, second, *_ = (*result, None) if isinstance(result, tuple) else (result, None)
        if _is_activation(first):
            # A layer leaves adding its residual to the next layer's norm.
            self._keep((name, "output"), first, second if is_layer else None)

    def _keep(self, point: Point, value: Any, residual: Any) -> None:
        """Copies, since a fused norm overwrites its inputs."""
        if _is_activation(residual) and residual.shape == value.shape:
            value = value.float() + residual.float()
        self._values[point].append(value.detach().to("cpu", copy=True))
        if shares := [share for share in self._reduced if share.numel() == value.numel()]:
            self._shares[point].append(sum(share.flatten() for share in shares))
        self._reduced.clear()

    def _all_reduce(self, all_reduce: Any, share: Any, *args: Any, **kwargs: Any) -> Any:
        self._reduced.append(share.detach().to("cpu", torch.float32, copy=True))
        return all_reduce(share, *args, **kwargs)

    def _compute_logits(self, compute_logits: Any, *args: Any, **kwargs: Any) -> Any:
        logits = compute_logits(*args, **kwargs)
        if logits is not None:
            self._logits[sum(self._steps) - 1] = logits[-1:].detach().to("cpu", copy=True)
        return logits


def _activations(module: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = inspect.signature(getattr(module, "forward_native", module.forward)).parameters
    names = [*parameters, *map(str, range(len(args)))]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if _is_activation(value)}


def _is_activation(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _by_position(calls: dict[Point, list[Any]], steps: list[tuple[int, int]]) -> dict[Point, Any]:
    """Leaves out a module that did not run once a step, on all of that step's tokens."""
    rows = {}
    for point, tensors in calls.items():
        paired = list(zip(tensors, steps, strict=False))
        widths = {tensor.numel() / size for tensor, (_, size) in paired}
        if len(tensors) == len(steps) and len(widths) == 1 and widths.pop().is_integer():
            rows[point] = torch.cat(
                [each.reshape(size, -1)[:tokens] for each, (tokens, size) in paired]
            )
    return rows


def start(worker: Any) -> None:
    worker.vhil_recorder = _Recorder(worker)


def finish(worker: Any, folder: Path) -> Path:
    recorder: _Recorder = vars(worker).pop("vhil_recorder")
    recorder.hooks.close()
    torch.save(recorder.result(), path := folder / f"rank-{worker.rank}.pt")
    return path
