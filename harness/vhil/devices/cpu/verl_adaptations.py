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
    f"{__name__}:let_fsdp_broadcast_from_the_host": (
        "FSDP refuses to broadcast weights that are on a CPU, though gloo can"
    ),
    f"{__name__}:copy_what_fsdp_offloads": (
        "FSDP frees weights once it has moved them to the host, where they were all along"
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


def let_fsdp_broadcast_from_the_host() -> None:
    @after_import("torch.distributed.fsdp._init_utils")
    def patch(module: Any) -> None:
        module._check_module_states_for_sync_module_states = lambda states: None


def copy_what_fsdp_offloads() -> None:
    @after_import("torch.distributed.fsdp._flat_param")
    def patch(module: Any) -> None:
        handle = module.FlatParamHandle
        handle.flat_param_to = functools.partialmethod(handle.flat_param_to, copy=True)
        # Moving them back gives their buffer a gradient, which only the host's gather minds.
        handle._all_gather_flat_param = module.torch.no_grad()(handle._all_gather_flat_param)
