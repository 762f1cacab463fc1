"""The example plugin, with graphs: one records operators, and replays them into the same memory."""

from vhil_example_device import ExamplePlugin, ExampleWorker


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        from torch.utils._pytree import tree_leaves

        for operator, args, kwargs, outputs in self.steps:
            results = tree_leaves(operator(*args, **kwargs))
            for output, result in zip(tree_leaves(outputs), results, strict=True):
                # A view, or the result of an operator that works in place, is there already.
                if output is not None and output.data_ptr() != result.data_ptr():
                    output.copy_(result)


class Plugin(ExamplePlugin):
    worker = "graph_device:Worker"

    def capabilities(self):
        return super().capabilities() | {"graphs"}


class Worker(ExampleWorker):
    def graph_class(self):
        return Graph

    def capturing(self, graph):
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode

        aten = torch.ops.aten

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                # As on a real device, the host cannot read a result during a capture.
                if operator in (aten._local_scalar_dense.default, aten.nonzero.default):
                    raise RuntimeError(f"{operator} is not permitted while capturing")
                outputs = operator(*args, **(kwargs or {}))
                graph.steps.append((operator, args, kwargs or {}, outputs))
                return outputs

        return Recorder()
