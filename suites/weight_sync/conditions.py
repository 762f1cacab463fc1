"""Models and engine options with state of their own, which a sync and a sleep must not lose."""

from typing import Any

import pytest

_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
_EP = {"enable_expert_parallel": True, "tensor_parallel": 2}
_DP_EP = {"enable_expert_parallel": True, "data_parallel": 2}
# It moves experts every few steps, and keeps a second copy of the busiest.
_BALANCING = {"window_size": 4, "step_interval": 8, "num_redundant_experts": 4, "use_async": False}
_EPLB = {**_EP, "enable_eplb": True, "eplb_config": _BALANCING}
_STAGES = {"pipeline_parallel_size": 2}
_GRAPHS = {"mode": "full_and_piecewise"}

# Each is a model's role, the engine's options and the capabilities that they need.
CONDITIONS: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "dense": ("dense", {}, ()),
    "moe": ("moe", {}, ()),
    "drafter": ("mtp", _MTP, ()),
    "drafter-graphs": ("mtp", _MTP | _GRAPHS, ("graphs",)),
    "drafter-dp2-ep": ("mtp", _MTP | _DP_EP, ("expert_parallel",)),
    "ep2": ("shared_experts", _EP, ("expert_parallel",)),
    "dp2-ep": ("moe", _DP_EP, ("expert_parallel",)),
    "dp2-ep-graphs": ("moe", _DP_EP | _GRAPHS, ("expert_parallel", "graphs")),
    "balanced-experts": ("moe", _EPLB, ("expert_load_balancing",)),
    "block_fp8": ("block_fp8", {}, ("block_fp8",)),
    "block_fp8-graphs": ("block_fp8", _GRAPHS, ("block_fp8", "graphs")),
    "block_fp8-dp2-ep": ("block_fp8", _DP_EP, ("block_fp8", "expert_parallel")),
    "mxfp8": ("mxfp8", {"quantization": "ascend"}, ("mxfp8",)),
    "w8a8": ("w8a8", {"quantization": "ascend"}, ("w8a8",)),
    "recurrent": ("recurrent", {}, ("bfloat16",)),
    "recurrent-graphs": ("recurrent", _GRAPHS, ("bfloat16", "graphs")),
    "pp2": ("dense", _STAGES, ()),
    "pp2-tied": ("tied", _STAGES, ()),
    "pp2-graphs": ("moe", _STAGES | _GRAPHS, ("graphs",)),
}


def condition(name: str, level: int = 0, nightly: bool = False, id: str | None = None) -> Any:
    """A test's parameter, with its marks. A `level` of sleep comes before the name."""
    _, options, needs = CONDITIONS[name]
    marks = [pytest.mark.needs(need) for need in needs] + [pytest.mark.nightly] * nightly
    if options.keys() & {"tensor_parallel", "data_parallel", "pipeline_parallel_size"}:
        marks.append(pytest.mark.devices(2))
    if not level:
        return pytest.param(name, marks=marks)
    marks.append(pytest.mark.needs("sleep" if level == 1 else "deep_sleep"))
    return pytest.param(level, name, marks=marks, id=id)
