"""The supervisor's handle on a `vllm serve`."""

from functools import partial
from pathlib import Path
from typing import Any

from vhil.child.preload import ENGINE
from vhil.core.engine_spec import EngineSpec
from vhil.supervisor.children import Supervisor
from vhil.supervisor.engine import record_runner
from vhil.supervisor.fit import blaming_the_profile, require_kept
from vhil.supervisor.workloads import Workload, locate


class Server:
    def __init__(self, supervisor: Supervisor, spec: EngineSpec, test_folder: Path) -> None:
        __tracebackhide__ = True
        self._supervisor = supervisor
        self._test_folder = test_folder
        start = partial(supervisor.start, "server", ENGINE, spec.stock, spec.environment)
        shared = supervisor.share(("server", spec), start)
        shared.reusable = False
        self._child = shared.child
        if shared.state is None:
            timeout = supervisor.limits.start_seconds
            with blaming_the_profile(supervisor, spec, self._child):
                self._child.host("vhil.child.server:LiveServer", spec, timeout=timeout)
            shared.state = self._child.call(".describe", timeout=timeout)
            self._child.depend_on([shared.state["pid"]])
            supervisor.trial.record.measure("start", shared.state["seconds"], unit="s", kind="time")
        record_runner(supervisor, spec, shared.state["runner"])
        require_kept(supervisor, spec, shared.state["settled"])
        shared.reusable = not supervisor.cold

    def ask(self, workload: Workload, *args: Any) -> Any:
        """Calls `workload(client, model_name, *args)` with an `openai` client of this server."""
        __tracebackhide__ = True
        function = locate(workload, self._test_folder)
        return self._child.call(
            ".ask", function, *args, timeout=self._supervisor.limits.call_seconds
        )

    def close(self) -> None:
        self._child.close()
