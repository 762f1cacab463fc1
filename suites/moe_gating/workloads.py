"""Calls a router alone."""

import cProfile
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vhil import Routed, Routing, Unsupported, child_context

# 8,192 is vLLM's usual start-up profile, where a gate first meets a large input.
_TOKEN_COUNTS = (1, 1024, 1025, 8192)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or "topk" in func.name():
            self.names.add(func.name())
        return func(*args, **(kwargs or {}))


def _logits(routing: Routing, generator: Any) -> dict[str, Any]:
    experts = routing.experts

    def normal(tokens: int) -> Any:
        return torch.randn(tokens, experts, generator=generator) * 1.5

    poisoned = normal(64)
    poisoned[3], poisoned[17, ::2] = float("nan"), float("nan")
    poisoned[30], poisoned[41], poisoned[63, 1] = float("inf"), float("-inf"), float("inf")
    return {
        **{f"{tokens} tokens": normal(tokens) for tokens in _TOKEN_COUNTS},
        "all-negative logits": -normal(256).abs() - 2,
        "tied logits": torch.cat([normal(63).round(), torch.zeros(1, experts)]),
        "NaN and Inf rows": poisoned,
        # Beyond what a softmax survives without subtracting the maximum.
        **({"large logits": normal(32) + 100} if routing.scoring == "softmax" else {}),
    }


def route(
    routing: Routing,
    dtype: str,
    bias_centre: float | None,
    seed: int,
    empty: bool,
    vendor: str = "",
) -> tuple[list[Routed], list[str], dict[str, list[str]]] | str:
    """Returns why `vendor`'s operator does not apply, or else three things.

    They are the calls, the operators that ran, and for each function under `torch.compile`, the
    inputs on which it ran uncompiled.
    """
    worker = child_context().worker
    device = worker.select(0)
    router = worker.vendor_routers()[vendor] if vendor else worker.engine_router()
    generator = torch.Generator().manual_seed(seed)
    bias = None
    if bias_centre is not None:
        bias = bias_centre + torch.randn(routing.experts, generator=generator) / 4
    inputs = {"0 tokens": torch.zeros(0, routing.experts)} if empty else _logits(routing, generator)

    def call(label: str, drawn: Any) -> Routed:
        logits = drawn.to(getattr(torch, dtype))
        weights, ids = router(
            routing,
            logits.to(device, copy=True),
            None if bias is None else bias.to(device, copy=True),
        )
        # A bad launch often shows only at the next one.
        torch.ones(8, device=device).sum()
        worker.synchronize()
        exact_bias = None if bias is None else bias.double().numpy()
        arrays = weights.cpu().double().numpy(), ids.cpu().long().numpy()
        return Routed(label, logits.double().numpy(), exact_bias, *arrays)

    # Cases share this process, and Dynamo gives up on a function that it has compiled 8 times.
    torch.compiler.reset()
    try:
        calls = [call(label, drawn) for label, drawn in inputs.items()]
    except Unsupported as reason:
        return str(reason)
    except torch._dynamo.exc.TorchRuntimeError as error:
        # Its first line is the same for every error in traced code, so the error itself is shown.
        try:
            with torch.compiler.set_stance("force_eager"):
                for label, drawn in inputs.items():
                    call(label, drawn)
        except RuntimeError as plain:
            raise plain from None
        raise error
    # Dynamo would skip for good any function that it met under a dispatch mode.
    with torch.compiler.set_stance("force_eager"), _Operators() as operators:
        reached = _interpreted(call, *next(iter(inputs.items())))
    uncompiled: dict[str, list[str]] = {}
    for code in filter(_is_under_compile, reached):
        uncompiled[code.co_name] = [
            label for label, drawn in inputs.items() if code in _interpreted(call, label, drawn)
        ]
    return calls, sorted(operators.names), uncompiled


def _interpreted(function: Callable[..., object], *args: Any) -> set[CodeType]:
    """The code that a call runs. What Dynamo has compiled runs as other code than its own."""
    # A profiler written in Python would itself be traced by Dynamo.
    with cProfile.Profile() as profile:
        function(*args)
    return {entry.code for entry in profile.getstats() if isinstance(entry.code, CodeType)}


def _is_under_compile(code: CodeType) -> bool:
    named: Any = getattr(inspect.getmodule(code), "__dict__", {}).get(code.co_name)
    return hasattr(named, "get_compiler_config") and inspect.unwrap(named).__code__ is code


def _routing_functions(work: Callable[[], object]) -> set[str]:
    called = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("vllm") and ("topk" in name or "select_experts" in name):
            called.add(f"{module}.{name}")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return called


def functions_behind_both(worker: Any, routing: Routing) -> tuple[set[str], set[str]]:
    """The routing functions that the router alone calls, and those that a live model calls."""
    logits = torch.randn(4, routing.experts, device=worker.device)
    router = child_context().worker.engine_router()
    alone = _routing_functions(lambda: router(routing, logits, None))
    return alone, _routing_functions(worker.execute_dummy_batch)
