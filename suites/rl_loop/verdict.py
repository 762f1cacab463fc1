"""Judges a training run. It runs in the pytest process."""

import math
from collections import defaultdict

from vhil import Mismatch, Record, UsageError
from vhil.workload import missing

from .records import Run, Step

# The mean over rollouts of |rollout - trainer| in mean log-probability a token. verl's
# `rollout_probs_diff` is not in log space, and its `k3_kl` lets one flipped expert dominate.
GAP = "rollout_corr/log_ppl_abs_diff"
GRADIENT_NORM = "actor/grad_norm"
# How far past the limit a skipped sync must land.
_STALE_MARGIN = 2


def gap_limit(dtype: str, experts: bool) -> float:
    """docs/rl-loop.md has the noise behind these. A near-tie flips an expert in any dtype."""
    if dtype == "float32":
        return 0.02 if experts else 1e-4
    return 0.1 if experts else 0.04


def assert_trained(run: Run, limit: float, record: Record) -> None:
    """Every step ran and learned, and sampled from the weights that the trainer then had."""
    __tracebackhide__ = True
    numbers = [step.number for step in run.steps]
    record.evidence(steps=len(numbers))
    if numbers != list(range(1, run.plan.steps + 1)):
        raise AssertionError(f"verl logged steps {numbers} of {run.plan.steps}")
    for step in run.steps:
        _assert_sampled_whole_batch(run, step)
        _assert_agreed(step, limit, record)
        _assert_learned(step)
    record.evidence(gradient_norms=[_metric(step, GRADIENT_NORM) for step in run.steps])
    # No rollout follows the last update.
    stale_gap = min(step.update.stale_gap for step in run.steps[:-1])
    record.evidence(gap_if_sync_skipped=stale_gap)
    if not stale_gap > _STALE_MARGIN * limit:
        raise UsageError(
            f"this run could not have shown a skipped sync: an update moved log-probabilities by "
            f"{stale_gap:.2g}, and the limit is {limit:g}. Use a model that learns faster, such "
            "as the default tiny one."
        )


def _assert_sampled_whole_batch(run: Run, step: Step) -> None:
    """verl logs a failed rollout, pads the batch, and carries on."""
    __tracebackhide__ = True
    rewards = defaultdict(list)
    for rollout in step.rollouts:
        rewards[rollout.prompt].append(rollout.reward)
    sizes = [len(group) for group in rewards.values()]
    if sizes != [run.plan.group_size] * run.plan.prompts_per_step:
        raise AssertionError(
            f"step {step.number} has groups of {sizes} rollouts, not "
            f"{run.plan.prompts_per_step} of {run.plan.group_size}"
        )
    if any(len(set(group)) == 1 for group in rewards.values()):
        raise AssertionError(f"at step {step.number}, a whole group of rollouts got one reward")


def _assert_agreed(step: Step, limit: float, record: Record) -> None:
    __tracebackhide__ = True
    gap = _metric(step, GAP)
    record.measure("rollout_logprob_gap", gap, unit="nats", limit=limit)
    if not gap <= limit:
        sync = f"the sync after step {step.number - 1}" if step.number > 1 else "the first sync"
        raise Mismatch(
            f"following {sync}, the rollout's log-probabilities are off the trainer's by "
            f"{gap:.3g} (limit {limit:g})"
        )


def _assert_learned(step: Step) -> None:
    __tracebackhide__ = True
    norm = _metric(step, GRADIENT_NORM)
    if not 0 < norm < math.inf:
        raise AssertionError(f"the gradient norm at step {step.number} is {norm}")
    if unmoved := step.update.unmoved:
        raise AssertionError(
            f"step {step.number} left {len(unmoved)} parameter(s) unchanged, such as {unmoved[0]}"
        )


def _metric(step: Step, name: str) -> float:
    if name not in step.metrics:
        raise missing(f"{name} among verl's metrics")
    return math.nan if step.metrics[name] is None else float(step.metrics[name])
