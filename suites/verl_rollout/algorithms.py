"""Calls verl's advantage estimators and losses on the device, beside their definitions."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from vhil import child_context
from vhil.workload import hook, verl_config

from . import definitions
from .batches import Objective, Sample, draw_mask, draw_samples, with_targets

# As a share of the largest value. float32 sums a few hundred numbers to about a tenth of this.
_LIMIT = 2e-5
_STEPS = [step / 8 for step in range(-8, 9)]
# The sizes of its groups, and the scores. Those are exact in float32, since a group with equal
# scores divides its rounding error by a millionth.
_BATCHES: dict[str, tuple[list[int], list[float]]] = {
    "mixed groups": ([4, 2, 3], [0, 1, 0.25, -2]),
    "equal scores": ([3, 3], [1]),
    "no reward": ([2, 3], [0]),
    "one group": ([5], [0, 1]),
    "a lone answer": ([3, 1, 2], [1, 0.5, -1]),
    "a masked answer": ([3, 3], [1, 0.5, -1]),
    "large scores": ([4, 4], [1024, 1025, 1027]),
    "a penalty on each token": ([4, 3], [0, 1]),
}


def unruled() -> list[str]:
    """verl's estimators and losses that have no definition here."""
    module = "verl.trainer.ppo.core_algos"
    estimators = hook(f"{module}:ADV_ESTIMATOR_REGISTRY").keys() - definitions.ADVANTAGES.keys()
    losses = hook(f"{module}:POLICY_LOSS_REGISTRY").keys() - definitions.POLICY_LOSSES.keys()
    return sorted(estimators | losses)


def wrong_advantages(estimator: str, by_deviation: bool, seed: int) -> dict[str, str]:
    """By the kind of batch, what differs."""
    algorithm, found = verl_config(Path(), {}).algorithm, {}
    algorithm.norm_adv_by_std_in_grpo = by_deviation
    for kind, number in itertools.product(_BATCHES, range(4)):
        if kind == "a lone answer" and estimator == "grpo_passk":
            continue  # verl refuses it.
        algorithm.gamma, algorithm.lam = [(1.0, 1.0), (0.875, 0.75)][number % 2]
        draw = random.Random(f"{seed}/{kind}/{number}")
        for difference in _advantages(estimator, algorithm, kind, draw):
            found[kind] = difference
    return found


def _advantages(estimator: str, algorithm: Any, kind: str, draw: random.Random) -> Iterator[str]:
    sizes, scores = _BATCHES[kind]
    groups = [f"prompt-{group}" for group, size in enumerate(sizes) for _ in range(size)]
    draw.shuffle(groups)
    masks = [np.array(draw_mask(draw), dtype=bool) for _ in groups]
    masks[0] &= kind != "a masked answer"
    earned = [np.eye(len(mask))[-1] * mask * draw.choice(scores) for mask in masks]
    values, drift = ([np.array(draw.choices(_STEPS, k=len(m))) for m in masks] for _ in range(2))
    weight = 0.25 * (kind == "a penalty on each token")
    baselines = draw.choices(scores, k=len(groups))
    columns = {"token_level_scores": earned, "values": values, "old_log_probs": drift}
    batch = {name: _padded(rows, torch.float32) for name, rows in columns.items()}
    batch["response_mask"] = _padded(masks, torch.int64)
    batch["ref_log_prob"] = torch.zeros_like(batch["values"])
    if estimator == "remax":
        batch["reward_baselines"] = batch["values"].new_tensor(baselines)
    data = hook("verl:DataProto").from_dict(batch, {"uid": np.array(groups, dtype=object)})
    controller = hook("verl.trainer.ppo.core_algos:FixedKLController")(weight)
    data, _ = hook("verl.trainer.ppo.ray_trainer:apply_kl_penalty")(data, controller, "kl")

    got = _estimate(data, groups, estimator, algorithm).batch

    outcome = definitions.Outcome(
        [(e - weight * d)[mask] for e, d, mask in zip(earned, drift, masks, strict=True)],
        [row[mask] for row, mask in zip(values, masks, strict=True)],
        *(groups, baselines, algorithm.gamma, algorithm.lam, algorithm.norm_adv_by_std_in_grpo),
    )
    expected = {"advantages": np.concatenate(definitions.ADVANTAGES[estimator](outcome))}
    if estimator == "gae":
        unwhitened = np.concatenate(definitions.gae(outcome))
        expected["returns"] = unwhitened + np.concatenate(outcome.values)
    # A baseline is taken off scores that are rounded at their own size.
    size = max(1, *map(abs, scores)) / 16
    for name, wanted in expected.items():
        yield from _differences(name, got[name][got["response_mask"].bool()], wanted, size)
    if not got["advantages"].isfinite().all():
        yield "an advantage outside the mask is not finite"


def _estimate(data: Any, groups: list[str], estimator: str, algorithm: Any) -> Any:
    options = {
        "adv_estimator": estimator,
        "config": algorithm,
        **{name: algorithm[name] for name in ("gamma", "lam", "norm_adv_by_std_in_grpo")},
    }
    plain = hook("verl.trainer.ppo.ray_trainer:compute_advantage")
    compute = hook(
        "verl.trainer.ppo.v1.utils:compute_advantage_for_multi_trajectories",
        "verl.trainer.ppo.ray_trainer:compute_advantage",
    )
    if compute is not plain:
        options["batch_keys"] = [f"{group}_{index}_0" for index, group in enumerate(groups)]
    return compute(data, **options)


def wrong_losses(loss: str, seed: int) -> dict[str, str]:
    """By how the mini-batch was split, what differs."""
    per_response, found = loss in definitions.PER_RESPONSE, {}
    config, to_dataclass = (
        verl_config(Path(), {}),
        hook("verl.utils.config:omega_conf_to_dataclass"),
    )
    for number, aggregation in enumerate(definitions.AGGREGATIONS):
        kl, entropy = [*definitions.KLS][number], 0.05 * (number % 2)
        objective = Objective(
            loss, "seq-mean-token-mean" if per_response else aggregation, kl, entropy
        )
        for name, value in objective.settings.items():
            hook("omegaconf:OmegaConf").update(config.actor_rollout_ref, name, value)
        actor = to_dataclass(config.actor_rollout_ref.actor)
        for split, sizes in (("whole", [8]), ("in micro-batches", [3, 1, 2, 2])):
            draw = random.Random(f"{seed}/{number}/{split}")
            for difference in _losses(objective, actor, sizes, draw, padded=number % 2 == 1):
                found[split] = f"{difference}, with {objective}"
    return found


def _losses(
    objective: Objective, actor: Any, sizes: list[int], draw: random.Random, padded: bool
) -> Iterator[str]:
    """Several micro-batches are those of two ranks, whose gradients are averaged."""
    samples, ranks = draw_samples(draw, sum(sizes)), min(len(sizes), 2)
    lengths = [len(each["prompts"]) + len(each["responses"]) for each in samples]
    drawn = [[draw.uniform(0.5, 6) for _ in range(sum(lengths))] for _ in range(2)]
    ours = torch.tensor(drawn, dtype=torch.float32).double().requires_grad_()
    theirs = ours.detach().float().to(_device()).requires_grad_()
    # The model's output at a position is about the next token.
    logprobs, entropies = (
        [
            row[len(each["prompts"]) - 1 : -1]
            for row, each in zip(c.split(lengths), samples, strict=True)
        ]
        for c in (-ours[0], ours[1])
    )
    corrected = draw.random() < 0.5
    pairs = zip(samples, logprobs, strict=True)
    samples = [with_targets(draw, each, row.detach(), corrected) for each, row in pairs]
    expected = definitions.loss_of(objective, samples, logprobs, entropies)
    expected.backward()

    tokens = sum(sum(each["response_mask"]) for each in samples)
    totals = {"dp_size": ranks, "batch_num_tokens": tokens, "global_batch_size": len(samples)}
    outputs = {"log_probs": (-theirs[0]).split(lengths), "entropy": theirs[1].split(lengths)}
    got = torch.zeros((), device=_device())
    for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        output = {name: _nested(rows[start:end]) for name, rows in outputs.items()}
        data = _micro_batch(samples[start:end], totals, padded)
        got = got + hook("verl.workers.utils.losses:ppo_loss")(actor, output, data)[0] / ranks
    got.backward()
    yield from _differences("the gradient", theirs.grad.flatten(), ours.grad.flatten().numpy(), 0)
    yield from _differences("the loss", got.detach()[None], expected.detach()[None].numpy(), 1)


def _micro_batch(samples: list[Sample], totals: dict[str, int], padded: bool) -> Any:
    """verl's default trainer hands over ragged tensors, and its others padded ones."""
    columns = {
        name: [torch.tensor(each[name], device=_device()) for each in samples]
        for name in samples[0]
    }
    batch = {name: _nested(rows) for name, rows in columns.items()}
    if padded:
        batch = {name: pad_sequence(rows, batch_first=True) for name, rows in columns.items()}
        real = [
            pad_sequence([*map(torch.ones_like, columns[name])], batch_first=True)
            for name in ("prompts", "responses")
        ]
        batch["attention_mask"] = torch.cat([real[0].flip(1), real[1]], dim=1)
    return hook("verl.utils.tensordict_utils:get_tensordict")(batch, totals)


def _differences(what: str, got: Any, expected: Any, least_size: float) -> Iterator[str]:
    errors = np.abs(got.cpu().double().numpy() - expected)
    if not errors.max() <= _LIMIT * max(np.abs(expected).max(), least_size):
        at = np.nan_to_num(errors, nan=np.inf).argmax()
        yield f"{what} has {got[at]:.6g}, not {expected[at]:.6g}"


def _nested(rows: Any) -> Any:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def _padded(rows: list[Any], dtype: Any) -> Any:
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    return pad_sequence(tensors, batch_first=True).to(_device())


def _device() -> Any:
    return child_context().worker.select(0)
