"""A child whose parent had already started CANN's runtime, with stand-ins for CANN and torch."""

import ctypes
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from vhil.child import context
from vhil.core.device_plugin import Device
from vhil.core.errors import MachineFault
from vhil.devices.ascend.ids import IDS_ARE_PHYSICAL, VISIBLE

CHIPS = 4


class Runtime:
    """Reads the variable at its first call and keeps the answer, as CANN's does."""

    def __init__(self):
        self.logical = None
        self.selected = []

    def start(self):
        if self.logical is None:
            value = os.environ.get(VISIBLE)
            self.logical = list(map(int, value.split(",")) if value else range(CHIPS))
        return self.logical

    def count(self, out):
        out.contents.value = len(self.start())
        return 0

    def translate(self, position, out):
        out.contents.value = self.start()[position]
        return 0

    def set_device(self, position):
        self.selected.append(self.start()[position])


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    runtime.library = SimpleNamespace(
        aclrtGetDeviceCount=runtime.count, aclrtGetLogicDevIdByUserDevId=runtime.translate
    )
    npu = SimpleNamespace(
        device_count=lambda: len(os.environ[VISIBLE].split(",")), set_device=runtime.set_device
    )
    monkeypatch.setattr(ctypes, "CDLL", {"libascendcl.so": runtime.library}.__getitem__)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    monkeypatch.setitem(sys.modules, "torch", mock.Mock())
    monkeypatch.delenv(VISIBLE, raising=False)
    monkeypatch.delenv(IDS_ARE_PHYSICAL, raising=False)
    return runtime


@pytest.fixture
def lease(monkeypatch, tmp_path):
    def give(*logical):
        devices = tuple(Device(f"ascend-{index}", index, "910B3") for index in logical)
        worker = "vhil.devices.ascend.worker:AscendWorker"
        child = context.Context(worker, "bfloat16", devices, (), tmp_path)
        monkeypatch.setattr(context, "current", lambda: child)
        monkeypatch.setenv(VISIBLE, ",".join(map(str, logical)))

    return give


def test_the_fork_probe_uses_the_leased_chips(runtime, lease):
    lease(1, 3)

    context.touch_devices()

    assert runtime.selected == [1, 3]


@pytest.mark.parametrize(
    ("in_parent", "leased", "used"),
    [
        pytest.param(None, 2, "0,1,2,3", id="another chip"),
        pytest.param(None, 0, "0,1,2,3", id="the right chip by chance"),
        pytest.param("1", 2, "1", id="the right count"),
    ],
)
def test_the_fork_probe_fails_before_it_uses_the_parents_chips(
    monkeypatch, runtime, lease, in_parent, leased, used
):
    if in_parent:
        monkeypatch.setenv(VISIBLE, in_parent)
    runtime.start()
    lease(leased)

    with pytest.raises(MachineFault, match=rf"={leased}, but CANN uses the logical ids {used}\."):
        context.touch_devices()
    assert not runtime.selected


@pytest.mark.parametrize("in_parent", [True, False])
def test_confirming_asks_a_runtime_that_an_import_started(monkeypatch, runtime, lease, in_parent):
    monkeypatch.setitem(sys.modules, "vllm_ascend.vllm_ascend_C", SimpleNamespace())
    if in_parent:
        runtime.start()
    lease(2)

    if in_parent:
        with pytest.raises(MachineFault, match="--cold"):
            context.confirm_devices()
    else:
        context.confirm_devices()


def test_confirming_leaves_vllm_free_to_narrow_the_variable(runtime, lease):
    lease(1, 3)

    context.confirm_devices()

    assert runtime.logical is None


@pytest.mark.parametrize("call", ["aclrtGetDeviceCount", "aclrtGetLogicDevIdByUserDevId"])
@pytest.mark.parametrize("missing", [True, False])
def test_a_cann_that_will_not_say_is_no_fault(runtime, lease, call, missing):
    if missing:
        delattr(runtime.library, call)
    else:
        setattr(runtime.library, call, lambda *_: 107001)
    lease(2)

    context.touch_devices()

    assert runtime.selected == [2]
