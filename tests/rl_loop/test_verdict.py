from dataclasses import replace
from pathlib import Path

import pytest

from suites.rl_loop.records import Plan, Rollout, Run, Step, Update
from suites.rl_loop.verdict import GAP, GRADIENT_NORM, assert_trained
from vhil import Mismatch
from vhil.checks.record import Record
from vhil.core.errors import CannotAttach, UsageError

LIMIT = 0.01
PLAN = Plan(Path("model"), prompts_per_step=2, group_size=2)
METRICS = {GAP: 1e-6, GRADIENT_NORM: 1.5}
ROLLOUTS = [Rollout(prompt, "text", reward) for prompt in "ab" for reward in (0.1, 0.9)]
STEPS = [Step(number, METRICS, ROLLOUTS, Update([], 0.5)) for number in (1, 2, 3)]


def judge(number=2, record=None, **changes):
    steps = [replace(step, **changes) if step.number == number else step for step in STEPS]
    assert_trained(Run(PLAN, steps, []), LIMIT, record or Record())


def test_a_healthy_run_records_its_worst_gap():
    record = Record()
    judge(metrics={**METRICS, GAP: 0.002}, record=record)
    assert record.measurements["rollout_logprob_gap"].value == 0.002
    assert record.facts == {"steps": 3, "gradient_norms": [1.5] * 3, "gap_if_sync_skipped": 0.5}


@pytest.mark.parametrize("steps", [[], STEPS[:2], [STEPS[0], STEPS[2]], [*STEPS, STEPS[2]]])
def test_every_step_must_run_once(steps):
    with pytest.raises(AssertionError, match="verl logged steps"):
        assert_trained(Run(PLAN, steps, []), LIMIT, Record())


@pytest.mark.parametrize("gap", [0.011, float("nan"), None])
@pytest.mark.parametrize(("number", "sync"), [(1, "the first sync"), (3, "the sync after step 2")])
def test_a_gap_names_its_sync(gap, number, sync):
    with pytest.raises(Mismatch, match=sync):
        judge(number, metrics={**METRICS, GAP: gap})


@pytest.mark.parametrize("norm", [0.0, float("inf"), float("nan"), None])
def test_gradients_must_be_finite_and_non_zero(norm):
    with pytest.raises(AssertionError, match="gradient norm at step 2"):
        judge(metrics={**METRICS, GRADIENT_NORM: norm})


def test_every_parameter_must_move():
    with pytest.raises(AssertionError, match=r"unchanged, such as lm_head\.weight"):
        judge(update=Update(["lm_head.weight"], 0.5))


@pytest.mark.parametrize("kept", [0, 2, 3])
def test_a_dropped_rollout_fails(kept):
    with pytest.raises(AssertionError, match="not 2 of 2"):
        judge(rollouts=ROLLOUTS[:kept])


def test_reward_must_vary_within_each_group():
    with pytest.raises(AssertionError, match="one reward"):
        judge(rollouts=[*ROLLOUTS[:2], ROLLOUTS[2], ROLLOUTS[2]])


def test_an_update_too_small_to_expose_a_skipped_sync_is_no_pass():
    with pytest.raises(UsageError, match="could not have shown a skipped sync"):
        judge(update=Update([], 1.5 * LIMIT))


def test_a_renamed_metric_is_no_verdict_on_the_stack():
    with pytest.raises(CannotAttach, match=GAP):
        judge(metrics={GRADIENT_NORM: 1.5})
