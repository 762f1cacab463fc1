"""What verl needs to run on a CPU. The host half reads this, so it imports no torch or verl."""

import functools
from typing import Any

from vhil.process.hooks import after_import

ENVIRONMENT: dict[str, str] = {
    "VERL_USE_EXTERNAL_MODULES": "vhil.devices.cpu.verl_platform",
    "VERL_PLATFORM": "cpu",
    # Only picks a class: verl registers its FSDP engine for accelerators alone.
    "VERL_ENGINE_DEVICE": "cuda",
}

ADAPTATIONS: dict[str, str] = {
    f"{__name__}:name_gloo_once": (
        "verl asks for the backend 'cpu:gloo,cpu:gloo' on a CPU, which torch refuses"
    ),
}

TRAINING_OVERRIDES: list[str] = [
    "trainer.device=cpu",
    # Logical ones, for `CpuPlatform.ray_resource_name`.
    "+ray_kwargs.ray_init.num_gpus=${trainer.n_gpus_per_node}",
    "actor_rollout_ref.rollout.enforce_eager=True",
    "actor_rollout_ref.actor.fsdp_config.use_torch_compile=False",
]


def name_gloo_once() -> None:
    @after_import("verl.utils.distributed")
    def patch(module: Any) -> None:
        initialize = module.initialize_global_process_group_ray

        @functools.wraps(initialize)
        def over_gloo(timeout_second: int | None = None, backend: str | None = None) -> Any:
            return initialize(timeout_second, backend or "cpu:gloo")

        module.initialize_global_process_group_ray = over_gloo
