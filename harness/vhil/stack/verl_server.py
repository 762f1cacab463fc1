"""The engine's side of a weight sync: verl's worker extension and verl's server methods."""

from collections.abc import Callable
from multiprocessing.connection import Listener
from types import SimpleNamespace
from typing import Any

from vhil.stack.attach import hook
from vhil.stack.extension import Extension

SOCKET = "trainer.sock"
_ROLLOUT = "verl.workers.rollout.vllm_rollout"
_VerlExtension: Any = hook(f"{_ROLLOUT}.utils:vLLMColocateWorkerExtension")
_Server: Any = hook(f"{_ROLLOUT}.vllm_async_server:vLLMHttpServer")


class VerlExtension(Extension, _VerlExtension):
    pass


def serve_trainer(llm: Any, run: Callable[..., Any]) -> None:
    """Answers the calls that verl would send to its server actor, until the trainer hangs up."""
    # Its constructor would launch a server through Ray. The methods need only the engine.
    server = object.__new__(_Server)
    vars(server).update(engine=llm, node_rank=0, config=SimpleNamespace(free_cache_engine=False))
    with Listener(SOCKET, "AF_UNIX") as listener, listener.accept() as trainer:
        while (call := trainer.recv()) is not None:
            method, args, kwargs = call
            trainer.send(run(getattr(server, method), *args, **kwargs))
