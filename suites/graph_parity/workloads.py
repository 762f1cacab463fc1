"""Runs inside vLLM's workers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from vhil.workload import hook, member, missing, model_of, moe_entries

# What torch.compile relies on: the declared mutations and aliases, and the fake kernel's shapes.
_CHECKS = ("test_schema", "test_faketensor")
_LAYER_OPERATOR = "moe_forward"


class _CheckingMoeOperators(TorchDispatchMode):
    """Checks each MoE operator where it is called, since it needs the layer's forward context."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[str, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" and "moe" in func.name():
            self.check(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def check(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if operator.name() in self.findings:
            return
        context = hook("vllm.forward_context:get_forward_context")()
        self.findings[operator.name()] = ""
        if _LAYER_OPERATOR in operator.name():
            _randomise([*args, *kwargs.values()])
        # Only operators with a fake kernel are ever traced; the rest run inside those.
        for test in _CHECKS if operator.namespace == "vllm" else _CHECKS[:1]:
            before = dict(vars(context))  # A call moves the context on to the next layer.
            with _disable_current_modes():
                outcome = torch.library.opcheck(
                    operator, args, kwargs, test_utils=test, raise_exception=False
                )[test]
            vars(context).update(before)
            if outcome != "SUCCESS":
                self.findings[operator.name()] += f"{test}: {outcome}"


def check_moe_operators(worker: Any) -> dict[str, str]:
    """Each operator that was checked, and what is wrong with it, if anything."""
    checking = _CheckingMoeOperators()
    for owner, name in moe_entries(model_of(worker)):
        # A CPU calls the function behind the operator directly, which would leave it unchecked.
        entry = getattr(owner, name)
        if inspect.isfunction(entry):
            operator = member(torch.ops.vllm, entry.__name__.lstrip("_"))
            setattr(owner, name, _checked_first(checking, operator.default, entry))
    with checking:
        worker.execute_dummy_batch()
    if not any(_LAYER_OPERATOR in name for name in checking.findings):
        raise missing(f"{_LAYER_OPERATOR} operator in its MoE layers")
    return checking.findings


def _randomise(activations: list[Any]) -> None:
    """A dummy batch's activations may be all zero or NaN, and a write to those can go unseen."""
    generator = torch.Generator().manual_seed(0)
    for tensor in activations:
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator, device="cpu"))


def _checked_first(
    checking: _CheckingMoeOperators, operator: Any, entry: Callable[..., Any]
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        checking.check(operator, args, kwargs)
        return entry(*args, **kwargs)

    return call
