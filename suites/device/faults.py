"""Faults in torch's own operators and collectives."""

from typing import Any

from vhil.workload import after_import, device_workers, fault, replacing, witness, wrapped

_KERNELS = "test_kernels.py::test_kernel_matches_float64"


@fault("device", f"{_KERNELS}[matmul-float32]", r"matmul.*over the limit")
def matmul_loses_precision() -> None:
    """A float32 matrix product rounds its inputs to half precision."""

    @replacing("torch:matmul")
    def matmul(original: Any, left: Any, right: Any) -> Any:
        if str(left.dtype) != "torch.float32":
            return original(left, right)
        witness()
        return original(left.half().float(), right.half().float())


@fault("device", f"{_KERNELS}[attention-bfloat16]", r"attention.*over the limit")
def attention_ignores_the_mask() -> None:
    """Causal attention sees later positions."""

    @replacing("torch.nn.functional:scaled_dot_product_attention")
    def attend(original: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        return original(*args, **kwargs | {"is_causal": False})


@fault("device", "test_between_processes.py::test_all_reduce[warm]", r"all-reduce")
def all_reduce_drops_the_tail() -> None:
    """The last element of a tensor is left out of an all-reduce."""

    @after_import("torch.distributed")
    def patch(module: Any) -> None:
        all_reduce = module.all_reduce

        def all_but_last(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            witness()
            return all_reduce(tensor[:-1] if len(tensor) > 1 else tensor, *args, **kwargs)

        module.all_reduce = all_but_last


@fault("G2", "test_graphs.py::test_replay_matches_eager", r"replay \d", needs=("graphs",))
def graph_replays_stale_input() -> None:
    """A graph gives the result of its first input."""

    def once(replay: Any, graph: Any) -> None:
        if getattr(graph, "has_run", False):
            witness()
        else:
            replay(graph)
        graph.has_run = True

    def frozen(graph_class: Any, worker: Any) -> Any:
        graphs = graph_class(worker)
        if not hasattr(graphs, "has_run"):
            graphs.has_run, graphs.replay = False, wrapped(graphs.replay, once)
        return graphs

    workers: list[Any] = device_workers()
    for worker in workers:
        worker.graph_class = wrapped(worker.graph_class, frozen)
