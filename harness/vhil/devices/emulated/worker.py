"""The worker half of the `emulated` plugin."""

from contextlib import AbstractContextManager
from typing import Any

from vhil.core.attach import hook
from vhil.core.device_worker import DeviceWorker, Router
from vhil.core.errors import UsageError
from vhil.devices.cpu.worker import CpuWorker


class EmulatedWorker(CpuWorker):
    router_functions = ()

    def memory_in_use(self) -> int:
        from vhil.devices.emulated.card import card

        resident = super().memory_in_use()
        return card.allocated if card.is_counting else resident

    def memory_total(self) -> int:
        from vhil.devices.emulated.card import card

        return card.size

    def graph_class(self) -> Any:
        from vhil.devices.emulated.graphs import Graph

        return Graph

    def capturing(self, graph: Any) -> AbstractContextManager[Any]:
        from vhil.devices.emulated.graphs import capture

        return capture(graph)

    def engine_arguments(self) -> dict[str, Any]:
        if not hook("vllm.platforms:current_platform").is_cpu():
            raise UsageError(
                "the emulated target needs vLLM's CPU build, and this Python has another. "
                "Run it with VHIL_STACK=cpu scripts/vhil, or choose the target that fits the build."
            )
        return super().engine_arguments()

    def training_overrides(self) -> list[str]:
        """The rollout keeps verl's default, which is graphs."""
        return [each for each in super().training_overrides() if "enforce_eager" not in each]

    def engine_router(self) -> Router:
        return DeviceWorker.engine_router(self)

    def vendor_routers(self) -> dict[str, Router]:
        return {}
