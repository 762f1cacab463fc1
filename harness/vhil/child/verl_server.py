"""The engine's side of a weight sync: verl's worker extension and verl's server methods."""

import inspect
from collections.abc import Callable
from multiprocessing.connection import Listener
from typing import Any

from vhil.child.extension import Extension
from vhil.core.attach import hook, missing

SOCKET = "trainer.sock"
_ROLLOUT = "verl.workers.rollout.vllm_rollout"
_VerlExtension: Any = hook(f"{_ROLLOUT}.utils:vLLMColocateWorkerExtension")
_Server: Any = hook(f"{_ROLLOUT}.vllm_async_server:vLLMHttpServer")


class VerlExtension(Extension, _VerlExtension):
    pass


class _ServerWithoutRay(_Server):
    """verl's constructor would launch a server through Ray. Its methods need little of that."""

    def __init__(self, llm: Any) -> None:
        self.engine = llm
        self.node_rank = self.replica_rank = 0
        self.rollout_mode = hook("verl.workers.rollout.replica:RolloutMode").HYBRID
        self.config = hook("verl.workers.config:RolloutConfig")(name="vllm")

    def __getattr__(self, name: str) -> Any:
        # Attributes that the real constructor sets are vhil's to supply; a method is verl's.
        if f"self.{name}" in inspect.getsource(_Server.__init__):
            raise missing(f"way to run verl's server without Ray, as it now reads `{name}`")
        raise AttributeError(name)


def serve_trainer(llm: Any, run: Callable[..., Any], launched: bool) -> None:
    """Answers the calls that verl would send to its server actor, until the trainer hangs up."""
    if launched:
        from vhil.child.verl_launch import launched_server, server_manager

        server = launched_server()
        # As before each of verl's training steps. Its trainer wakes the engine again.
        run(server_manager().get_replicas()[0].sleep)
    else:
        server = _ServerWithoutRay(llm)
    with Listener(SOCKET, "AF_UNIX") as listener, listener.accept() as trainer:
        while (call := trainer.recv()) is not None:
            method, args, kwargs = call
            trainer.send(run(getattr(server, method), *args, **kwargs))
