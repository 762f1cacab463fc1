"""The gating suite's workload, with a toy router that is under `torch.compile` as vLLM's is."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from vhil.core.device_worker import Routing
from vhil.devices.cpu.worker import CpuWorker
from vhil.process.loading import import_privately

torch = pytest.importorskip("torch")

WORKLOADS = Path(__file__).parents[2] / "suites/moe_gating/workloads.py"


def miscompile(graph, example_inputs):
    """Negates the weights, so that each result shows whether compiled code gave it."""

    def run(*inputs):
        return [-out if out.is_floating_point() else out for out in graph(*inputs)]

    return run


@torch.compile(dynamic=True, backend=miscompile)
def toy_topk(logits, top_k):
    weights, ids = logits.sigmoid().topk(top_k)
    return weights, ids


@pytest.fixture
def route(monkeypatch):
    workload = import_privately(WORKLOADS).route
    worker = CpuWorker()
    worker.engine_router = lambda: lambda routing, logits, bias: toy_topk(logits, routing.top_k)
    monkeypatch.setitem(
        workload.__globals__, "child_context", lambda: SimpleNamespace(worker=worker)
    )
    return lambda dtype="float32": workload(Routing(8, 2), dtype, None, 0, False)


def ran_uncompiled(calls):
    return [call.label for call in calls if call.weights[0, 0] > 0]


def test_every_case_in_a_process_is_compiled(route):
    # Enough for one case, but not for two.
    with torch._dynamo.config.patch(recompile_limit=2):
        for dtype in ("float32", "bfloat16", "float16"):
            calls, operators, uncompiled = route(dtype)

            assert ran_uncompiled(calls) == []
            assert uncompiled == {"toy_topk": []}
            assert operators == ["aten::topk"]


@pytest.mark.parametrize("setting", [{"disable": True}, {"recompile_limit": 1}], ids=str)
def test_each_input_that_ran_uncompiled_is_named(route, setting):
    with torch._dynamo.config.patch(setting):
        calls, _, uncompiled = route()

    assert "1024 tokens" in ran_uncompiled(calls)
    assert uncompiled == {"toy_topk": ran_uncompiled(calls)}
