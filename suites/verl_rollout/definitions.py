"""Advantages and losses in float64, one response at a time, as their papers define them.

Each takes only the tokens that the policy sampled, so masks and padding do not come into it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .batches import Objective

Rows = list[Any]
"""An array for each response."""


@dataclass
class Outcome:
    rewards: Rows
    values: Rows
    groups: list[str]
    baselines: list[float]
    gamma: float
    lam: float
    by_deviation: bool

    @property
    def scores(self) -> Any:
        return np.array([row.sum() for row in self.rewards])

    def per_group(self, advantage: Callable[[Any, Any], Any]) -> Rows:
        """`advantage(scores, lengths)` for a group. An answer that is alone has no baseline."""
        each, lengths = self.scores, np.array([*map(len, self.rewards)])
        for group in set(self.groups):
            if (members := np.array(self.groups) == group).sum() > 1:
                each[members] = advantage(self.scores[members], lengths[members])
        return [np.full(length, value) for length, value in zip(lengths, each, strict=True)]

    def scaled(self, values: Any, scores: Any) -> Any:
        return values / (scores.std(ddof=1) + 1e-6) if self.by_deviation else values


def _whitened(rows: Rows) -> Rows:
    pooled = np.concatenate(rows)
    return [(row - pooled.mean()) / np.sqrt(pooled.var(ddof=1) + 1e-8) for row in rows]


def _to_go(row: Any, discount: float) -> Any:
    return np.array([row[at:] @ discount ** np.arange(len(row) - at) for at in range(len(row))])


def gae(o: Outcome) -> Rows:
    """Before whitening."""
    pairs = zip(o.rewards, o.values, strict=True)
    return [_to_go(r + o.gamma * np.append(v, 0)[1:] - v, o.gamma * o.lam) for r, v in pairs]


def _grpo(o: Outcome) -> Rows:
    return o.per_group(lambda s, _: o.scaled(s - s.mean(), s))


def _rloo(o: Outcome) -> Rows:
    return o.per_group(lambda s, _: s - (s.sum() - s) / (len(s) - 1))


def _centred(o: Outcome) -> Rows:
    return o.per_group(lambda s, _: s - s.mean())


ADVANTAGES: dict[str, Callable[[Outcome], Rows]] = {
    "gae": lambda o: _whitened(gae(o)),
    "grpo": _grpo,
    "grpo_vectorized": _grpo,
    "grpo_passk": lambda o: o.per_group(
        lambda s, _: o.scaled((s == s.max()) * (s.max() - np.sort(s)[-2]), s)
    ),
    "rloo": _rloo,
    "rloo_vectorized": _rloo,
    "opo": lambda o: o.per_group(lambda s, lengths: s - s @ lengths / lengths.sum()),
    "gpg": lambda o: [a * len(o.scores) / max(np.count_nonzero(o.scores), 1) for a in _centred(o)],
    "reinforce_plus_plus": lambda o: _whitened([_to_go(row, o.gamma) for row in o.rewards]),
    "reinforce_plus_plus_baseline": lambda o: _whitened(_centred(o)),
    "remax": lambda o: [_to_go(r, 1) - b for r, b in zip(o.rewards, o.baselines, strict=True)],
}


def _ppo(o: Objective, ratio: Any, advantage: Any) -> Any:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - o.low, 1 + o.high) * advantage)


def _dual_clip(o: Objective, new: Any, old: Any, advantage: Any) -> Any:
    loss = _ppo(o, (new - old).exp(), advantage)
    return torch.where(advantage < 0, torch.minimum(loss, -o.dual * advantage), loss)


def _sapo(o: Objective, new: Any, old: Any, advantage: Any) -> Any:
    tau = torch.where(advantage > 0, *o.taus)
    return -4 / tau * torch.sigmoid(tau * ((new - old).exp() - 1)) * advantage


def _gmpo(o: Objective, new: Any, old: Any, advantage: Any) -> Any:
    step = torch.where(advantage > 0, (new - old).clamp(max=o.high), (new - old).clamp(min=-o.low))
    return -step.mean().exp() * advantage


POLICY_LOSSES: dict[str, Callable[[Objective, Any, Any, Any], Any]] = {
    "vanilla": _dual_clip,
    "gspo": lambda o, new, old, a: _ppo(o, (new + ((new - old).mean() - new).detach()).exp(), a),
    "cispo": lambda o, new, old, a: (
        -(new - old).exp().clamp(1 - o.low, 1 + o.high).detach() * a * new
    ),
    "gpg": lambda o, new, old, a: -a * new,
    "sapo": _sapo,
    "geo_mean": _gmpo,
}
PER_RESPONSE = ("sapo", "geo_mean")
"""These are always averaged over a response's tokens, and then over responses."""
KLS: dict[str, Callable[[Any], Any]] = {
    "kl": lambda d: d,
    "abs": lambda d: d.abs(),
    "mse": lambda d: d * d / 2,
    "low_var_kl": lambda d: (-d).exp() + d - 1,
    # The value of the last, and the gradient of the one before.
    "k3+": lambda d: d * d / 2 + ((-d).exp() + d - 1 - d * d / 2).detach(),
}
AGGREGATIONS: dict[str, Callable[[Objective, Rows], Any]] = {
    "token-mean": lambda o, rows: torch.cat(rows).mean(),
    "token-sum": lambda o, rows: torch.cat(rows).sum(),
    "seq-mean-token-sum": lambda o, rows: torch.cat(rows).sum() / len(rows),
    "seq-mean-token-sum-norm": lambda o, rows: torch.cat(rows).sum() / len(rows) / o.scale,
    "seq-mean-token-mean": lambda o, rows: sum(r.mean() for r in rows if len(r)) / len(rows),
}


def loss_of(o: Objective, samples: Sequence[Any], logprobs: Rows, entropies: Rows) -> Any:
    """Of one mini-batch, however it is split."""
    rows = []
    for sample, *columns in zip(samples, logprobs, entropies, strict=True):
        own = torch.tensor(sample["response_mask"], dtype=torch.bool)
        given = {
            name: torch.tensor(values, dtype=torch.float64)[own]
            for name, values in sample.items()
            if name != "prompts"
        }
        new, entropy = (column[own].double() for column in columns)
        loss = POLICY_LOSSES[o.loss](o, new, given["old_log_probs"], given["advantages"])
        loss = loss * given.get("rollout_is_weights", 1) - o.entropy * entropy
        rows.append(loss + o.kl_weight * KLS[o.kl](new - given["ref_log_prob"]) if o.kl else loss)
    return AGGREGATIONS[o.aggregation](o, rows)
