"""verl's own Hydra configuration, with what vhil needs and a test's settings laid over it."""

import hashlib
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hydra
import omegaconf
import verl
from omegaconf import OmegaConf

from vhil.child.context import current
from vhil.core.attach import missing
from vhil.core.locations import cache_dir

_SHORT_FOR_ACTOR_ROLLOUT_REF = ("actor", "model", "ref", "rollout")


def verl_config(model: Path | str, settings: Mapping[str, Any]) -> Any:
    """As in Hydra, a `+` marks a key that verl's files leave out."""
    context = current()
    config = _composed(context.worker.training_overrides())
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


def _composed(overrides: list[str]) -> Any:
    """Hydra takes over half a second, so its result is kept for as long as its input stays."""
    folder = Path(verl.__file__).parent / "trainer" / "config"
    files = [(str(file.relative_to(folder)), file.read_bytes()) for file in folder.rglob("*.yaml")]
    recipe = repr((sorted(files), overrides, hydra.__version__, omegaconf.__version__))
    kept = cache_dir() / "verl-configs" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if kept.exists():
        return pickle.loads(kept.read_bytes())
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    kept.parent.mkdir(exist_ok=True)
    draft = kept.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(config))
    draft.replace(kept)
    return config
