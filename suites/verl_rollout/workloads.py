"""Runs verl's agent loops and its launch against scripted engines."""

import asyncio
import dataclasses
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vhil import Mismatch
from vhil.workload import hook, verl_config

from . import settings as rules
from .collecting import COLLECTORS, client_of
from .conversations import ROOMY, draw_conversation, draw_settings
from .expectation import Expectation
from .policy import Policy
from .scripted import Reply, scripted_servers
from .templates import TEMPLATES

_CONVERSATIONS = 12


def converse(
    model: Path, template: str, tools: bool, numbers: list[int], seed: int
) -> Counter[str]:
    """Each number is a batch, with settings of its own. Returns what happened in them."""
    tokenizer, seen = AutoTokenizer.from_pretrained(model), Counter[str]()
    for number in numbers:
        draw, resuming = random.Random(f"{seed}/{template}/{number}"), number // 2 % 2 == 1
        settings = draw_settings(draw, number, tools) | {"trainer.n_gpus_per_node": 1}
        roomy = settings["rollout.response_length"] == ROOMY
        conversations = [
            draw_conversation(draw, index, tools, resuming, roomy)
            for index in range(_CONVERSATIONS)
        ]
        config = verl_config(model, settings)
        policy = Policy(tokenizer, TEMPLATES[template], conversations, config)
        prompts = [each.messages for each in conversations]
        expectation = Expectation(policy, config)
        try:
            batches = asyncio.run(_roll_out(config, policy, prompts, resuming))
            if policy.faults:
                raise policy.faults[0]
            for groups in batches:
                for group, conversation in zip(groups, conversations, strict=True):
                    if len(group) != settings["rollout.n"]:
                        raise Mismatch(
                            f"batch: a prompt has {len(group)} trajectories. See the log"
                        )
                    for trajectory in group:
                        expectation.check(trajectory, conversation)
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch}\n\nResuming: {resuming}. Settings: {settings}") from None
        seen += policy.seen + expectation.seen
    return seen


async def _roll_out(config: Any, policy: Policy, prompts: list[Any], resuming: bool) -> list[Any]:
    async with scripted_servers(config, 1, policy) as servers:
        client = client_of(servers.manager, resuming)
        return [await collect(config, client, prompts) for collect in COLLECTORS.values()]


def launch(model: Path, layout: rules.Layout, settings: dict[str, Any]) -> rules.Arrived:
    """Launches every replica, and sends training and validation requests through each."""
    config = verl_config(model, settings)
    prompts = [[{"role": "user", "content": "?"}]] * 2 * layout.replicas

    async def run() -> rules.Arrived:
        reply = Reply([7], [-1.0], None, "stop")
        async with scripted_servers(config, layout.devices, lambda _: reply) as servers:
            arrived = rules.Arrived(
                [(each.replica, each.node, _plain(each.arguments)) for each in servers.launches]
            )
            client = client_of(servers.manager, resuming=False)
            for validate, requests in ((False, arrived.training), (True, arrived.validation)):
                for collect in COLLECTORS.values():
                    await collect(config, client, prompts, validate)
                    fields = [
                        {"replica": each.replica, **_plain(each.sampling)}
                        for each in servers.requests
                    ]
                    requests.append(fields)
                    servers.requests.clear()
            arrived.prompts = len(prompts)
            return arrived

    return asyncio.run(run())


def _plain(holder: Any) -> dict[str, Any]:
    """Its fields as plain data, with those of its compilation settings."""
    names = getattr(holder, "__struct_fields__", None) or vars(holder)
    fields = {name: getattr(holder, name) for name in names}
    if compilation := fields.get("compilation_config"):
        fields["cudagraph_capture_sizes"] = compilation.cudagraph_capture_sizes
        fields["cudagraph_mode"] = compilation.cudagraph_mode.name
    return dict(json.loads(json.dumps(fields, default=lambda value: type(value).__name__)))


def rollout_settings(model: Path) -> list[str]:
    """Those in verl's files, and those that only its dataclass has."""
    rollout = verl_config(model, {}).actor_rollout_ref.rollout
    names = {field.name for field in dataclasses.fields(hook("verl.workers.config:RolloutConfig"))}
    names |= {*rollout.keys()}
    for section in rules.SECTIONS:
        names.remove(section)
        names |= {f"{section}.{name}" for name in rollout[section]}
    return sorted(name for name in names if not name.rpartition(".")[2].startswith("_"))
