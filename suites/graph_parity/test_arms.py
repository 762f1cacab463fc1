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
# vLLM captures whole steps, each of a token and its drafts.
MTP = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 1},
    "compilation_config": {"cudagraph_capture_sizes": [2 * size for size in CAPTURE_SIZES]},
}
AS_VLLM_CAPTURES = {"compilation_config": {"cudagraph_capture_sizes": None}, "max_num_seqs": 256}
# Each is a model's role, the engine's options and the marks.
CONDITIONS = {
    "drafter": ("mtp", MTP, []),
    "block_fp8": ("block_fp8", {}, [needs("block_fp8")]),
    "w8a8": ("w8a8", {"quantization": "ascend"}, [needs("w8a8")]),
    "mxfp8": ("mxfp8", {"quantization": "ascend"}, [needs("mxfp8")]),
    "pp2": ("dense", {"pipeline_parallel_size": 2}, [two]),
    "recurrent": ("recurrent", {}, [nightly, needs("bfloat16")]),
    "drafter-tp2": ("mtp", {**MTP, "tensor_parallel": 2}, [two, nightly]),
    # On Ascend each layer's piece of each size takes a stream, and there are only so many.
    "deep-tp2": (
        "deep",
        {**AS_VLLM_CAPTURES, "tensor_parallel": 2, "kv_cache_mb": 512},
        [two, nightly],
    ),
}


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
        # With a drafter, requests end at different steps.
        sizes = BATCH_SIZES if not engine.startup[0].has_drafter else [2]
        missed = set(sizes) - activity[0].batch_sizes
        assert not missed, f"the {arm} arm never ran a batch of {sorted(missed)}"
        engine.close()
        return outputs

    def check(role, arm, **options):
        model, key = models.get(role), (role, repr(options))
        if key not in eager_outputs:
            eager = {name: value for name, value in options.items() if name != "compilation_config"}
            eager_outputs[key] = run(model, "eager", None, **eager)
        run(model, arm, eager_outputs[key], **options)

    return check


@pytest.mark.shares_engine("role", "tensor_parallel")
@pytest.mark.parametrize(("role", "tensor_parallel", "arm"), list(cases()))
def test_every_arm_agrees(check_arm, role, tensor_parallel, arm):
    check_arm(role, arm, tensor_parallel=tensor_parallel)


@needs("graphs")
@pytest.mark.shares_engine("condition")
@pytest.mark.parametrize("arm", [pytest.param("piecewise", marks=nightly), "full_and_piecewise"])
@pytest.mark.parametrize(
    "condition", [pytest.param(name, marks=marks) for name, (_, _, marks) in CONDITIONS.items()]
)
def test_every_arm_agrees_under(check_arm, condition, arm):
    role, options, _ = CONDITIONS[condition]
    check_arm(role, arm, **options)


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
    options = AS_VLLM_CAPTURES if sizes == "default" else {}

    [rank] = start_engine(models.moe(), mode="piecewise", **options).startup

    megabytes, limit = rank.capture_bytes / 2**20, target.profile.limits.capture_mb
    record.measure("capture_memory", megabytes, unit="MB", kind="memory", limit=limit)
    assert rank.graph_mode != "NONE", "no graph was captured"
    assert megabytes > 0, "vhil saw no capture to measure"
    assert megabytes <= limit, f"capturing graphs took {megabytes:.0f} MB, over {limit} MB"


@needs("graphs", "exclusive")
def test_engine_that_sizes_its_cache_leaves_room_for_graphs(
    start_engine, models, reference, record
):
    model, batch = models.dense(), prompts(64, length=10)
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.9, "max_num_seqs": 64}
    engine = start_engine(model, mode="full_and_piecewise", **AS_VLLM_CAPTURES | options)

    outputs = [*engine.generate(batch, 2), *engine.generate(prompts(1, length=5), 2)]

    [rank], [in_use] = engine.startup, engine.memory()
    # vLLM only estimates what its graphs will take.
    over, limit = (in_use - rank.memory_budget) / 2**20, rank.capture_bytes / 2**21
    record.measure("over_budget", over, unit="MB", limit=limit)
    assert over <= limit, f"the engine took {over:.0f} MB more than gpu_memory_utilization allows"
    assert rank.kv_cache_bytes > rank.memory_budget / 8, "the cache left most of the card empty"
    assert_ran_as("full_and_piecewise", engine.startup, engine.activity(), record)
    assert_matches(outputs[-4:], reference(model))
