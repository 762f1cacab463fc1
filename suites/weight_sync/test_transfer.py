"""verl's sender and receiver, in two processes, byte for byte."""

import secrets

import pytest

from vhil import assert_same_tensors, deferred_imports

with deferred_imports():
    from . import workloads

pytestmark = [pytest.mark.premerge, pytest.mark.needs("verl")]

each_transport = pytest.mark.parametrize(
    "transport",
    ["shared_memory", pytest.param("device_ipc", marks=pytest.mark.needs("device_ipc"))],
)


@pytest.fixture
def check_transfer(on_devices, record, seed):
    def check(transport, oversized=False, expandable_segments=False):
        address = f"ipc://@vhil-{secrets.token_hex(8)}"
        (used, sent), received = on_devices(
            (workloads.send, address, transport, oversized, seed),
            (workloads.receive, address, transport),
            expandable_segments=expandable_segments,
        )
        record.evidence(transport=used, tensors=len(sent))
        assert used == transport, f"{transport} was asked for, and {used} was used"
        assert_same_tensors([received], [sent], f"after a transfer by {transport}")

    return check


@each_transport
def test_every_byte_arrives(check_transfer, transport):
    check_transfer(transport)


@each_transport
def test_tensor_larger_than_the_bucket_arrives(check_transfer, transport):
    check_transfer(transport, oversized=True)


@pytest.mark.needs("device_ipc", "expandable_segments")
def test_every_byte_arrives_with_expandable_segments(check_transfer):
    check_transfer("device_ipc", expandable_segments=True)


def test_each_sender_meets_its_own_receiver(on_device):
    """Two replicas of DP=2 by TP=2, which takes no devices to work out."""
    senders, receivers = zip(*on_device(workloads.socket_pairs), strict=True)

    assert senders == receivers, "a trainer rank and its worker name different sockets"
    assert len(set(senders)) == 8, f"ranks share a socket: {senders}"


@pytest.mark.parametrize(
    ("driver", "toolkit", "supported"),
    [
        ("25.2.0", "8.3.rc1", False),
        ("25.3.rc1", "8.2.rc1", False),
        ("24.1.0", "8.0.0", False),
        ("25.3.rc1", "8.3.rc1", True),
        ("25.5.0", "8.5.0", True),
    ],
)
def test_verl_knows_which_drivers_have_ipc(on_device, driver, toolkit, supported):
    assert on_device(workloads.verl_would_use_ipc, driver, toolkit) == supported, (
        f"verl is wrong about device IPC on driver {driver} with toolkit {toolkit}"
    )
