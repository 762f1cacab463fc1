"""The worker halves, with stand-ins for torch, torch_npu and the Ascend driver."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from vhil.core.device_plugin import Device
from vhil.core.errors import CannotAttach, MachineFault, UsageError
from vhil.devices.ascend.worker import AscendWorker
from vhil.devices.cuda.worker import CudaWorker

GPUS = [Device("GPU-aa-11", 3, "H100"), Device("GPU-bb-22", 1, "H100")]
NPUS = [Device("ascend-5", 0, "910B3"), Device("ascend-7", 1, "910B3")]


class Cuda:
    """`torch.cuda`, which reading a device's properties initialises."""

    def __init__(self, uuids):
        self.uuids = uuids
        self.initialised = False
        self.driver_started_in = None

    def device_count(self):
        return len(self.uuids)

    def is_initialized(self):
        return self.initialised

    def init(self):
        if self.driver_started_in not in (None, os.getpid()):
            raise RuntimeError("the driver was started before the fork")
        self.initialised = True

    def get_device_properties(self, position):
        self.init()
        return SimpleNamespace(uuid=self.uuids[position])


def see_gpus(monkeypatch, uuids, built_for="12.8", visible="3,1"):
    cuda = Cuda(uuids)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    torch = SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda=built_for), __version__="2.11")
    monkeypatch.setitem(sys.modules, "torch", torch)
    return cuda


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (["bb-22", "aa-11"], "cuda:0 is GPU-bb-22"),
        (["aa-11", "cc"], "cuda:1"),
        (["aa-11"], "sees 1"),
    ],
)
def test_cuda_accepts_only_the_leased_uuids(monkeypatch, wrong, cause):
    see_gpus(monkeypatch, ["aa-11", "BB-22"])
    CudaWorker().confirm(GPUS)
    see_gpus(monkeypatch, wrong)
    with pytest.raises(MachineFault, match=cause):
        CudaWorker().confirm(GPUS)


def test_confirming_leaves_vllm_free_to_fork(monkeypatch):
    cuda = see_gpus(monkeypatch, ["aa-11", "bb-22"])

    CudaWorker().confirm(GPUS)

    assert not cuda.is_initialized()


def test_vllm_is_made_to_spawn_once_the_driver_has_started(monkeypatch):
    cuda = see_gpus(monkeypatch, ["aa-11", "bb-22"])
    cuda.driver_started_in = os.getpid()

    CudaWorker().confirm(GPUS)

    assert cuda.is_initialized()


@pytest.mark.parametrize("uid", ["MIG-1", "GPU-aa-11"])
def test_vllm_is_made_to_spawn_where_counting_may_start_the_driver(monkeypatch, uid):
    cuda = see_gpus(monkeypatch, ["aa-11"], visible=uid)

    CudaWorker().confirm([Device(uid, 0, "H100")])

    assert cuda.is_initialized()


def test_a_cpu_build_of_torch_is_not_the_machines_fault(monkeypatch):
    see_gpus(monkeypatch, [], built_for=None)
    with pytest.raises(UsageError, match="without CUDA"):
        CudaWorker().confirm(GPUS)


@pytest.fixture
def driver_ids(monkeypatch):
    """The physical id of each logical one, as the driver has them."""
    physical = [5, 7]

    def translate(logical, out):
        out.contents.value = physical[logical]
        return 0

    npu = SimpleNamespace(device_count=lambda: 2)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    monkeypatch.setattr(
        ctypes, "CDLL", lambda _: SimpleNamespace(drvDeviceGetPhyIdByIndex=translate)
    )
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("VHIL_ASCEND_IDS_ARE_PHYSICAL", "1")
    return physical


def test_ascend_accepts_only_the_leased_physical_ids(monkeypatch, driver_ids):
    AscendWorker().confirm(NPUS)
    driver_ids.reverse()
    monkeypatch.setenv("VHIL_ASCEND_IDS_ARE_PHYSICAL", "0")
    AscendWorker().confirm(NPUS)
    monkeypatch.setenv("VHIL_ASCEND_IDS_ARE_PHYSICAL", "1")
    with pytest.raises(MachineFault, match=r"leased ascend-5.*/dev/davinci7"):
        AscendWorker().confirm(NPUS)


def test_ascend_notices_a_replaced_variable(monkeypatch, driver_ids):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    with pytest.raises(MachineFault, match="ASCEND_RT_VISIBLE_DEVICES=2,3"):
        AscendWorker().confirm(NPUS)


def test_a_missing_torch_npu_is_not_the_machines_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(CannotAttach, match="torch_npu"):
        AscendWorker().confirm(NPUS)


def test_verls_own_configuration_takes_the_ascend_overrides():
    hydra = pytest.importorskip("hydra")
    if not (verl := importlib.util.find_spec("verl")):
        pytest.skip("verl is not installed")
    with hydra.initialize_config_dir(
        str(Path(verl.origin).parent / "trainer/config"), version_base=None
    ):
        config = hydra.compose("ppo_trainer", AscendWorker().training_overrides())
    assert config.trainer.device == "npu"
    assert config.actor_rollout_ref.rollout.engine_kwargs.vllm == AscendWorker().engine_arguments()
