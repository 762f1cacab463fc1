"""verl's advantages, losses and their gradients, against definitions in float64."""

import pytest

from vhil import Mismatch, deferred_imports

with deferred_imports():
    from . import algorithms

pytestmark = pytest.mark.needs("verl")

ESTIMATORS = (
    *("gae", "grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg"),
    *("reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax"),
)
LOSSES = "vanilla", "gspo", "cispo", "gpg", "sapo", "geo_mean"
UNTESTED = {
    *("gdpo", "optimal_token_baseline", "tir_optimal_token_baseline"),
    *("bypass_mode", "clip_cov", "dppo_kl", "dppo_tv", "dro", "kl_cov"),
}


def require_none(found):
    """The first line names every kind that differs, so that a known issue can hide no other."""
    if found:
        details = "\n".join(f"{kind}: {difference}" for kind, difference in found.items())
        raise Mismatch(f"it differs from its definition for: {', '.join(found)}\n{details}")


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_advantages(on_device, seed, estimator):
    require_none(on_device(algorithms.wrong_advantages, estimator, True, seed))


@pytest.mark.parametrize("estimator", [name for name in ESTIMATORS if "grpo" in name])
def test_advantages_without_the_deviation(on_device, seed, estimator):
    require_none(on_device(algorithms.wrong_advantages, estimator, False, seed))


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_and_gradient(on_device, seed, loss):
    require_none(on_device(algorithms.wrong_losses, loss, seed))


def test_each_algorithm_is_known(on_device, record):
    untested = on_device(algorithms.unruled)

    record.evidence(untested=untested)
    assert not {*ESTIMATORS, *LOSSES} & {*untested}
    if new := sorted({*untested} - UNTESTED):
        pytest.skip(f"untested, since vhil does not know them: {', '.join(new)}")
