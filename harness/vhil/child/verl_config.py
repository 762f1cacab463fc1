"""verl's own Hydra configuration, with what vhil needs and a test's settings laid over it."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hydra
import verl
from omegaconf import OmegaConf

from vhil.child.context import current
from vhil.core.attach import missing

_SHORT_FOR_ACTOR_ROLLOUT_REF = ("actor", "model", "ref", "rollout")


def verl_config(model: Path | str, settings: Mapping[str, Any]) -> Any:
    """As in Hydra, a `+` marks a key that verl's files leave out."""
    context = current()
    config = copy.deepcopy(_composed(tuple(context.worker.training_overrides())))
    ours = {
        "model.path": str(model),
        # verl's default needs flash-attn, which not every device has.
        "+model.override_config.attn_implementation": "sdpa",
        "+actor.fsdp_config.mixed_precision.param_dtype": context.dtype,
        "actor.ppo_micro_batch_size_per_gpu": 2,
        # Large, so that one step changes a model's answers.
        "actor.optim.lr": 0.003,
        "rollout.name": "vllm",
        "rollout.dtype": context.dtype,
        "rollout.tensor_model_parallel_size": 1,
        "rollout.log_prob_micro_batch_size_per_gpu": 2,
        "+rollout.enable_sleep_mode": "sleep" in context.capabilities,
        "rollout.agent.num_workers": 1,
    }
    for name, value in (*ours.items(), *settings.items()):
        key = name.lstrip("+")
        if key.partition(".")[0] in _SHORT_FOR_ACTOR_ROLLOUT_REF:
            key = f"actor_rollout_ref.{key}"
        if not name.startswith("+") and not _has(config, key):
            raise missing(f"setting {key} in verl's configuration (write +{name} to add it)")
        OmegaConf.update(config, key, value, force_add=True)
    return config


def _has(config: Any, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    section = OmegaConf.select(config, parent)
    return OmegaConf.is_dict(section) and name in [*section.keys()]


@functools.cache
def _composed(overrides: tuple[str, ...]) -> Any:
    folder = Path(verl.__file__).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", list(overrides))
