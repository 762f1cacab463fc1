"""Draws ragged multi-turn batches, and says what is trained on them."""

import random
from dataclasses import dataclass
from typing import Any

Sample = dict[str, Any]
# Ratios on both sides of each clip, and so far from it that rounding cannot cross it.
_LOG_RATIOS = (0.0, 0.0, 0.6, -0.6, 1.4)
_TOKENS = 500


@dataclass
class Compared:
    what: str
    error: float
    noise: float
    """The reference's own error, when it rounds as the trainer does."""


@dataclass(frozen=True)
class Objective:
    loss: str = "vanilla"
    aggregation: str = "token-mean"
    kl: str = ""
    entropy: float = 0.0
    low = 0.2
    high = 0.28
    dual = 2.5
    kl_weight = 0.3
    scale = 16
    taus = (1.0, 1.5)

    @property
    def settings(self) -> dict[str, Any]:
        values = {
            "policy_loss.loss_mode": self.loss,
            "loss_agg_mode": self.aggregation,
            "loss_scale_factor": self.scale,
            "entropy_coeff": self.entropy,
            **{"use_kl_loss": bool(self.kl), "kl_loss_type": self.kl or "kl"},
            **{"kl_loss_coef": self.kl_weight, "clip_ratio_c": self.dual},
            **{"clip_ratio_low": self.low, "clip_ratio_high": self.high},
            **{"tau_pos": self.taus[0], "tau_neg": self.taus[1]},
        }
        return {f"actor.{name}": value for name, value in values.items()}


def draw_mask(draw: random.Random) -> list[int]:
    """The policy's turns, with tools' turns between them."""
    mask = [1] * draw.choice([1, 1, 2, 5, 9])
    for _ in range(draw.choice([0, 0, 1, 2])):
        mask += [0] * draw.choice([1, 4]) + [1] * draw.choice([1, 3])
    return mask


def draw_samples(draw: random.Random, count: int) -> list[Sample]:
    """One has been masked out whole, as a rejected rollout is."""
    masks = [draw_mask(draw) for _ in range(count)]
    masks[draw.randrange(count)] = [0, 0, 0]
    return [
        {
            "prompts": draw.choices(range(_TOKENS), k=draw.choice([1, 2, 7, 12])),
            "responses": draw.choices(range(_TOKENS), k=len(mask)),
            "response_mask": mask,
        }
        for mask in masks
    ]


def with_targets(draw: random.Random, sample: Sample, logprobs: Any, corrected: bool) -> Sample:
    """Adds what an update needs. `logprobs` are those that the policy gives now."""
    weights = {"rollout_is_weights": [draw.uniform(0.5, 2)] * len(logprobs)}
    return sample | {
        "advantages": [draw.choice([-1.5, -0.5, 0.75, 1.25])] * len(logprobs),
        "old_log_probs": [float(each) - draw.choice(_LOG_RATIOS) for each in logprobs],
        "ref_log_prob": [float(each) + draw.choice([-0.8, 0.5]) for each in logprobs],
        **(weights if corrected else {}),
    }
