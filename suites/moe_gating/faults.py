"""Faults in choosing experts."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vhil.workload import after_import, device_workers, fault, replacing, witness, wrapped

_ROUTERS = "vllm.model_executor.layers.fused_moe.router"
_ALONE = "test_router.py::test_router_follows_the_definition"
_FAMILY = "test_whole_models.py::test_family_matches_the_reference"
_GROUPED = f"{_ALONE}[grouped-sigmoid-256-bfloat16]"
_SOFTMAX = f"{_ALONE}[softmax-128-bfloat16]"

Routed = tuple[Any, Any]
# (settings and router_logits, a call of the real router that takes changes to those)
Tamper = Callable[[Any, Callable[..., Routed]], Routed]


def _tamper_with_routers(tamper: Tamper) -> None:
    def in_function(original: Any, *args: Any, **kwargs: Any) -> Routed:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        return tamper(SimpleNamespace(**given), lambda **changes: original(**given | changes))

    def in_router(
        original: Any,
        router: Any,
        hidden_states: Any,
        router_logits: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def route(router_logits: Any = router_logits, **changes: Any) -> Any:
            with mock.patch.dict(vars(router), changes):
                return original(router, hidden_states, router_logits, *args, **kwargs)

        return tamper(SimpleNamespace(**vars(router), router_logits=router_logits), route)

    @after_import(f"{_ROUTERS}.base_router")
    def patch(module: Any) -> None:
        # vllm-ascend calls the inner method, where there is one.
        name = (
            "_select_experts" if hasattr(module.BaseRouter, "_select_experts") else "select_experts"
        )
        setattr(module.BaseRouter, name, wrapped(getattr(module.BaseRouter, name), in_router))

    for worker in device_workers():
        for function in worker.router_functions:
            replacing(function)(in_function)


def _change_input(change: Callable[[Any], dict[str, Any]]) -> None:
    def tamper(gate: Any, route: Callable[..., Routed]) -> Routed:
        if changes := change(gate):
            witness()
        return route(**changes)

    _tamper_with_routers(tamper)


def _change_output(change: Callable[[Any, Any, Any], Routed | None]) -> None:
    def tamper(gate: Any, route: Callable[..., Routed]) -> Routed:
        routed = route()
        if changed := change(gate, *routed):
            witness()
        return changed or routed

    _tamper_with_routers(tamper)


@fault("M1", f"{_FAMILY}[moe]", r"fused gate", simulated=True)
def gate_has_no_kernel() -> None:
    """The gate refuses the start-up profile's shape, as a missing kernel does."""

    def refuse(gate: Any) -> dict[str, Any]:
        if len(gate.router_logits) > 512:
            witness()
            raise RuntimeError("call to the fused gate failed: no kernel for this chip")
        return {}

    _change_input(refuse)


@fault("M2", _GROUPED, r"wrong weights", size=1.0)
def bias_leaks_into_weights(size: float) -> None:
    """That share of the correction bias ends up in the weights."""

    def leak(gate: Any, weights: Any, ids: Any) -> Routed | None:
        if (bias := getattr(gate, "e_score_correction_bias", None)) is None:
            return None
        leaked = (
            gate.router_logits.float().sigmoid().gather(1, ids.long()) + size * bias[ids.long()]
        )
        return leaked / leaked.sum(1, keepdim=True) * weights.sum(1, keepdim=True), ids

    _change_output(leak)


@fault("M3", f"{_ALONE}[grouped-sigmoid-128-negative-bias-bfloat16]", r"outside the best groups")
def one_group_too_many() -> None:
    """The mask lets one more group through."""
    _change_input(
        lambda gate: (
            {"topk_group": gate.topk_group + 1}
            if (getattr(gate, "num_expert_group", None) or 1) > 1
            else {}
        )
    )


@fault("M4", _SOFTMAX, r"wrong weights")
def renormalisation_missed() -> None:
    """The chosen weights are not renormalised."""
    _change_input(lambda gate: {"renormalize": False})


@fault("M4", f"{_FAMILY}[shared_experts]", r"mismatch.*differs from the reference", size=1.5)
def routed_output_scaled(size: float) -> None:
    """The routed experts' output is too large by the size; 1.5 is a scale of 2.5 applied twice."""
    _change_output(lambda gate, weights, ids: (weights * (1 + size), ids))


@fault("M5", _SOFTMAX, r"NaN and Inf rows.*same expert twice")
def nan_row_repeats_an_expert() -> None:
    """A row of NaN gets expert 0 every time."""

    def repeat(gate: Any, weights: Any, ids: Any) -> Routed | None:
        rows = gate.router_logits.isnan().all(dim=1, keepdim=True)
        return (weights, ids.masked_fill(rows, 0)) if rows.any() else None

    _change_output(repeat)


@fault(
    "M6",
    "test_router.py::test_router_takes_zero_tokens[softmax-8-bfloat16]",
    r"numel\(\) == 0",
)
def zero_tokens_crash() -> None:
    """The gate takes the maximum of its input, which an empty batch lacks."""

    def shift(gate: Any) -> dict[str, Any]:
        if not len(gate.router_logits):
            witness()
            gate.router_logits.max()
        return {}

    _change_input(shift)


@fault("M7", _SOFTMAX, r"1025 tokens: row 1024")
def rows_past_1024_wrap() -> None:
    """Rows from 1,024 on get the first rows' experts."""

    def wrap(gate: Any, weights: Any, ids: Any) -> Routed | None:
        rows = [row % 1024 for row in range(len(ids))]
        return (weights[rows], ids[rows]) if len(ids) > 1024 else None

    _change_output(wrap)


@fault("M7", _SOFTMAX, r"all-negative logits")
def negative_rows_flattened() -> None:
    """The running maximum starts at zero, so an all-negative row looks level."""

    def flatten(gate: Any) -> dict[str, Any]:
        rows = (gate.router_logits < 0).all(dim=1, keepdim=True)
        return {"router_logits": gate.router_logits.masked_fill(rows, 0)} if rows.any() else {}

    _change_input(flatten)


@fault("M4", f"{_FAMILY}[moe]", r"mismatch.*differs from the reference", dtypes=("float32",))
def gate_weights_in_bfloat16() -> None:
    """The experts' weights are rounded to bfloat16."""
    _change_output(lambda gate, weights, ids: (weights.bfloat16().to(weights.dtype), ids))
