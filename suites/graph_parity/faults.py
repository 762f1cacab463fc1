"""Faults that show only when a model is compiled or captured."""

from functools import partial
from typing import Any
from unittest import mock

from vhil.child.context import current
from vhil.faults.registry import fault, on_each_worker, replacing, witness, wrapped
from vhil.process.hooks import after_import

_ARMS = "graph_parity/test_arms.py::test_every_arm_agrees"


@fault(
    "G1",
    "graph_parity/test_operators.py::test_moe_operators_match_their_schemas[vllm-ernie]",
    r"moe_forward_shared fails opcheck.*mutat",
)
def moe_operator_overwrites_its_input() -> None:
    """The MoE operator reuses its input's memory, and declares no mutation (vllm#20376)."""

    def overwrite(original: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(hidden_states, *args, **kwargs)
        witness()
        hidden_states.copy_(result[-1])
        return result

    @replacing("vllm.utils.torch_utils:direct_register_custom_op")
    def register(original: Any, op_name: str, op_func: Any, *args: Any, **kwargs: Any) -> Any:
        if op_name == "moe_forward_shared":
            op_func, kwargs["mutates_args"] = wrapped(op_func, overwrite), []
        return original(op_name, op_func, *args, **kwargs)


@fault("G1", f"{_ARMS}[ernie-1]", r"the compile arm differs", size=0.5, needs=("compile",))
def undeclared_write_is_compiled_away(size: float) -> None:
    """That share of each norm's output comes from an in-place operator declared to be pure."""

    @after_import("vllm.model_executor.layers.layernorm")
    def patch(module: Any) -> None:
        import torch

        def add_in_place(total: Any, part: Any) -> None:
            witness()
            total.add_(part)

        library = module.faulty_library = torch.library.Library("vhil_fault", "DEF")
        library.define("add_in_place(Tensor total, Tensor part) -> ()")
        library.impl("add_in_place", add_in_place, "CompositeExplicitAutograd")
        library.impl("add_in_place", lambda total, part: None, "Meta")
        normalize = module.RMSNorm.forward

        def forward(norm: Any, *args: Any, **kwargs: Any) -> Any:
            result = normalize(norm, *args, **kwargs)
            whole = result[0] if isinstance(result, tuple) else result
            total = whole * (1 - size)
            torch.ops.vhil_fault.add_in_place(total, whole - total)
            return (total, *result[1:]) if isinstance(result, tuple) else total

        module.RMSNorm.forward = forward


@fault("G3", f"{_ARMS}[moe-2]", r"the compile arm differs", needs=("compile",))
def all_reduce_lost_in_tracing() -> None:
    """At TP=2, the compiled graph lacks the all-reduce after a row-parallel layer."""

    @after_import("vllm.model_executor.layers.linear")
    def patch(module: Any) -> None:
        import torch

        all_reduce = module.tensor_model_parallel_all_reduce
        witness_while_tracing = torch.compiler.assume_constant_result(lambda: witness())

        def unless_tracing(tensor: Any) -> Any:
            if not torch.compiler.is_compiling():
                return all_reduce(tensor)
            witness_while_tracing()
            return tensor

        module.tensor_model_parallel_all_reduce = unless_tracing


@fault("G3", f"{_ARMS}[dense-1]", r"did not run as compile", needs=("compile",))
def compile_silently_off() -> None:
    """vLLM falls back to eager without a word."""

    @replacing("vllm.engine.arg_utils:EngineArgs.create_engine_config")
    def configure(original: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if not arguments.enforce_eager:
            witness()
            arguments.enforce_eager = True
        return original(arguments, *args, **kwargs)


@fault(
    "G3",
    f"{_ARMS}[ernie-1-full_and_piecewise]",
    r"no full graph was replayed",
    needs=("graphs",),
)
def full_graphs_never_chosen() -> None:
    """vLLM captures full graphs, and then gives every decode step to the piecewise ones."""

    def step(original: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        runner = worker.model_runner
        with mock.patch.object(runner, "_is_uniform_decode", return_value=False):
            return original(*args, **kwargs)

    def change(worker: Any) -> None:
        worker.execute_model = partial(step, worker.execute_model, worker)

    on_each_worker(change)


def freeze_replays() -> None:
    """Every graph runs once, and after that leaves its outputs as they were."""

    @replacing("vhil.child.replays:count_replays")
    def count_replays(original: Any, *args: Any) -> None:
        def once(launch: Any, graph: Any) -> None:
            if getattr(graph, "has_run", False):
                witness()
            else:
                launch(graph)
            graph.has_run = True

        graph_class = current().worker.graph_class()
        graph_class.replay = wrapped(graph_class.replay, once)
        original(*args)


@fault("G2", f"{_ARMS}[ernie-1-piecewise]", r"the piecewise arm", needs=("graphs",))
def engine_graph_replays_stale_input() -> None:
    """An engine's graphs give the results of their first input."""
    freeze_replays()


@fault(
    "G4",
    "graph_parity/test_arms.py::test_capture_memory_is_bounded[short]",
    r"capturing graphs took",
    needs=("graphs",),
)
def capture_hoards_memory() -> None:
    """Capturing graphs holds on to 3 GB."""
    hoard: list[Any] = []

    @replacing("vhil.child.observer:Observer._capture")
    def measure(original: Any, observer: Any, capture: Any, *args: Any, **kwargs: Any) -> Any:
        def hoarding(capture: Any, *args: Any, **kwargs: Any) -> Any:
            import torch

            witness()
            device = current().worker.device_type
            hoard.append(torch.ones(3 << 30, dtype=torch.uint8, device=device))
            return capture(*args, **kwargs)

        return original(observer, wrapped(capture, hoarding), *args, **kwargs)
