"""Runs in the engine's process."""

from typing import Any

from vhil.workload import after_import, hand_down, hook, member

from .core_probe import attach_probe
from .repairs import REPAIRS
from .scenario import Scenario
from .trace import Trace
from .traffic import Traffic


def prepare(*repairs: str) -> None:
    hand_down(prepare, *repairs)
    for module_name, repair in map(REPAIRS.__getitem__, repairs):
        after_import(module_name)(repair)

    @after_import("vllm.v1.engine.core")
    def attach(module: Any) -> None:
        core_class = member(module, "EngineCoreProc")
        member(core_class, "_process_engine_step")
        member(core_class, "_handle_client_request")
        attach_probe(core_class)


async def play(
    llm: Any, scenario: Scenario, models: list[str], adapters: list[str], lockstep: bool
) -> Trace:
    member(llm.engine_core, "_call_utility_async")
    traffic = Traffic(llm, models, adapters, lockstep)
    await traffic.start(scenario.seed)
    for method, arguments in scenario.actions:
        await getattr(traffic, method)(**arguments)
    return await traffic.finish()


async def sampling_fields(llm: Any) -> list[str]:
    return list(member(hook("vllm:SamplingParams"), "__struct_fields__"))
