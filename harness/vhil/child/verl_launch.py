"""Has verl's own manager, replicas and servers build the engines."""

import asyncio
import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vhil.child.local_ray import LocalActor, local_ray
from vhil.child.verl_config import verl_config
from vhil.core.attach import hook, member
from vhil.core.engine_spec import EngineSpec
from vhil.core.errors import UsageError

# The engine arguments that verl has a setting for. Any other goes through its `engine_kwargs`.
_SETTING_FOR = {
    "tensor_parallel_size": "tensor_model_parallel_size",
    **{name: name for name in ("dtype", "data_parallel_size", "enforce_eager", "load_format")},
    **{name: name for name in ("max_model_len", "max_num_batched_tokens", "max_num_seqs", "seed")},
    **{name: name for name in ("enable_chunked_prefill", "enable_prefix_caching", "logprobs_mode")},
    **{name: name for name in ("enable_sleep_mode", "gpu_memory_utilization", "scheduling_policy")},
}
_for_good = contextlib.ExitStack()
_launched: list[Any] = []


async def launch_servers(config: Any, devices: list[str]) -> Any:
    """Returns verl's `LLMServerManager`, with as many replicas as fit on those devices."""
    loop, on_a_node = asyncio.get_running_loop(), config.trainer.n_gpus_per_node
    workers = [
        LocalActor(None, loop, (rank // on_a_node, device)) for rank, device in enumerate(devices)
    ]
    group = SimpleNamespace(world_size=len(workers), workers=workers)
    manager = hook("verl.workers.rollout.llm_server:LLMServerManager")
    return await manager.create(config=config, worker_group=group)


async def launch_engine(spec: EngineSpec, arguments: dict[str, Any]) -> Any:
    """Returns the `AsyncLLM` that verl has built."""
    settings = {"trainer.n_gpus_per_node": spec.ranks}
    for name, value in arguments.items():
        if name == "enable_expert_parallel":
            settings["rollout.expert_parallel_size"] = spec.ranks if value else 1
        elif name != "model":
            settings[f"+rollout.{_SETTING_FOR.get(name, f'engine_kwargs.vllm.{name}')}"] = value
    config = verl_config(spec.model, settings | (spec.verl_config or {}))
    visible = os.environ.get(hook("verl.utils.device:get_visible_devices_keyword")())
    devices = visible.split(",") if visible else [*map(str, range(spec.ranks))]
    # verl names its sockets by job, and this folder's name is the child's alone.
    _for_good.enter_context(local_ray(Path.cwd().name))
    _launched.append(await launch_servers(config, devices[: spec.ranks]))
    return member(launched_server(), "engine")


def server_manager() -> Any:
    """In the process of an engine that verl launched, verl's `LLMServerManager`."""
    if not _launched:
        raise UsageError("verl did not launch this engine. Pass verl_config={} to start_engine.")
    return _launched[0]


def launched_server() -> Any:
    return member(server_manager(), "server_handles")[0].instance
