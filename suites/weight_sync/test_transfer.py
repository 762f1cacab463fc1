"""verl's sender and receiver, in two processes, byte for byte."""

import secrets

import pytest

from vhil import assert_same_tensors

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
            ("send", address, transport, oversized, seed),
            ("receive", address, transport),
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
