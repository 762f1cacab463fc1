"""The supervisor's handle on a `vllm serve`."""

from functools import partial
from pathlib import Path
from typing import Any

from vhil.child.preload import ENGINE
from vhil.core.engine_spec import EngineSpec
from vhil.supervisor.bench import Bench
from vhil.supervisor.engine import record_runner
from vhil.supervisor.fit import blaming_the_profile, require_kept
from vhil.supervisor.workloads import Workload, locate


class Server:
    def __init__(self, bench: Bench, spec: EngineSpec, test_folder: Path) -> None:
        __tracebackhide__ = True
        self._bench = bench
        self._test_folder = test_folder
        start = partial(bench.start, "server", ENGINE, spec.stock, spec.environment)
        tenant = bench.share(("server", spec), start)
        tenant.reusable = False
        self._child = tenant.child
        if tenant.state is None:
            timeout = bench.limits.start_seconds
            with blaming_the_profile(bench, spec, self._child):
                self._child.host("vhil.child.server:LiveServer", spec, timeout=timeout)
            tenant.state = self._child.call(".describe", timeout=timeout)
            self._child.depend_on([tenant.state["pid"]])
            bench.trial.record.measure("start", tenant.state["seconds"], unit="s", kind="time")
        record_runner(bench, spec, tenant.state["runner"])
        require_kept(bench, spec, tenant.state["settled"])
        tenant.reusable = not bench.cold

    def ask(self, workload: Workload, *args: Any) -> Any:
        """Calls `workload(client, model_name, *args)` with an `openai` client of this server."""
        __tracebackhide__ = True
        function = locate(workload, self._test_folder)
        return self._child.call(".ask", function, *args, timeout=self._bench.limits.call_seconds)

    def close(self) -> None:
        self._child.close()
