"""The worker half of a device plugin. Its methods run in children."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from vhil.core.device_plugin import Device
from vhil.core.errors import MachineFault


@dataclass(frozen=True)
class Routing:
    """How an MoE layer chooses experts. The correction bias is passed beside it."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    groups: int = 0
    """0 for no grouping. A group's score is its best two with a bias, and its best one without."""
    top_groups: int = 0
    scale: float = 1.0


Router = Callable[[Routing, Any, Any], tuple[Any, Any]]
"""(routing, logits, float32 bias or None) to (weights, ids), as tensors on the device."""


class Unsupported(Exception):
    """Raised by a vendor's own operator for a routing that its documentation rules out."""


class DeviceWorker:
    """The defaults suit any device that has a `torch.<device_type>` module like `torch.cuda`."""

    device_type: str
    collective_backend: str
    expandable_segments_environment: Mapping[str, str] = {}
    router_functions: tuple[str, ...] = ()
    """`module:function`s that choose experts in place of vLLM's routers, for `vhil prove`."""

    @property
    def module(self) -> Any:
        import torch

        return getattr(torch, self.device_type)

    def confirm(self, leased: Sequence[Device]) -> None:
        """Raises `MachineFault` unless this process sees the leased devices and no others."""
        seen = self.module.device_count()
        if seen != len(leased):
            raise MachineFault(
                f"leased {len(leased)} {self.device_type} device(s), but the worker sees {seen}. "
                "Check the visibility variable that the job inherited."
            )

    def select(self, position: int) -> Any:
        """Makes the leased device at `position` current, and returns its `torch.device`."""
        import torch

        self.module.set_device(position)
        return torch.device(self.device_type, position)

    def synchronize(self) -> None:
        self.module.synchronize()

    def memory_in_use(self) -> int:
        """Bytes taken on the current device, graphs included, once caches are emptied."""
        self.synchronize()
        self.module.empty_cache()
        free, total = self.module.mem_get_info()
        return int(total - free)

    def memory_of_this_process(self) -> tuple[int, int]:
        """Bytes that torch holds on the current device: now, and at the most so far."""
        return int(self.module.memory_reserved()), int(self.module.max_memory_reserved())

    def memory_total(self) -> int:
        """Bytes on the current device."""
        return int(self.module.mem_get_info()[1])

    def graph_class(self) -> Any:
        """The class whose `replay` launches a captured graph; None without `graphs`."""
        return None

    def capturing(self, graph: Any) -> AbstractContextManager[Any]:
        """Captures what runs inside it into `graph`, an instance of `graph_class()`."""
        context: AbstractContextManager[Any] = self.module.graph(graph)
        return context

    def engine_arguments(self) -> dict[str, Any]:
        """Arguments that every vLLM engine needs on this device."""
        return {}

    def training_overrides(self) -> list[str]:
        """Hydra overrides that `verl.trainer.main_ppo` needs on this device."""
        return []

    def engine_router(self) -> Router:
        """What vLLM's MoE layers call to choose experts on this device."""
        from vhil.child.routers import vllm_router

        return vllm_router

    def vendor_routers(self) -> dict[str, Router]:
        """The vendor's own gating operators, by name."""
        return {}
