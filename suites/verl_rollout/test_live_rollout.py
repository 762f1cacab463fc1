"""What verl's agent loop hands to the trainer, when a real engine is the policy."""

import json
from pathlib import Path

import numpy as np
import pytest

from vhil import Mismatch, deferred_imports

with deferred_imports():
    from . import live, routing, transports

pytestmark = pytest.mark.needs("verl")

PROMPTS = [[{"role": "user", "content": text}] for text in ("Count.", "What is 2 and 2? " * 4)]
TEMPERATURE, LENGTH, GROUP = 1.5, 40, 3
# The tokenizer's. A shrunk model has more, which verl must keep the engine from sampling.
VOCABULARY = 512
SETTINGS = {
    "rollout.load_format": "auto",
    "rollout.temperature": TEMPERATURE,
    "rollout.n": GROUP,
    "rollout.prompt_length": 128,
    "rollout.response_length": LENGTH,
    "rollout.ignore_eos": True,
}
TOOLS = {
    "rollout.multi_turn.function_tool_path": str(Path(__file__).parent / "tools.py"),
    "rollout.agent.default_agent_loop": "tool_agent",
}


def whole(rollouts):
    """Each was aborted, and must still have its budget and no more."""
    assert len(rollouts) == GROUP * len(PROMPTS), "a rollout failed. See the engine's log"
    assert any(resumed_at for _, resumed_at in rollouts), "no rollout was resumed"
    assert len({tuple(each.response) for each, _ in rollouts}) == len(rollouts), "two are the same"
    for rollout, _ in rollouts:
        assert rollout.mask == [1] * LENGTH, f"{sum(rollout.mask)} tokens, not {LENGTH}"
        assert max(rollout.response) < VOCABULARY, "it sampled a token that the tokenizer lacks"
    return [rollout for rollout, _ in rollouts]


def errors_against(reference, rollouts):
    """For each token, as a share of its limit."""
    passes = reference.logits([each.prompt + each.response[:-1] for each in rollouts])
    scores = np.stack([each.values[-LENGTH:, :VOCABULARY] for each in passes]) / TEMPERATURE
    logprobs = scores - np.logaddexp.reduce(scores.astype(float), axis=-1, keepdims=True)
    tokens = np.array([each.response for each in rollouts])
    expected = np.take_along_axis(logprobs, tokens[..., None], axis=-1)[..., 0]
    limits = np.stack([each.limits[-LENGTH:] for each in passes])
    return np.abs([each.logprobs for each in rollouts] - expected) / limits


def require_within(record, errors):
    record.measure("logprob_error", errors.max(), unit="of the limit", limit=1)
    if not errors.max() <= 1:
        rollout, token = np.argwhere(~(errors <= 1))[0]
        raise Mismatch(
            f"rollout_log_probs is off by {errors[rollout, token]:.3g} times the limit, "
            f"at token {token} of rollout {rollout}"
        )


def test_rollouts_are_the_policys(start_engine, models, reference, record):
    model = models.shrunk("qwen2")
    engine = start_engine(model, verl_config=SETTINGS | TOOLS)

    rollouts = whole(engine.on_engine(live.roll_out, PROMPTS))

    require_within(record, errors_against(reference(model), rollouts))


def test_rollouts_span_a_sync_by_a_checkpoint_engine(
    start_engine, on_device, models, reference, record
):
    old, new = models.shrunk("qwen2"), models.shrunk("qwen2", seed=1)
    engine = start_engine(old, verl_config=SETTINGS)
    record.evidence(transports_untested=on_device(transports.checkpoint_engines))

    resumed = engine.on_engine(transports.sync_during_rollouts, new.path, PROMPTS)

    rollouts = whole(resumed)
    before, after = (errors_against(reference(model), rollouts) for model in (old, new))
    is_old = np.arange(LENGTH) < [[resumed_at] for _, resumed_at in resumed]
    require_within(record, np.where(is_old, before, after))
    for rollout, resumed_at in resumed:
        steps = rollout.extra["max_global_steps"]
        assert steps == 1, f"resumed at {resumed_at} with step 1's weights, it says {steps}"


def test_routed_experts_are_the_references(start_engine, on_device, models, reference, record):
    model = models.get("moe_raw")
    engine = start_engine(
        model, verl_config=SETTINGS | {"rollout.enable_rollout_routing_replay": True}
    )

    rollouts = whole(engine.on_engine(live.roll_out, PROMPTS))

    if not any(each.routed_experts.any() for each in rollouts):
        raise Mismatch("every routed expert is 0")
    sequences = [each.prompt + each.response[:-1] for each in rollouts]
    top_k = json.loads((model.path / "config.json").read_text())["num_experts_per_tok"]
    routers, judged = on_device(routing.router_logits, model.path, sequences), 0
    for rollout, scores, logits in zip(
        rollouts, routers, reference(model).logits(sequences), strict=True
    ):
        chosen = np.sort(rollout.routed_experts[:-1].astype(int), axis=-1)
        assert chosen.shape == (*scores.shape[:2], top_k)
        worst = np.take_along_axis(scores, chosen, axis=-1).min(axis=-1)
        behind = np.sort(scores, axis=-1)[..., -top_k] - worst
        # Either of two experts that are as near as the engine's rounding is right.
        wrong = (behind > logits.limits[:, None]) | (np.diff(chosen) == 0).any(axis=-1)
        judged += np.isfinite(logits.limits).sum()
        if wrong.any():
            position, layer = np.argwhere(wrong)[0]
            best = np.sort(np.argsort(scores[position, layer])[-top_k:])
            raise Mismatch(
                f"layer {layer} reports the experts {chosen[position, layer]} "
                f"for position {position}, not {best}"
            )
    record.evidence(positions_judged=int(judged))
    assert judged > sum(map(len, sequences)) / 4, "router near-ties left too few positions to judge"
