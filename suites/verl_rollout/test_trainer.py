"""The log-probabilities and the update of verl's trainer, on ragged multi-turn batches."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from vhil import Mismatch, deferred_imports

from .batches import Objective, draw_samples, with_targets

with deferred_imports():
    from . import gradients

pytestmark = pytest.mark.needs("verl")

# Times the reference's own rounding error: for one token, and for a whole tensor's norm.
TOKEN_LIMIT, TENSOR_LIMIT = 12, 5
MOST_NORM = 0.5
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
PADDED = {"model.use_remove_padding": False}
BY_TOKENS = {
    "actor.use_dynamic_bsz": True,
    "actor.ppo_max_token_len_per_gpu": 48,
    "rollout.log_prob_max_token_len_per_gpu": 40,
}
FUSED = {"model.use_fused_kernels": True}
IN_CHUNKS = {
    "actor.fsdp_config.entropy_from_logits_with_chunking": True,
    "actor.fsdp_config.entropy_from_logits_chunk_size": 7,
    "actor.fsdp_config.entropy_checkpointing": True,
}


@dataclass(frozen=True)
class Case:
    strategy: str
    dtype: str
    devices: int
    temperature: float
    objective: Objective
    settings: dict
    tied: bool = False


WITH_ALL = Objective(kl="low_var_kl", entropy=0.1)
BY_RESPONSE = Objective(aggregation="seq-mean-token-mean", entropy=0.1)
CASES = {
    "float32-packed-by-tokens-2-ranks": Case("fsdp2", "float32", 2, 0.7, WITH_ALL, BY_TOKENS),
    "float32-padded-2-ranks": Case("fsdp", "float32", 2, 1.3, BY_RESPONSE, PADDED),
    "float32-packed-fused": Case("fsdp", "float32", 1, 0.7, WITH_ALL, FUSED),
    "float32-padded-fused": Case("fsdp2", "float32", 1, 0.7, BY_RESPONSE, FUSED | PADDED, True),
    "float32-untied-fused": Case("fsdp2", "float32", 1, 0.7, BY_RESPONSE, FUSED | PADDED),
    "bfloat16-packed": Case("fsdp", "bfloat16", 1, 1.0, Objective(entropy=0.1), IN_CHUNKS),
    "bfloat16-padded": Case("fsdp2", "bfloat16", 1, 0.5, Objective(kl="mse"), PADDED),
    "float16-packed": Case("fsdp2", "float16", 1, 0.5, Objective(), {}),
    "float16-padded": Case("fsdp", "float16", 1, 1.0, BY_RESPONSE, PADDED | BY_TOKENS),
}


NIGHTLY = "float32-packed-fused", "float32-untied-fused", "float16-padded"


def parameter(name, case):
    marks = [pytest.mark.devices(case.devices), *[pytest.mark.nightly] * (name in NIGHTLY)]
    return pytest.param(case, id=name, marks=marks)


@pytest.mark.parametrize("case", [parameter(*each) for each in CASES.items()])
def test_numbers_match(trainer, on_device, models, record, seed, case):
    model = models.shrunk("qwen2", dtype="float32", tie_word_embeddings=case.tied, **SHAPE)
    draw = random.Random(seed)
    settings = {
        "actor.strategy": case.strategy,
        "+actor.fsdp_config.mixed_precision.param_dtype": case.dtype,
        "rollout.temperature": case.temperature,
        **{"actor.optim.optimizer": "SGD", "actor.optim.lr": 1.0, "actor.optim.weight_decay": 0.0},
        "actor.optim.clip_grad": MOST_NORM,
    }
    actor = trainer(model, settings | case.objective.settings | case.settings)
    samples = draw_samples(draw, 8)
    exact, rounded = on_device(gradients.scores, model.path, samples, case.temperature, case.dtype)

    got = actor.compute_log_prob(samples)

    for row, name in enumerate(("log_probs", "entropy")):
        expected, near = (np.concatenate([pair[row] for pair in each]) for each in (exact, rounded))
        errors = np.abs(np.concatenate([each[name] for each in got]) - expected)
        noise = np.sqrt(np.mean((near - expected) ** 2)) + np.abs(expected).max() * 2**-24
        require_within(record, name, name, errors.max(), TOKEN_LIMIT * noise)

    corrected = case.devices > 1
    samples = [with_targets(draw, s, e[0], corrected) for s, e in zip(samples, exact, strict=True)]
    stated = actor.step(samples)

    update = samples, case.objective, case.temperature, case.dtype, MOST_NORM, stated
    new = actor.weights("float32")
    for each in on_device(gradients.compare_update, model.path, new.path, *update):
        require_within(record, "gradient", each.what, each.error, TENSOR_LIMIT * each.noise)


def require_within(record, name, what, error, limit):
    record.measure(f"{name}_error", error / limit, unit="of the limit", limit=1)
    if not error <= limit:
        raise Mismatch(f"{what} is off by {error:.3g} (limit {limit:.2g})")
