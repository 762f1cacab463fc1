"""Compiled and captured runs of one model, each against the reference and against eager.

Each arm adds one thing to the last, so the first to fail says what is at fault.
"""

import pytest

from vhil import CAPTURE_SIZES, assert_matches, assert_ran_as, prompts

needs, two, nightly = pytest.mark.needs, pytest.mark.devices(2), pytest.mark.nightly
# On a capture size, between two, on one again with other prompts, and beyond them all.
BATCH_SIZES = (4, 3, 1, 4, 6, max(CAPTURE_SIZES) + 3)
TOKENS = 6
GRAPH_ARMS = ("piecewise", "full", "full_and_piecewise")
# Each is a model's role, its tensor-parallel size and the marks.
MODELS = [
    ("ernie", 1, []),
    ("dense", 1, []),
    ("moe", 2, [two]),
    ("shared_experts", 2, [two]),
    ("moe", 1, [nightly]),
    ("shared_experts", 1, [nightly]),
    ("ernie", 2, [two, nightly]),
    ("dense", 2, [two, nightly]),
]


def cases():
    for role, size, marks in MODELS:
        # The compile arm's id names no arm.
        yield pytest.param(
            role, size, "compile", marks=[*marks, needs("compile")], id=f"{role}-{size}"
        )
        for arm in GRAPH_ARMS:
            yield pytest.param(role, size, arm, marks=[*marks, needs("graphs")])


@pytest.fixture(scope="module")
def eager_outputs():
    """Kept once they have matched the reference, for the model's other arms."""
    return {}


@pytest.fixture
def check_arm(start_engine, models, reference, record, eager_outputs):
    def run(model, arm, baseline, **options):
        record.evidence(last_arm=arm)
        engine = start_engine(model, mode=arm, **options)
        outputs = []
        for turn, size in enumerate(BATCH_SIZES):
            outputs += engine.generate(prompts(size, seed=turn), TOKENS)
        # A prompt short enough to be a captured batch by itself.
        outputs += engine.generate(prompts(1, length=5), TOKENS)
        activity = engine.activity()
        assert_matches(outputs, reference(model), label=f"the {arm} arm", baseline=baseline)
        assert_ran_as(arm, engine.startup, activity, record)
        missed = set(BATCH_SIZES) - activity[0].batch_sizes
        assert not missed, f"the {arm} arm never ran a batch of {sorted(missed)}"
        engine.close()
        return outputs

    def check(role, arm, **options):
        model, key = models.get(role), (role, *options.items())
        if key not in eager_outputs:
            eager_outputs[key] = run(model, "eager", None, **options)
        run(model, arm, eager_outputs[key], **options)

    return check


@pytest.mark.shares_engine("role", "tensor_parallel")
@pytest.mark.parametrize(("role", "tensor_parallel", "arm"), list(cases()))
def test_every_arm_agrees(check_arm, role, tensor_parallel, arm):
    check_arm(role, arm, tensor_parallel=tensor_parallel)


@needs("graphs", "v2_runner")
@pytest.mark.shares_engine("role", "tensor_parallel")
@pytest.mark.parametrize("arm", GRAPH_ARMS)
@pytest.mark.parametrize(
    ("role", "tensor_parallel"),
    [("tied", 1), ("qwen2_moe", 1), pytest.param("qwen2_moe", 2, marks=[two, nightly])],
)
def test_every_arm_agrees_on_the_v2_runner(check_arm, role, tensor_parallel, arm):
    check_arm(role, arm, tensor_parallel=tensor_parallel, model_runner="v2")


@nightly
@needs("compile")
def test_every_arm_agrees_in_stock_processes(check_arm):
    check_arm("ernie", "compile", stock=True)


@nightly
@needs("graphs")
@pytest.mark.parametrize("arm", GRAPH_ARMS)
def test_graph_arm_agrees_in_stock_processes(check_arm, arm):
    check_arm("ernie", arm, stock=True)


@needs("graphs", "exclusive")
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
