"""Dummy batches between the decode steps of live requests."""

import numpy as np
import pytest

from vhil import assert_matches, assert_ran_as, deferred_imports, prompts

with deferred_imports():
    from . import workloads

pytestmark = pytest.mark.shares_engine("role")
needs = pytest.mark.needs
PROMPTS = [*prompts(4), *prompts(1, length=200)]
# Short enough for a piecewise graph.
SHORT = prompts(1, length=5)
TOKENS = 24
GRAPH_MODES = [pytest.param(mode, marks=needs("graphs")) for mode in ("full", "full_and_piecewise")]


def identical(outputs, others):
    return all(np.array_equal(a.logprobs, b.logprobs) for a, b in zip(outputs, others, strict=True))


@pytest.fixture
def check_dummy_batches(start_engine, models, reference, record):
    def check(role, mode, **options):
        model = models.get(role)
        engine = start_engine(model, mode=mode, **options)

        def generate():
            engine.forget_prefixes()
            return [*engine.generate(PROMPTS, TOKENS), *engine.generate(SHORT, 4)]

        undisturbed = generate()
        repeatable = all(identical(generate(), undisturbed) for _ in range(2))
        engine.on_ranks(workloads.interleave_dummy_batches)
        engine.activity()
        disturbed = generate()

        [did] = engine.activity()
        record.evidence(dummy_batches=did.dummy_batches, repeatable=repeatable)
        assert did.dummy_batches >= TOKENS, f"only {did.dummy_batches} dummy batches ran"
        assert_ran_as(mode, engine.startup, [did], record)
        assert mode == "eager" or did.dummy_replays, "no dummy batch replayed a graph"
        assert_matches(
            disturbed, reference(model), label="a disturbed request", baseline=undisturbed
        )
        # Where the engine repeats itself to the bit, its noise is zero and so is the limit.
        assert not repeatable or identical(disturbed, undisturbed), (
            "dummy batches moved log-probabilities that are otherwise the same to the bit"
        )

    return check


@pytest.mark.premerge
@pytest.mark.parametrize("mode", ["eager", *GRAPH_MODES])
@pytest.mark.parametrize(
    "role",
    [
        "dense",
        "moe",
        pytest.param("mla", marks=needs("mla")),
        pytest.param("sparse_attention", marks=needs("sparse_attention")),
        pytest.param("recurrent", marks=needs("bfloat16")),
    ],
)
def test_dummy_batches_move_nothing(check_dummy_batches, role, mode):
    check_dummy_batches(role, mode)


@needs("v2_runner")
@pytest.mark.parametrize("mode", ["eager", GRAPH_MODES[-1]])
@pytest.mark.parametrize("role", ["tied", "qwen2_moe"])
def test_dummy_batches_move_nothing_on_the_v2_runner(check_dummy_batches, role, mode):
    check_dummy_batches(role, mode, model_runner="v2")
