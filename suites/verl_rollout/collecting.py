"""Runs verl's agent loops on a batch of prompts, and reads what would reach its trainer."""

import asyncio
from typing import Any
from unittest import mock

import numpy as np

from vhil import Mismatch
from vhil.workload import hook

from .trajectory import Trajectory

Messages = list[dict[str, Any]]


def client_of(manager: Any, resuming: bool) -> Any:
    name = "FullyAsyncLLMServerClient" if resuming else "LLMServerClient"
    return manager.get_client(hook(f"verl.workers.rollout.llm_server:{name}"))


async def through_the_queue(
    config: Any, client: Any, prompts: list[Messages], validate: bool = False
) -> list[list[Trajectory]]:
    """As verl's default trainer gets them: a group for each prompt."""
    manager_class = hook("verl.trainer.ppo.v1:AgentLoopManagerTQ")
    names = [f"prompt-{index}" for index in range(len(prompts))]
    groups: dict[str, list[Trajectory]] = {name: [] for name in names}
    ended = {name: asyncio.Event() for name in names}
    keys_put: list[str] = []

    async def put_status(key: str, tag: dict[str, str], **_: Any) -> None:
        if tag["status"] != "running":
            ended[key].set()

    async def put(keys: list[str], fields: Any, **_: Any) -> None:
        keys_put.extend(keys)
        for index in range(len(keys)):
            row = {name: getattr(v[index], "data", v[index]) for name, v in fields.items()}
            groups[row["uid"]].append(_from_row(row))

    batch = hook("verl.utils.tensordict_utils:get_tensordict")(
        {"raw_prompt": prompts, "uid": names, "index": [*range(len(prompts))]},
        {"global_steps": 1, "validate": validate},
    )
    queue: dict[str, Any] = {
        "init": lambda: None,
        "async_kv_put": put_status,
        "async_kv_batch_put": put,
    }
    with mock.patch.multiple(hook("verl.trainer.ppo.v1.agent_loop_tq:tq"), **queue):
        manager = await manager_class.create(config=config, llm_client=client)
        await asyncio.to_thread(manager.generate_sequences, batch)
        await asyncio.gather(*(event.wait() for event in ended.values()))
    _require(len(set(keys_put)) == len(keys_put), "two trajectories have one key in the queue")
    return list(groups.values())


def _from_row(row: dict[str, Any]) -> Trajectory:
    prompt, response = row["prompts"].tolist(), row["responses"].tolist()
    _require(row["input_ids"].tolist() == prompt + response, "input_ids is not the two together")
    places = [*range(len(prompt) + len(response))]
    _require(row["position_ids"].tolist() == places, "position_ids does not count the tokens")
    _require(row["loss_mask"].equal(row["response_mask"]), "loss_mask is not response_mask")
    return Trajectory(
        prompt,
        response,
        row["response_mask"].tolist(),
        row["rollout_log_probs"].tolist() if "rollout_log_probs" in row else None,
        row["routed_experts"].numpy() if "routed_experts" in row else None,
        int(row["num_turns"]),
        row["extra_fields"],
    )


async def as_a_padded_batch(
    config: Any, client: Any, prompts: list[Messages], validate: bool = False
) -> list[list[Trajectory]]:
    """As verl's other trainers get them. Those repeat each prompt themselves."""
    rollout = config.actor_rollout_ref.rollout
    size = rollout.val_kwargs.n if validate else rollout.n
    column = np.empty(len(prompts) * size, dtype=object)
    for index in range(len(column)):
        column[index] = prompts[index // size]
    batch = hook("verl:DataProto")(
        non_tensor_batch={"raw_prompt": column}, meta_info={"validate": validate}
    )
    manager_class = hook("verl.experimental.agent_loop:AgentLoopManager")
    manager = await manager_class.create(config=config, llm_client=client)
    output = await manager.generate_sequences(batch)
    shape = len(column), rollout.prompt_length + rollout.response_length
    _require(output.batch["input_ids"].shape == shape, f"the batch's shape is not {shape}")
    rows = [_from_padded(output[index], rollout.prompt_length) for index in range(len(column))]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _from_padded(item: Any, width: int) -> Trajectory:
    row = {name: tensor.numpy() for name, tensor in item.batch.items()}
    real = row["attention_mask"].astype(bool)
    first, length = width - real[:width].sum(), real[width:].sum()
    _require(real[first : width + length].all(), "the padding is not at the two ends")
    together = np.concatenate([row["prompts"], row["responses"]])
    _require((row["input_ids"] == together).all(), "input_ids is not the two together")
    places = np.arange(real.sum())
    _require((row["position_ids"][real] == places).all(), "position_ids does not count the tokens")
    _require(not row["response_mask"][length:].any(), "response_mask takes in padding")
    return Trajectory(
        row["prompts"][first:].tolist(),
        row["responses"][:length].tolist(),
        row["response_mask"][:length].tolist(),
        row["rollout_log_probs"][:length].tolist() if "rollout_log_probs" in row else None,
        row["routed_experts"][real] if "routed_experts" in row else None,
        int(item.non_tensor_batch["__num_turns__"]),
        item.non_tensor_batch,
    )


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Mismatch(f"batch: {otherwise}")


COLLECTORS = {"queue": through_the_queue, "padded": as_a_padded_batch}
