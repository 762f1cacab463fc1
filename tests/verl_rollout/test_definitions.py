"""The definitions against values worked out on paper, so that they cannot follow verl's errors."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from suites.verl_rollout import definitions  # noqa: E402
from suites.verl_rollout.batches import Objective  # noqa: E402

OUTCOME = definitions.Outcome(
    rewards=[np.array([0.0, 3.0]), np.array([1.0]), np.array([2.0]), np.array([5.0])],
    values=[np.array([1.0, 2.0]), np.zeros(1), np.zeros(1), np.zeros(1)],
    groups=["a", "a", "a", "b"],
    baselines=[1, 1, 1, 1],
    gamma=0.5,
    lam=0.5,
    by_deviation=True,
)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("grpo", [1, 1, -1, 0, 5]),
        ("grpo_passk", [1, 1, 0, 0, 5]),
        ("rloo", [1.5, 1.5, -1.5, 0, 5]),
        ("opo", [0.75, 0.75, -1.25, -0.25, 5]),
        ("remax", [2, 2, 0, 1, 4]),
    ],
)
def test_advantages(estimator, expected):
    got = np.concatenate(definitions.ADVANTAGES[estimator](OUTCOME))

    assert got == pytest.approx(expected, abs=1e-5)


def test_gae_discounts_the_later_errors():
    assert definitions.gae(OUTCOME)[0] == pytest.approx([0 + 0.25 * 1, 1])


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 1, -1.1, -1.1), (2, 1, -1.28, 0), (0.5, -1, 0.8, 0), (2, -1, 2, 2), (4, -1, 2.5, 0)],
)
def test_ppo_clips_on_each_side_and_ignores_a_tools_token(ratio, advantage, loss, gradient):
    logprobs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    sample = {
        "response_mask": [1, 0],
        "old_log_probs": [-math.log(ratio), 9],
        "advantages": [advantage, 9],
    }

    got = definitions.loss_of(Objective(), [sample], [logprobs], [torch.zeros(2)])
    got.backward()

    assert got.item() == pytest.approx(loss)
    assert logprobs.grad.tolist() == pytest.approx([gradient, 0])
