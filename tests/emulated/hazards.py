"""Runs each case in a fork, and prints its name and exit code."""

import multiprocessing
import pickle
import resource

import pytest
import torch

from vhil.devices.emulated import experts, ipc, memory
from vhil.devices.emulated.graphs import Graph, capture, kernel


def captured(function):
    with capture(graph := Graph()):
        result = function()
    return graph, result


def case_a_replay_reads_the_captured_buffer_and_runs_no_python():
    buffer, calls = torch.ones(4), []

    def model():
        calls.append(None)
        return (buffer[:2] * (1 + len(calls))).sum()

    graph, output = captured(model)
    buffer.fill_(5)
    graph.replay()

    assert (output.item(), len(calls)) == (20, 1)


def case_a_replay_does_not_see_a_rebound_tensor():
    weight = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    graph, output = captured(lambda: weight + 1)

    weight.data = torch.full((2,), 7.0)
    graph.replay()

    assert output.tolist() == [2, 2]


def case_the_python_of_a_vllm_operator_is_frozen_and_a_kernels_body_is_not():
    state = {"scale": 2}
    library = torch.library.Library("vllm", "DEF")
    library.define("scaled(Tensor x) -> Tensor")
    library.impl("scaled", lambda x: x * state["scale"], "CPU")
    buffer, counted = torch.ones(1), torch.zeros(1)
    count = kernel(lambda source, out: out.fill_(int(source.item())))

    graph, (output, _) = captured(lambda: (torch.ops.vllm.scaled(buffer), count(buffer, counted)))
    state["scale"] = 100
    buffer.fill_(3)
    graph.replay()

    assert (output.item(), counted.item()) == (6, 3)


def case_the_host_cannot_read_during_a_capture():
    values = torch.ones(3)
    for read in (lambda: values.sum().item(), values.nonzero, lambda: values[values > 0]):
        with pytest.raises(RuntimeError, match="not permitted"):
            captured(read)


def pooled(make):
    handles = {}
    with memory.use_memory_pool_with_allocator(lambda h: handles.update({h[2]: h}), handles.pop):
        return make(), handles


def case_waking_keeps_the_address_and_not_the_contents():
    tensors, handles = pooled(
        lambda: [torch.zeros(5000), torch.tensor([1.0]) + 1, torch.tensor([3])]
    )
    addresses = [tensor.data_ptr() for tensor in tensors]
    free = memory.get_memory_info()[0]
    assert set(handles) == set(addresses)
    assert [tensor[0].item() for tensor in tensors] == [0, 2, 3]

    for handle in handles.values():
        memory.python_unmap_and_release(*handle)
    assert memory.get_memory_info()[0] - free == sum(tensor.nbytes for tensor in tensors)
    for handle in handles.values():
        memory.python_create_and_map(*handle)

    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert all((tensor > 3).all() for tensor in tensors)
    with pytest.raises(RuntimeError, match="mapped already"):
        memory.python_create_and_map(*handle)


def case_reading_sleeping_memory_faults():
    tensor, handles = pooled(lambda: torch.zeros(8))
    memory.python_unmap_and_release(*handles[tensor.data_ptr()])

    tensor.sum()


def case_a_handle_aliases_the_senders_memory_while_that_lives():
    sent = torch.zeros(4, 6)[1:, ::2]
    rebuild, arguments = pickle.loads(pickle.dumps(ipc.reduce_tensor(sent)))
    # As verl does, to name its own device.
    arguments = (*arguments[:6], None, *arguments[7:])
    received = rebuild(*arguments)

    sent.copy_(torch.arange(9).view(3, 3))

    assert received.tolist() == sent.tolist()
    del sent, received
    with pytest.raises(RuntimeError, match="has freed this memory"):
        rebuild(*arguments)


def case_a_rank_computes_only_its_own_experts():
    ids, own = torch.tensor([[0, 3], [2, 1], [3, 2]]), torch.tensor([-1, -1, 0, 1])
    inputs, weights, output = torch.randn(3, 4), torch.randn(2, 5, 4), torch.ones(3, 2, 5)
    pairs, blocks, count = (torch.empty(size, dtype=torch.int32) for size in (16, 4, 1))

    experts.moe_align_block_size(ids, 4, 4, pairs, blocks, count)
    arguments = None, None, None, pairs, own[blocks], count, False, 2, {"BLOCK_SIZE_M": 4}
    experts.invoke_fused_moe_triton_kernel(inputs, weights, output, *arguments)

    expected = torch.einsum("tk,tcnk->tcn", inputs, weights[own[ids]]) * (ids > 1)[..., None]
    torch.testing.assert_close(output, expected)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            process = multiprocessing.get_context("fork").Process(target=case)
            process.start()
            process.join()
            print(name.removeprefix("case_"), process.exitcode, flush=True)
