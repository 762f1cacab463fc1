"""The router alone, against its definition."""

from dataclasses import replace

import pytest

from vhil import Mismatch, Record, Routing, assert_routed, deferred_imports

with deferred_imports():
    from . import workloads

pytestmark = pytest.mark.premerge

LARGE = "large logits"
IGNORES_BIAS = "the router is right but for ignoring the correction bias"
SIGMOID_GROUPS = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
# Each is a routing and the centre of its correction bias, if it has one.
GATES = {
    "softmax-8": (Routing(8, 2), None),
    "softmax-60-raw": (Routing(60, 4, renormalize=False), None),
    "softmax-16-top-1": (Routing(16, 1), None),
    "softmax-128": (Routing(128, 8), None),
    "softmax-256-raw": (Routing(256, 8, renormalize=False), None),
    "grouped-softmax-160-raw": (Routing(160, 6, "softmax", False, 8, 3, scale=16.0), None),
    "grouped-sigmoid-256": (Routing(256, 8, **SIGMOID_GROUPS), 0.0),
    "grouped-sigmoid-64-raw": (Routing(64, 6, renormalize=False, **SIGMOID_GROUPS), 1.0),
    "grouped-sigmoid-128-negative-bias": (Routing(128, 8, **SIGMOID_GROUPS), -2.0),
    "grouped-sigmoid-32-unbiased": (Routing(32, 4, "sigmoid", True, 4, 2, scale=0.5), None),
    "grouped-biased-softmax-32-top-1": (Routing(32, 1, "softmax", True, 4, 1), 0.0),
    "one-group-sigmoid-128": (Routing(128, 8, "sigmoid", groups=1, top_groups=1), 0.0),
    "ungrouped-biased-softmax-64": (Routing(64, 6), 0.0),
    "ungrouped-sigmoid-256": (Routing(256, 8, "sigmoid"), 0.0),
    "ungrouped-sigmoid-16-raw": (Routing(16, 2, "sigmoid", renormalize=False), None),
}
each_gate = pytest.mark.parametrize("gate", GATES)
each_dtype = pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        pytest.param("bfloat16", marks=pytest.mark.needs("bfloat16")),
        pytest.param("float16", marks=pytest.mark.needs("float16")),
    ],
)


def assert_all_routed(routing, dtype, calls, record):
    # Large logits round coarsely, which must not loosen the limit for the others.
    assert_routed(routing, dtype, [call for call in calls if call.label != LARGE], record)
    if large := [call for call in calls if call.label == LARGE]:
        assert_routed(routing, dtype, large, record)


def ignores_bias(routing, dtype, calls):
    try:
        assert_all_routed(routing, dtype, [replace(call, bias=None) for call in calls], Record())
    except Mismatch:
        return False
    return True


@pytest.fixture
def check_gate(on_device, record, seed, target):
    """Returns False where `vendor`'s operator does not claim to do that routing."""

    def check(gate, dtype, empty=False, vendor=""):
        routing, bias_centre = GATES[gate]
        routed = on_device(workloads.route, routing, dtype, bias_centre, seed, empty, vendor)
        if vendor and isinstance(routed, str):
            return False
        calls, operators, uncompiled = routed
        record.evidence(gate=gate, operators=operators, inputs=[call.label for call in calls])
        try:
            assert_all_routed(routing, dtype, calls, record)
        except Mismatch as mismatch:
            # Naming that one fault lets a profile list it, and so excuse no other.
            if bias_centre is not None and ignores_bias(routing, dtype, calls):
                raise Mismatch(f"{IGNORES_BIAS}: {mismatch}") from None
            raise
        if not vendor and "compile" in target.capabilities:
            record.evidence(compiled=[name for name, inputs in uncompiled.items() if not inputs])
            for name, inputs in uncompiled.items():
                assert not inputs, f"vLLM compiles {name}, but it ran uncompiled on {inputs}"
        return True

    return check


@pytest.mark.needs("vllm")
@each_dtype
@each_gate
def test_router_follows_the_definition(check_gate, gate, dtype):
    check_gate(gate, dtype)


@pytest.mark.needs("vllm")
@each_dtype
@pytest.mark.parametrize("gate", ["softmax-8", "softmax-60-raw", "grouped-sigmoid-256"])
def test_router_takes_zero_tokens(check_gate, gate, dtype):
    check_gate(gate, dtype, empty=True)


@pytest.mark.needs("vllm")
@each_dtype
@pytest.mark.parametrize(
    "vendor",
    [
        pytest.param("npu_moe_gating_top_k_softmax", marks=pytest.mark.ascend),
        pytest.param("npu_moe_gating_top_k", marks=pytest.mark.ascend),
        pytest.param("grouped_topk", marks=pytest.mark.cpu),
    ],
)
def test_vendor_operator_follows_the_definition(check_gate, record, vendor, dtype):
    tried = [gate for gate in GATES if check_gate(gate, dtype, vendor=vendor)]

    if not tried:
        pytest.skip(f"{vendor} takes none of the routings in {dtype} on this chip")
    record.evidence(gates=tried)
