"""Ascend NPUs, from inside a child."""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from vhil.core.attach import hook
from vhil.core.device_plugin import Device
from vhil.core.device_worker import DeviceWorker, Router
from vhil.core.errors import MachineFault
from vhil.devices.ascend import ids, routers

# Importing it starts CANN's runtime, which reads the visibility variable then and never again.
_STARTS_THE_RUNTIME = "vllm_ascend.vllm_ascend_C"


class AscendWorker(DeviceWorker):
    device_type = "npu"
    collective_backend = "hccl"
    router_functions = routers.ROUTER_FUNCTIONS
    expandable_segments_environment: Mapping[str, str] = {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"
    }

    @property
    def module(self) -> Any:
        # Importing torch_npu is what gives torch the device type.
        return hook("torch_npu:npu")

    def confirm(self, leased: Sequence[Device]) -> None:
        super().confirm(leased)
        wanted, seen = ids.visible_value(leased), os.environ.get(ids.VISIBLE)
        if seen != wanted:
            raise MachineFault(
                f"leased the logical ids {wanted}, but the worker has {ids.VISIBLE}={seen}. "
                "Check that nothing, such as the profile's environment, sets that variable."
            )
        # Asking would start the runtime, and vLLM has yet to narrow the variable for its forks.
        if _STARTS_THE_RUNTIME in sys.modules:
            _confirm_runtime()
        if os.environ.get(ids.IDS_ARE_PHYSICAL) != "1":
            return
        for device in leased:
            physical = _physical_id(device.index)
            if physical not in (None, ids.physical_id(device.uid)):
                raise MachineFault(
                    f"leased {device.uid}, but the driver says that logical id {device.index} is "
                    f"/dev/davinci{physical}. Check that `npu-smi info -m` works here."
                )

    def select(self, position: int) -> Any:
        # The runtime is about to start in any case, and the chip may be another job's.
        _confirm_runtime()
        return super().select(position)

    def graph_class(self) -> Any:
        return self.module.NPUGraph

    def engine_arguments(self) -> dict[str, Any]:
        # vllm-ascend refuses to wake up or to take new weights while they are in NZ layout.
        return {"additional_config": {"weight_nz_mode": 0}}

    def training_overrides(self) -> list[str]:
        return [
            "trainer.device=npu",
            "++actor_rollout_ref.rollout.engine_kwargs.vllm.additional_config.weight_nz_mode=0",
            # Compiling the trainer's loss would need triton-ascend, which not every image has.
            "actor_rollout_ref.actor.use_torch_compile=false",
            "actor_rollout_ref.actor.fsdp_config.use_torch_compile=false",
        ]

    def engine_router(self) -> Router:
        return routers.engine_router(self.module.get_device_name())

    def vendor_routers(self) -> dict[str, Router]:
        return routers.vendor_routers(self.module.get_device_name())


def _confirm_runtime() -> None:
    """torch_npu counts devices by parsing the variable, so only CANN knows what it will use."""
    wanted, used = os.environ.get(ids.VISIBLE), _runtime_ids()
    if wanted is not None and used not in (None, wanted):
        raise MachineFault(
            f"the worker has {ids.VISIBLE}={wanted}, but CANN uses the logical ids {used}. "
            "Its runtime started before the variable was set, as when the warm parent imports "
            "vllm_ascend_C. Run with --cold."
        )


def _runtime_ids() -> str | None:
    """The logical ids behind npu:0 onwards, as the variable lists them. None if CANN won't say."""
    count, logical = ctypes.c_uint32(), ctypes.c_int32()
    try:
        acl = ctypes.CDLL("libascendcl.so")
        get_count, translate = acl.aclrtGetDeviceCount, acl.aclrtGetLogicDevIdByUserDevId
    except (OSError, AttributeError):
        return None
    if get_count(ctypes.pointer(count)):
        return None
    used = []
    for position in range(count.value):
        if translate(position, ctypes.pointer(logical)):
            return None
        used.append(str(logical.value))
    return ",".join(used)


def _physical_id(logical: int) -> int | None:
    """As the driver has it. None if the driver will not say."""
    physical = ctypes.c_uint32()
    try:
        translate = ctypes.CDLL("libascend_hal.so").drvDeviceGetPhyIdByIndex
    except (OSError, AttributeError):
        return None
    return None if translate(logical, ctypes.pointer(physical)) else physical.value
