"""Needs torch alone, apart from the MoE block."""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from typing import Any

import torch
import torch.multiprocessing  # Teaches connections to send a tensor as a handle.

from vhil import child_context
from vhil.workload import count_replays, digest, member


def _attention(query: Any, key: Any, value: Any) -> Any:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return _softmax(scores.masked_fill(later, float("-inf"))) @ value


def _softmax(scores: Any) -> Any:
    raised = (scores - scores.amax(-1, keepdim=True)).exp()
    return raised / raised.sum(-1, keepdim=True)


def _top_k(scores: Any) -> Any:
    values, indices = torch.topk(scores, 8)
    # Which of equal values is named is free, but each index must hold its value, and be new.
    repeats = (indices.sort().values.diff() == 0).sum(-1, keepdim=True)
    return torch.stack([values, scores.gather(-1, indices) + repeats.to(scores.dtype)])


def _fused_attention(*inputs: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)


# Each is the inputs' shapes, the device's kernel, and the definition.
_KERNELS: dict[str, tuple[list[tuple[int, ...]], Callable[..., Any], Callable[..., Any]]] = {
    "matmul": ([(257, 1024), (1024, 383)], lambda a, b: torch.matmul(a, b), lambda a, b: a @ b),
    "softmax": ([(65, 4099)], lambda x: torch.softmax(x * 4, -1), lambda x: _softmax(x * 4)),
    "top_k": ([(1025, 256)], _top_k, lambda x: x.sort(descending=True).values[:, :8]),
    "attention": ([(2, 4, 131, 128)] * 3, _fused_attention, _attention),
}


def kernel_error(name: str, dtype: str, seed: int) -> tuple[float, float]:
    """The device's largest error, and that of the definition worked in `dtype` on the host."""
    shapes, kernel, definition = _KERNELS[name]
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(shape, generator=generator).to(getattr(torch, dtype)) for shape in shapes]
    device = child_context().worker.select(0)
    exact = definition(*(tensor.double() for tensor in inputs))
    on_device = kernel(*(tensor.to(device) for tensor in inputs)).cpu()
    return _distance(on_device, exact), _distance(definition(*inputs), exact)


def _distance(got: Any, exact: Any) -> float:
    return float((got.double() - exact).abs().max())


def _pattern(turn: int) -> Any:
    return torch.randn(1 << 20, generator=torch.Generator().manual_seed(turn))


def write_shared(address: str, on_device: bool) -> list[str]:
    worker = child_context().worker
    multiprocessing.current_process().authkey = address.encode()
    shared = _pattern(0).to(worker.select(0) if on_device else "cpu")
    with Listener(address, "AF_UNIX") as listener, listener.accept() as reader:
        # A device's handle is made as verl makes it.
        reader.send(torch.multiprocessing.reductions.reduce_tensor(shared) if on_device else shared)
        written = []
        # Written after the handle has gone, so that a copy could not pass for sharing.
        for turn in (1, 2):
            reader.recv()
            shared.copy_(_pattern(turn))
            worker.synchronize()
            written.append(digest(_pattern(turn)))
            reader.send(None)
        reader.recv()
    return written


def read_shared(address: str) -> list[str]:
    child_context().worker.select(0)
    multiprocessing.current_process().authkey = address.encode()
    while True:
        try:
            writer = Client(address, "AF_UNIX")
            break
        except ConnectionRefusedError:
            time.sleep(0.01)
    shared, read = writer.recv(), []
    if isinstance(shared, tuple):
        rebuild, arguments = shared
        shared = rebuild(*arguments)
    for _ in range(2):
        writer.send(None)
        writer.recv()
        # A driver without IPC rebuilds the handle, and fails at this copy.
        read.append(digest(torch.empty_like(shared).copy_(shared)))
    del shared
    writer.send(None)
    return read


def all_reduce(rank: int, size: int, meeting: str) -> dict[str, int]:
    """How many elements are wrong, for each dtype and length. Small whole numbers sum exactly."""
    context = child_context()
    device = context.worker.select(rank)
    store = torch.distributed.FileStore(str(context.log_dir / f"rendezvous-{meeting}"), size)
    torch.distributed.init_process_group(
        context.worker.collective_backend, store=store, rank=rank, world_size=size
    )
    wrong = {}
    for dtype in sorted({"float32", context.dtype}):
        for length in (1, 1021, 1 << 22):
            parts = [(torch.arange(length) + other) % 7 + 1 for other in range(size)]
            total = parts[rank].to(device, getattr(torch, dtype))
            torch.distributed.all_reduce(total)
            wrong[f"{length} of {dtype}"] = int((total.cpu().long() != sum(parts)).sum())
    torch.distributed.destroy_process_group()
    return wrong


def replay_moe_block(seed: int) -> tuple[list[float], float, int]:
    """Each replay's distance from eager, the dtype's step at that size, and the replays counted."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    context = child_context()
    worker, dtype = context.worker, getattr(torch, context.dtype)
    device = worker.select(0)
    torch.manual_seed(seed)
    config = Qwen3MoeConfig(
        hidden_size=512, moe_intermediate_size=256, num_experts=16, num_experts_per_tok=2
    )
    # The default loops over experts on the host, which no graph can hold.
    config._experts_implementation = "batched_mm"
    block = Qwen3MoeSparseMoeBlock(config).requires_grad_(False)
    member(block.experts, "gate_up_proj")  # transformers 4 has only the loop.
    for parameter in block.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    block.to(device, dtype)
    replays: list[None] = []
    count_replays(lambda: replays.append(None))

    captured_input = torch.randn(1, 8, 512).to(device, dtype)
    block(captured_input)
    worker.synchronize()
    graph = worker.graph_class()()
    with worker.capturing(graph):
        captured_output = block(captured_input)
    distances = []
    for _ in range(4):
        fresh = torch.randn(1, 8, 512).to(device, dtype)
        captured_input.copy_(fresh)
        graph.replay()
        worker.synchronize()
        eager = block(fresh).cpu().double()
        distances.append(_distance(captured_output.cpu(), eager))
    return distances, torch.finfo(dtype).eps * float(eager.abs().max()), len(replays)
