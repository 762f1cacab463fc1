"""A few GRPO steps of stock `verl.trainer.main_ppo`, with Ray, FSDP and verl's vLLM server."""

from itertools import groupby

import pytest

from vhil import deferred_imports, require_model_fits

from .records import Plan
from .settings import context_length
from .verdict import assert_trained, gap_limit

with deferred_imports():
    from . import workloads

pytestmark = [pytest.mark.nightly, pytest.mark.needs("verl")]


@pytest.fixture
def train(on_device, target, record, device_count):
    """Trains, and makes the checks that every variant shares."""
    limits = target.profile.limits

    def run_and_judge(model, **options):
        engine = {"kv_cache_memory_bytes": limits.kv_cache_mb << 20, **target.profile.engine}
        plan = Plan(model.path, engine, **options)
        require_model_fits(target, model.path, engine, context_length(plan), device_count)
        timeout = limits.start_seconds + limits.call_seconds
        run = on_device(workloads.train, plan, stock=True, timeout=timeout)
        record.evidence(model_runner=run.model_runner)
        assert_trained(run, gap_limit(target.dtype, experts=model.role == "moe"), record)
        return run

    return run_and_judge


def test_rollout_follows_the_trainer(train, models):
    train(models.dense())


def test_rollout_sleeps_and_wakes_between_steps(train, models, record):
    run = train(models.dense(), sleep=True)

    # verl wakes the weights and the cache apart, and the engine is asleep until it has both.
    states = [state for state, _ in groupby(event["asleep"] for event in run.seen("sleep"))]
    record.evidence(sleeps=states.count(True), wakes=states.count(False))
    assert states.count(False) >= run.plan.steps, "the engine did not sleep and wake at each step"


@pytest.mark.devices(2)
def test_rollout_at_tensor_parallel_2(train, models, record):
    run = train(models.dense())

    sizes = [engine["tensor_parallel"] for engine in run.seen("engine")]
    record.evidence(tensor_parallel=sizes)
    assert sizes == [2], "one engine should have spanned both devices"


def test_moe_rollout_follows_the_trainer(train, models):
    train(models.moe())


def test_multi_turn_rollout_calls_a_tool(train, models, record):
    run = train(models.dense(), tool=True)

    replies = [call["reply"] for call in run.seen("tool")]
    responses = [rollout.response for step in run.steps for rollout in step.rollouts]
    record.evidence(tool_calls=len(replies), rollouts=len(responses))
    assert len(replies) == len(responses), "the tool should have run once for each rollout"
    for reply in replies:
        assert sum(reply in response for response in responses) == 1, "a tool's reply was lost"
    # The prompt, the call, the reply, and the model's answer to it.
    assert {step.metrics["num_turns/min"] for step in run.steps} == {4}
