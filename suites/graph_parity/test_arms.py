"""Eager, compiled and captured runs of one model, each against the reference and against eager."""

import pytest

from vhil import assert_matches, prompts
from vhil.checks.evidence import assert_ran_as
from vhil.stack.engine_spec import CAPTURE_SIZES

two, nightly = pytest.mark.devices(2), pytest.mark.nightly
# On a capture size, between two, on one again with other prompts, and beyond them all.
BATCH_SIZES = (4, 3, 1, 4, 6, max(CAPTURE_SIZES) + 3)
TOKENS = 6
NEEDS = {"compile": "compile", "piecewise": "graphs", "full": "graphs"}


@pytest.fixture
def check_arms(start_engine, models, reference, target, record):
    """Each arm adds one thing to the last, so the first to fail says what is at fault."""

    def check(role, **options):
        model = models.get(role)
        arms = ["eager", *(arm for arm, need in NEEDS.items() if need in target.capabilities)]
        if arms == ["eager"]:
            pytest.skip("needs compile or graphs")
        record.evidence(arms=arms)
        eager = None
        for arm in arms:
            record.evidence(last_arm=arm)
            engine = start_engine(model, mode=arm, **options)
            outputs = []
            for turn, size in enumerate(BATCH_SIZES):
                outputs += engine.generate(prompts(size, seed=turn), TOKENS)
            # A prompt short enough to be a captured batch by itself.
            outputs += engine.generate(prompts(1, length=5), TOKENS)
            activity = engine.activity()
            assert_matches(outputs, reference(model), label=f"the {arm} arm", baseline=eager)
            assert_ran_as(arm, engine.startup, activity, record)
            missed = set(BATCH_SIZES) - activity[0].batch_sizes
            assert not missed, f"the {arm} arm never ran a batch of {sorted(missed)}"
            eager = eager or outputs
            engine.close()

    return check


@pytest.mark.parametrize(
    ("role", "tensor_parallel"),
    [
        ("ernie", 1),
        ("dense", 1),
        pytest.param("moe", 2, marks=two),
        pytest.param("shared_experts", 2, marks=two),
        pytest.param("moe", 1, marks=nightly),
        pytest.param("shared_experts", 1, marks=nightly),
        pytest.param("ernie", 2, marks=[two, nightly]),
        pytest.param("dense", 2, marks=[two, nightly]),
    ],
)
def test_every_arm_agrees(check_arms, role, tensor_parallel):
    check_arms(role, tensor_parallel=tensor_parallel)


@nightly
def test_every_arm_agrees_in_stock_processes(check_arms):
    check_arms("ernie", stock=True)


@pytest.mark.needs("graphs")
@pytest.mark.parametrize("sizes", ["short", pytest.param("default", marks=nightly)])
def test_capture_memory_is_bounded(start_engine, models, target, record, sizes):
    as_vllm_does = {"compilation_config": {"cudagraph_capture_sizes": None}, "max_num_seqs": 256}
    options = as_vllm_does if sizes == "default" else {}

    [rank] = start_engine(models.moe(), mode="piecewise", **options).startup

    megabytes, limit = rank.capture_bytes / 2**20, target.profile.limits.capture_mb
    record.measure("capture_memory", megabytes, unit="MB", kind="memory", limit=limit)
    assert rank.graph_mode != "NONE", "no graph was captured"
    assert megabytes > 0, "vhil saw no capture to measure"
    assert megabytes <= limit, f"capturing graphs took {megabytes:.0f} MB, over {limit} MB"
