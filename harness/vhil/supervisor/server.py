"""The supervisor's handle on a `vllm serve`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from vhil.child.preload import ENGINE
from vhil.core.deferred import call, deferred_imports
from vhil.core.engine_spec import EngineSpec
from vhil.supervisor.children import Supervisor
from vhil.supervisor.engine import record_runner
from vhil.supervisor.fit import blaming_the_profile, require_kept
from vhil.supervisor.host_memory import measure_host_memory
from vhil.supervisor.workloads import workload_call

with deferred_imports():
    from vhil.child.server import LiveServer

P = ParamSpec("P")
R = TypeVar("R")


class Server:
    def __init__(self, supervisor: Supervisor, spec: EngineSpec, test_folder: Path) -> None:
        __tracebackhide__ = True
        self._timeout = supervisor.limits.call_seconds
        self._test_folder = test_folder
        start = partial(supervisor.start, "server", ENGINE, spec.stock, spec.environment)
        shared = supervisor.share(("server", spec), start)
        shared.reusable = False
        self._child = shared.child
        if is_new := not shared.last_user:
            with blaming_the_profile(supervisor, spec, self._child):
                self._child.host(call(LiveServer, spec), supervisor.limits.start_seconds)
        startup = self._child.call_hosted(self._timeout, LiveServer.startup)
        if is_new:
            self._child.depend_on([startup.pid])
            supervisor.trial.record.measure("start", startup.seconds, unit="s", kind="time")
            supervisor.mark_started(self._child)
        record_runner(supervisor, spec, startup.model_runner)
        require_kept(supervisor, spec, startup.settled)
        shared.reusable = not supervisor.cold
        self._measure_memory = partial(measure_host_memory, self._child, supervisor.trial.record)
        supervisor.trial.measure_at_the_end.append(self._measure_memory)

    @overload
    def ask(
        self, workload: Callable[Concatenate[Any, str, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    @overload
    def ask(self, workload: str, /, *args: Any, **kwargs: Any) -> Any: ...

    def ask(self, workload: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `workload(client, model_name, *args)` with an `openai` client of this server."""
        __tracebackhide__ = True
        asked = workload_call(workload, self._test_folder, args, kwargs)
        return self._child.call_hosted(self._timeout, LiveServer.ask, asked)

    def close(self) -> None:
        self._measure_memory()
        self._child.close()
