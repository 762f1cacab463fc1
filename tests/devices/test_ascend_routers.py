"""The Ascend routers on a CPU, with stand-ins for torch_npu and for vllm-ascend's layouts."""

import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from vhil.core.device_worker import Routing, Unsupported
from vhil.core.errors import CannotAttach
from vhil.devices.ascend.routers import engine_router, vendor_routers

A2, P310 = "Ascend910B3", "Ascend310P3"
GENERAL, SOFTMAX = "npu_moe_gating_top_k", "npu_moe_gating_top_k_softmax"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def gating_top_k_softmax(x, finished=None, k=1):
    return (*x.float().softmax(-1).topk(k), None)


def gating_top_k(
    x, k, *, bias, k_group, group_count, group_select_mode, renorm, norm_type, **scaling
):
    """As torch_npu's manual describes it."""
    assert renorm == 0
    assert bias is None or bias.dtype == x.dtype
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    ranked = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    of_group = ranked.topk(1 + group_select_mode).values.sum(-1)
    dropped = of_group < of_group.topk(k_group).values[:, -1:]
    ids = ranked.masked_fill(dropped[..., None], -np.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + scaling["eps"])
    return weights * scaling["routed_scaling_factor"], ids.int(), scores


@pytest.fixture
def operators(monkeypatch):
    stand_in = SimpleNamespace(**{GENERAL: gating_top_k, SOFTMAX: gating_top_k_softmax})
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)


def meaning(routing, row, bias):
    """Expert to weight for one token."""
    scores = 1 / (1 + np.exp(-row))
    if routing.scoring == "softmax":
        scores = np.exp(row) / np.exp(row).sum()
    ranked = scores if bias is None else scores + bias
    groups = np.split(np.arange(routing.experts), routing.groups or 1)
    groups.sort(key=lambda group: -sum(sorted(ranked[group])[-1 if bias is None else -2 :]))
    candidates = np.concatenate(groups[: routing.top_groups or 1])
    chosen = sorted(candidates, key=lambda expert: -ranked[expert])[: routing.top_k]
    total = scores[chosen].sum() if routing.renormalize else 1
    return {int(expert): scores[expert] / total * routing.scale for expert in chosen}


@pytest.mark.parametrize(
    ("name", "routing", "biased"),
    [
        (SOFTMAX, Routing(16, 4, scale=2.5), False),
        (SOFTMAX, Routing(16, 4, renormalize=False), False),
        (GENERAL, Routing(16, 4, scale=2.5), False),
        (GENERAL, Routing(16, 4, renormalize=False, scale=2.5), True),
        (GENERAL, Routing(32, 4, groups=8, top_groups=2), False),
        (GENERAL, Routing(32, 4, "sigmoid", groups=8, top_groups=2, scale=2.5), True),
    ],
)
def test_a_vendor_operator_means_the_given_routing(torch, operators, name, routing, biased):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, routing.experts, generator=generator)
    bias = torch.randn(routing.experts, generator=generator) / 4 if biased else None
    logits = logits.bfloat16() if biased else logits
    weights, ids = vendor_routers(A2)[name](routing, logits, bias)
    for row, its_weights, its_ids in zip(logits.double().numpy(), weights, ids, strict=True):
        expected = meaning(routing, row, None if bias is None else bias.numpy())
        got = dict(zip(its_ids.tolist(), its_weights.tolist(), strict=True))
        assert got == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("chip", "name", "routing", "why"),
    [
        (A2, SOFTMAX, Routing(16, 2, "sigmoid"), "softmax"),
        (A2, SOFTMAX, Routing(16, 2, groups=4, top_groups=2), "groups"),
        (A2, SOFTMAX, Routing(4096, 1025), "1024"),
        (A2, GENERAL, Routing(16, 2, groups=8, top_groups=2), "more than 2"),
        (A2, GENERAL, Routing(16, 2, groups=3, top_groups=2), "equal groups"),
        (A2, GENERAL, Routing(2049, 2), "2048"),
        (A2, GENERAL, Routing(260, 2, groups=65, top_groups=2), "padded"),
        (A2, GENERAL, Routing(16, 5, groups=4, top_groups=1), "in the top groups"),
        (A2, GENERAL, Routing(16, 2, "sigmoid", renormalize=False), "renormalised"),
        (P310, GENERAL, Routing(16, 2), "310P"),
        (P310, SOFTMAX, Routing(16, 2), "float16"),
    ],
)
def test_what_the_manual_rules_out_is_unsupported(chip, name, routing, why):
    with pytest.raises(Unsupported, match=why):
        vendor_routers(chip)[name](routing, np.zeros((1, routing.experts)), None)


COMMON = "top_k, use_grouped_topk, renormalize, topk_group, num_expert_group, scoring_func"
UTILS = """
    done = []
    def adapt_patch(is_global_patch): done.append(is_global_patch)
    def enable_custom_op(): done.append("operators")
"""
FACTORY = f"""
    from types import SimpleNamespace
    def create_ascend_fused_moe_router({COMMON}, global_num_experts, routed_scaling_factor,
                                       e_score_correction_bias):
        def select(hidden_states, router_logits):
            return router_logits * routed_scaling_factor, __name__
        return SimpleNamespace(_select_experts=select)
"""


def selector(parameters, scale):
    return f"""
    def get_weight_prefetch_method(): return None
    def select_experts(hidden_states, router_logits, {COMMON}, e_score_correction_bias,
                       {parameters}):
        get_weight_prefetch_method().maybe_prefetch_moe_weight_preprocess(hidden_states, "gate_up")
        return router_logits * {scale}, __name__
    """


SCALING = selector("routed_scaling_factor, num_experts", "routed_scaling_factor")
LAYOUTS = {
    "ops.fused_moe.router.router_factory": FACTORY,
    "ops.fused_moe.experts_selector": SCALING,
    "ops.moe.experts_selector": selector("routed_scaling_factor, global_num_experts", 1),
    "ops.layers.experts_selector": selector("routed_scaling_factor, global_num_experts", 1),
    "ops.fused_moe": selector("", 1),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(modules):
        for name, source in {"utils": UTILS, "__init__": "", **modules}.items():
            path = tmp_path / "vllm_ascend" / f"{name.replace('.', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.startswith("vllm_ascend")]:
        del sys.modules[name]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_found_and_scales_once(torch, install, layout):
    install({layout: LAYOUTS[layout]})
    weights, source = engine_router(A2)(Routing(4, 2, scale=2.5), torch.ones(1, 4), None)
    assert (source, weights.tolist()) == (f"vllm_ascend.{layout}", [[2.5] * 4])
    assert sys.modules["vllm_ascend.utils"].done == [True, False, "operators"]


@pytest.mark.parametrize(("chip", "package"), [(A2, "ops"), (P310, "_310p")])
def test_a_310p_has_a_selector_of_its_own(torch, install, chip, package):
    install({f"{each}.fused_moe.experts_selector": SCALING for each in ("ops", "_310p")})
    _, source = engine_router(chip)(Routing(4, 2), torch.ones(1, 4), None)
    assert source == f"vllm_ascend.{package}.fused_moe.experts_selector"


def test_an_unknown_layout_names_the_missing_hook(install):
    install({"ops.fused_moe.gating": ""})
    with pytest.raises(CannotAttach, match=r"create_ascend_fused_moe_router.*select_experts"):
        engine_router(A2)
