"""Runs in the process of an engine that verl has launched."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from vhil import Generation
from vhil.workload import around, member, server_manager

from .collecting import Messages, client_of, through_the_queue
from .trajectory import Trajectory

_TOKENS = 8


async def answer_greedily(llm: Any, prompts: list[list[int]], step: int) -> list[Generation]:
    """Through verl's client and server, which choose the adapter."""
    client = server_manager().get_client()
    sampling = {"temperature": 0, "max_tokens": _TOKENS, "ignore_eos": True, "logprobs": True}

    async def answer(name: int, prompt: list[int]) -> Generation:
        output = await client.generate(str(name), prompt_ids=prompt, sampling_params=sampling)
        stated = output.extra_fields.get("global_steps")
        assert stated == step, f"the server has the weights of step {step}, and says {stated}"
        rows = [dict([pair]) for pair in zip(output.token_ids, output.log_probs, strict=True)]
        return Generation.from_logprobs(prompt, output.token_ids, rows, _TOKENS)

    return list(await asyncio.gather(*map(answer, range(len(prompts)), prompts)))


async def roll_out(llm: Any, prompts: list[Messages]) -> list[tuple[Trajectory, int]]:
    async def abort_and_resume() -> None:
        [replica] = server_manager().get_replicas()
        await replica.abort_all_requests()
        await replica.resume_generation()

    return await roll_out_around(llm, prompts, abort_and_resume)


async def roll_out_around(
    llm: Any, prompts: list[Messages], interruption: Callable[[], Awaitable[None]]
) -> list[tuple[Trajectory, int]]:
    """Through the agent loop. Each comes with how many tokens it had when it was resumed."""
    manager, asked = server_manager(), list[list[int]]()

    def note(generate: Any, prompt: Any, **request: Any) -> Any:
        asked.append(list(prompt["prompt_token_ids"]))
        return generate(prompt=prompt, **request)

    around(llm, "generate", note)
    client = client_of(manager, resuming=True)
    rollouts = asyncio.ensure_future(through_the_queue(manager.config, client, prompts))
    states = member(llm.output_processor, "request_states").values()
    while not rollouts.done() and all(s.detokenizer.num_output_tokens() < 3 for s in states):
        await asyncio.sleep(0.001)
    await interruption()

    def resumed_at(each: Trajectory) -> int:
        whole = each.prompt + each.response
        return max(len(ids) for ids in asked if whole[: len(ids)] == ids) - len(each.prompt)

    return [(each, resumed_at(each)) for group in await rollouts for each in group]
