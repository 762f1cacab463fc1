"""Each MoE family through its start-up profile run, and end to end."""

import pytest

from vhil import Mismatch, Routing, assert_matches, deferred_imports, prompts

with deferred_imports():
    from . import workloads

FAMILIES = [
    "moe",
    "moe_raw",
    "qwen2_moe",
    "shared_experts",
    "ernie",
    "ernie_biased",
    pytest.param("mla", marks=pytest.mark.needs("mla")),
    pytest.param("block_fp8", marks=pytest.mark.needs("block_fp8")),
    pytest.param("wide_moe", marks=[pytest.mark.nightly, pytest.mark.needs("bfloat16")]),
]
IGNORES_BIAS = "the engine differs from the reference only by ignoring the router's correction bias"


def matches(outputs, expected):
    try:
        assert_matches(outputs, expected)
    except Mismatch:
        return False
    return True


@pytest.mark.shares_engine("role")
@pytest.mark.parametrize("role", FAMILIES)
def test_family_matches_the_reference(start_engine, models, reference, role):
    model = models.get(role)

    engine = start_engine(model)

    outputs = engine.generate([*prompts(7), *prompts(1, length=300)])
    try:
        assert_matches(outputs, reference(model))
    except Mismatch as mismatch:
        # Naming that one fault lets a profile list it, and so excuse no other.
        if role == "ernie_biased" and matches(outputs, reference(models.get("ernie"))):
            raise Mismatch(IGNORES_BIAS) from mismatch
        raise


@pytest.mark.premerge
@pytest.mark.emulated
@pytest.mark.cpu  # On some accelerators, vLLM fuses the router into the experts' kernel.
@pytest.mark.shares_engine("role")
@pytest.mark.parametrize("role", ["moe"])
def test_the_router_tested_alone_is_the_engines(start_engine, models, record, role):
    engine = start_engine(models.get(role))

    [(alone, live)] = engine.on_ranks(workloads.functions_behind_both, Routing(16, 2))

    record.evidence(router=alone)
    assert alone, "the router alone called none of vLLM's routing functions"
    assert alone <= live, f"a live model calls {sorted(live)}, and not {sorted(alone - live)}"


@pytest.mark.nightly
def test_stock_engine_matches_the_reference(start_engine, models, reference):
    model = models.get("shared_experts")

    engine = start_engine(model, stock=True)

    assert_matches(engine.generate(prompts(8)), reference(model))
