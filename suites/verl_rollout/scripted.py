"""verl's servers, client and load balancer as they are, around engines that follow a script."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vhil.workload import hook, launch_servers, local_ray, member

_SERVER = "verl.workers.rollout.vllm_rollout.vllm_async_server:vLLMHttpServer"


@dataclass
class Request:
    prompt: list[int]
    sampling: Any
    priority: int
    replica: int


@dataclass
class Reply:
    tokens: list[int]
    logprobs: list[float]
    routed_experts: Any
    finish_reason: str


@dataclass
class Launch:
    """Of one server."""

    replica: int
    node: int
    arguments: Any
    """vLLM's `AsyncEngineArgs`, as its own parser has read them."""


@dataclass
class Servers:
    manager: Any = None
    launches: list[Launch] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)


class _Engine:
    def __init__(self, answer: Callable[[Request], Reply], servers: Servers, launch: Launch):
        self._answer, self._servers, self._launch = answer, servers, launch

    async def list_loras(self) -> set[int]:
        return set()

    async def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, priority: int = 0, **_: Any
    ) -> AsyncIterator[Any]:
        tokens = list(prompt["prompt_token_ids"])
        request = Request(tokens, sampling_params, priority, self._launch.replica)
        self._servers.requests.append(request)
        await asyncio.sleep(0)
        reply, logprob = self._answer(request), hook("vllm.logprobs:Logprob")
        rows = [{t: logprob(each)} for t, each in zip(reply.tokens, reply.logprobs, strict=True)]
        routes = getattr(self._launch.arguments, "enable_return_routed_experts", False)
        completion = SimpleNamespace(
            token_ids=reply.tokens,
            logprobs=None if sampling_params.logprobs is None else rows,
            routed_experts=reply.routed_experts if routes else None,
            finish_reason=reply.finish_reason,
        )
        yield SimpleNamespace(outputs=[completion], num_cached_tokens=0, metrics=None)


@contextlib.asynccontextmanager
async def scripted_servers(
    config: Any, devices: int, answer: Callable[[Request], Reply]
) -> AsyncIterator[Servers]:
    servers, ports, server_class = Servers(), itertools.count(1), hook(_SERVER)

    async def run(server: Any, flags: Any) -> None:
        arguments = hook("vllm.engine.arg_utils:AsyncEngineArgs").from_cli_args(flags)
        servers.launches.append(launch := Launch(server.replica_rank, server.node_rank, arguments))
        server.engine = _Engine(answer, servers, launch)
        member(server, "_server_port")
        server._server_port = next(ports)

    for name in ("run_server", "run_headless"):
        member(server_class, name)
    sleep = asyncio.sleep
    with (
        local_ray(Path.cwd().name),
        mock.patch.multiple(server_class, run_server=run, run_headless=run),
        # verl waits a second before it resumes a rollout.
        mock.patch.object(asyncio, "sleep", lambda seconds: sleep(min(seconds, 0.005))),
    ):
        servers.manager = await launch_servers(config, [*map(str, range(devices))])
        yield servers
