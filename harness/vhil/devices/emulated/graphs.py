"""Graph capture. A graph holds kernels and the memory that they were given, and nothing else.

As on a device, a replay runs none of the caller's Python, sees no tensor that has been rebound
since, and reads whatever its buffers hold by then.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from vhil.devices.emulated.card import card

# vLLM's custom operators are Python, which launches kernels of its own.
_PYTHON_OPERATORS = ("vllm", "vllm_ir")
_ALLOCATIONS = ("empty", "new_empty")

_capturing: ContextVar["Graph | None"] = ContextVar("capturing", default=None)


@dataclass(frozen=True)
class _Launch:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    outputs: dict[int, Any]
    """The memory for each result that is not one of the arguments', by its place in the results."""


class Graph:
    def __init__(self) -> None:
        self._launches: list[_Launch] = []

    def replay(self) -> None:
        with torch.inference_mode():
            for launch in self._launches:
                results = launch.function(*launch.args, **launch.kwargs)
                results = tree_leaves(results) if launch.outputs else []
                for place, output in launch.outputs.items():
                    output.copy_(results[place])

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any, writes: bool) -> Any:
        """Runs the kernel too, which a device does not, since that gives its results' shapes."""
        held = _same_memory((args, kwargs))
        given = {_address(leaf) for leaf in tree_leaves(held) if isinstance(leaf, torch.Tensor)}
        results = function(*args, **kwargs)
        outputs = {
            place: _same_memory(leaf)
            for place, leaf in enumerate(tree_leaves(results))
            if isinstance(leaf, torch.Tensor) and _address(leaf) not in given
        }
        if outputs or writes:
            card.hold((held, outputs))
            self._launches.append(_Launch(function, held[0], held[1], outputs))
        return results


class _Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would run a compiled function uncompiled, from here on."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in _PYTHON_OPERATORS:
            # Reentrant, so that what was compiled before the capture is not compiled again.
            with self, torch.overrides.enable_reentrant_dispatch():
                return func._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        if _reads_on_the_host(func, args):
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}")
        if func._opname.startswith(_ALLOCATIONS) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        # Not every extension declares what it writes.
        writes = func._schema.is_mutable or func.namespace != "aten"
        return self._graph.record(func, args, kwargs, writes)


def _reads_on_the_host(operator: Any, args: Any) -> bool:
    """Its result, or its result's shape, would have to come back from the device."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


@contextlib.contextmanager
def capture(graph: Graph, pool: Any = None, stream: Any = None) -> Iterator[None]:
    """As `torch.cuda.graph`."""
    token = _capturing.set(graph)
    try:
        with _Recorder(graph):
            yield
    finally:
        _capturing.reset(token)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the function one launch, whose body stands for device code and so runs at a replay."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        if (graph := _capturing.get()) is None:
            return function(*args, **kwargs)
        token = _capturing.set(None)
        try:
            with _disable_current_modes():
                return graph.record(function, args, kwargs, writes=True)
        finally:
            _capturing.reset(token)

    return launch


def check_access(in_bounds: Any, what: str) -> None:
    """For kernels: where a device would fault, or corrupt other memory without a word."""
    if not in_bounds:
        raise RuntimeError(f"an illegal memory access was encountered (emulated): {what}")


def weak_ref_tensor(tensor: Any) -> Any:
    """Graphs share no pool here, so there is no memory to hand back."""
    return tensor


def _same_memory(values: Any) -> Any:
    """New tensors on the old memory, which `tensor.data = other` then leaves as they are."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())
