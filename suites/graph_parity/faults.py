"""Faults that show only when a model is compiled or captured."""

from functools import partial
from typing import Any
from unittest import mock

from vhil import child_context
from vhil.workload import after_import, around, fault, on_each_worker, replacing, witness, wrapped

_ARMS = "test_arms.py::test_every_arm_agrees"


@fault(
    "G1",
    "test_operators.py::test_moe_operators_match_their_schemas[vllm-ernie]",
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


@fault("G2", f"{_ARMS}[ernie-1-piecewise]", r"the piecewise arm", needs=("graphs",))
def engine_graph_replays_stale_input() -> None:
    """An engine's graphs give the results of their first input."""

    def once(replay: Any, graph: Any) -> None:
        if getattr(graph, "has_run", False):
            witness()
        else:
            replay(graph)
        graph.has_run = True

    def change(worker: Any) -> None:
        graph_class = child_context().worker.graph_class()
        graph_class.replay = wrapped(graph_class.replay, once)

    on_each_worker(change)


@fault(
    "G4",
    "test_arms.py::test_capture_memory_is_bounded[short]",
    r"capturing graphs took",
    needs=("graphs",),
)
def capture_hoards_memory() -> None:
    """Capturing graphs holds on to 3 GB."""
    hoard: list[Any] = []

    def hoarding(capture: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        witness()
        device = child_context().worker.device_type
        hoard.append(torch.ones(3 << 30, dtype=torch.uint8, device=device))
        return capture(*args, **kwargs)

    def change(worker: Any) -> None:
        def warm_up(original: Any) -> Any:
            around(worker.model_runner, "capture_model", hoarding)
            return original()

        around(worker, "compile_or_warm_up_model", warm_up)

    on_each_worker(change)


@fault(
    "G4",
    "test_arms.py::test_engine_that_sizes_its_cache_leaves_room_for_graphs",
    r"more than gpu_memory_utilization allows|out of memory",
    needs=("graphs",),
)
def capture_memory_not_reserved() -> None:
    """The KV cache is given the memory that the graphs will need (vllm#20376)."""

    @replacing("vllm.v1.worker.gpu_model_runner:GPUModelRunner.profile_cudagraph_memory")
    def estimate(original: Any, runner: Any) -> int:
        witness()
        return 0
