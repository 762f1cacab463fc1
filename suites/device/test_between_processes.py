"""Memory and collectives between processes."""

import secrets

import pytest

from vhil import deferred_imports

with deferred_imports():
    from . import workloads

needs = pytest.mark.needs


@pytest.mark.parametrize(
    "memory",
    [
        "host",
        pytest.param("device", marks=needs("device_ipc")),
        pytest.param("expandable", marks=needs("device_ipc", "expandable_segments")),
    ],
)
def test_shared_tensor_shows_each_write(on_devices, memory):
    address = f"\0vhil-{secrets.token_hex(8)}"

    written, read = on_devices(
        (workloads.write_shared, address, memory != "host"),
        (workloads.read_shared, address),
        expandable_segments=memory == "expandable",
    )

    assert len(set(written)) == 2
    assert read == written, f"the reader of shared {memory} memory saw other bytes"


@pytest.mark.devices(2, up_to=8)
@pytest.mark.parametrize("processes", ["warm", pytest.param("stock", marks=pytest.mark.nightly)])
def test_all_reduce(on_devices, device_count, record, processes):
    meeting = secrets.token_hex(4)

    wrong = on_devices(
        *[(workloads.all_reduce, rank, device_count, meeting) for rank in range(device_count)],
        stock=processes == "stock",
    )

    record.evidence(ranks=device_count, tensors=list(wrong[0]))
    for rank, counts in enumerate(wrong):
        assert not any(counts.values()), f"all-reduce left wrong elements on rank {rank}: {counts}"
