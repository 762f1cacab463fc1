"""The Hydra overrides of a run. A `+` marks a key that verl's own file leaves out."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import isolation
from .records import Plan

_HERE = Path(__file__).parent
_ACTOR = "actor_rollout_ref.actor"
_MODEL = "actor_rollout_ref.model"
_ROLLOUT = "actor_rollout_ref.rollout"
# Each is enough at a token a byte.
_PROMPT_TOKENS = 896
_TOOL_EXCHANGE_TOKENS = 160
# This package has one name in a checkout, and another in a wheel.
AGENT_LOOP = {"name": "scripted_call", "_target_": f"{__package__}.tool_agent.ScriptedCallLoop"}
_TOOL_SETTINGS = {
    f"{_ROLLOUT}.multi_turn.enable": True,
    f"{_ROLLOUT}.multi_turn.format": "hermes",
    f"{_ROLLOUT}.multi_turn.max_assistant_turns": 2,
    f"{_ROLLOUT}.multi_turn.function_tool_path": _HERE / "tool.py",
    f"{_ROLLOUT}.agent.default_agent_loop": AGENT_LOOP["name"],
}


@dataclass(frozen=True)
class Files:
    """Where a run reads and writes."""

    folder: Path

    @property
    def prompts(self) -> Path:
        return self.folder / "prompts.jsonl"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def agent_loops(self) -> Path:
        return self.folder / "agent-loops.yaml"

    @property
    def rollouts(self) -> Path:
        return self.folder / "rollouts"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"global_step_{step}" / "actor" / "huggingface"


def context_length(plan: Plan) -> int:
    return _PROMPT_TOKENS + plan.response_tokens + (_TOOL_EXCHANGE_TOKENS if plan.tool else 0)


def settings(
    plan: Plan, files: Files, *, dtype: str, ranks: int, can_sleep: bool
) -> dict[str, Any]:
    """The trainer is sharded over `ranks` devices, and one engine spans them all."""
    samples = plan.prompts_per_step * plan.group_size
    response_tokens = context_length(plan) - _PROMPT_TOKENS
    ray_arguments = {**isolation.ray_arguments(), "object_store_memory": 256 << 20}
    return {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": files.prompts,
        "data.val_files": files.prompts,
        "data.train_batch_size": plan.prompts_per_step,
        "data.max_prompt_length": _PROMPT_TOKENS,
        "data.max_response_length": response_tokens,
        "data.shuffle": False,
        "data.dataloader_num_workers": 0,
        "reward.custom_reward_function.path": _HERE / "task.py",
        f"{_MODEL}.path": plan.model,
        # verl's defaults need flash-attn, which not every device has.
        f"{_MODEL}.use_remove_padding": False,
        f"+{_MODEL}.override_config.attn_implementation": "sdpa",
        f"{_ACTOR}.strategy": "fsdp2",
        f"+{_ACTOR}.fsdp_config.mixed_precision.param_dtype": dtype,
        f"{_ACTOR}.optim.lr": plan.learning_rate,
        # Decay would move the weights without any gradient.
        f"{_ACTOR}.optim.weight_decay": 0.0,
        f"{_ACTOR}.ppo_mini_batch_size": plan.prompts_per_step,
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu": samples // ranks,
        f"{_ACTOR}.checkpoint.save_contents": ["hf_model"],
        f"{_ROLLOUT}.name": "vllm",
        f"{_ROLLOUT}.dtype": dtype,
        f"{_ROLLOUT}.n": plan.group_size,
        f"{_ROLLOUT}.ignore_eos": True,
        f"{_ROLLOUT}.calculate_log_probs": True,
        f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu": samples // ranks,
        f"{_ROLLOUT}.tensor_model_parallel_size": ranks,
        f"{_ROLLOUT}.max_model_len": context_length(plan),
        f"{_ROLLOUT}.max_num_batched_tokens": 512,
        f"{_ROLLOUT}.max_num_seqs": samples,
        f"{_ROLLOUT}.gpu_memory_utilization": 0.2,
        # The first makes verl call sleep and wake_up; the second lets them free memory.
        f"{_ROLLOUT}.free_cache_engine": plan.sleep,
        f"+{_ROLLOUT}.enable_sleep_mode": plan.sleep and can_sleep,
        **{f"+{_ROLLOUT}.engine_kwargs.vllm.{name}": value for name, value in plan.engine.items()},
        **(_TOOL_SETTINGS if plan.tool else {}),
        **({f"{_ROLLOUT}.agent.agent_loop_config_path": files.agent_loops} if plan.tool else {}),
        "trainer.n_gpus_per_node": ranks,
        "trainer.total_training_steps": plan.steps,
        "trainer.val_before_train": False,
        "trainer.logger": ["console", "file"],
        "trainer.rollout_data_dir": files.rollouts,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": files.checkpoints,
        # Each of these is a process that imports the stack, and verl starts eight of each.
        f"{_ROLLOUT}.agent.num_workers": 1,
        "reward.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        # Logical: verl reserves three a rank and two for its queue, and waits forever for fewer.
        "ray_kwargs.ray_init.num_cpus": 3 * ranks + 5,
        **{f"+ray_kwargs.ray_init.{name}": value for name, value in ray_arguments.items()},
    }


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_literal(value)}" for key, value in values.items()]


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    if isinstance(value, str | Path):
        # Hydra reads a backslash as an escape only in a run that ends at a quote.
        escaped = re.sub(r"(\\+)(?='|$)", r"\1\1", str(value)).replace("'", r"\'")
        return f"'{escaped}'"
    return json.dumps(value)
