"""vLLM's CPU worker, with the GPU worker's own loading, capture and sleep given back to it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vhil.core.attach import around, hook, member
from vhil.devices.emulated.card import card
from vhil.devices.emulated.graphs import kernel
from vhil.devices.emulated.memory import get_memory_info

_WORKERS = "vllm.v1.worker"
_CpuWorker: Any = hook(f"{_WORKERS}.cpu_worker:CPUWorker")
_GpuWorker: Any = hook(f"{_WORKERS}.gpu_worker:Worker")
_CpuRunner: Any = hook(f"{_WORKERS}.cpu_model_runner:CPUModelRunner")
_GpuRunner: Any = hook(f"{_WORKERS}.gpu_model_runner:GPUModelRunner")
_CpuCommunicator: Any = hook(
    "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator"
)
_ALLOCATING_STEPS = (
    *("load_model", "determine_available_memory", "initialize_from_config"),
    *("compile_or_warm_up_model", "execute_model", "sample_tokens"),
)


class EmulatedModelRunner(_CpuRunner):
    load_model = _GpuRunner.load_model
    get_model = _GpuRunner.get_model

    def _postprocess_tensors(self) -> None:
        """The CPU makes each device buffer the host's own, which would hide a missing copy."""


class EmulatedVllmWorker(_CpuWorker):
    compile_or_warm_up_model = _GpuWorker.compile_or_warm_up_model
    sleep = _GpuWorker.sleep
    wake_up = _GpuWorker.wake_up

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The CPU's worker would look for that share of the host's memory, and not of the card's.
        with mock.patch.object(vllm_config.cache_config, "gpu_memory_utilization", 0.0):
            super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        _stand_in_for_the_runtime()
        if self.scheduler_config.async_scheduling or self.parallel_config.enable_eplb:
            _stand_in_for_streams()
        if not self.cache_config.kv_cache_memory_bytes:
            self._count_memory()
        hook(f"{_WORKERS}.workspace:init_workspace_manager")(torch.device("cpu"))
        super().init_device()

    def determine_available_memory(self) -> Any:
        if not card.is_counting:
            return super().determine_available_memory()
        # Only on CUDA does vLLM ask how much its graphs will take.
        platform = mock.Mock(wraps=hook("vllm.platforms:current_platform"), is_cuda=lambda: True)
        with mock.patch(f"{_WORKERS}.gpu_worker.current_platform", platform):
            return _GpuWorker.determine_available_memory(self)

    def _count_memory(self) -> None:
        card.stand_in_for_the_allocator()
        self.init_snapshot = hook("vllm.utils.mem_utils:MemorySnapshot")(device="cpu")
        request_memory = hook(f"{_WORKERS}.utils:request_memory")
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        for step in _ALLOCATING_STEPS:
            around(self, step, _counted)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        if not self.model_config.enable_sleep_mode:
            return nullcontext()
        allocator = hook("vllm.device_allocator:get_mem_allocator_instance")()
        pool: AbstractContextManager[Any] = allocator.use_memory_pool(tag=tag)
        return pool


class EmulatedCommunicator(_CpuCommunicator):
    """Each collective is one launch, so that a graph can hold it."""

    def all_reduce(self, input_: Any) -> Any:
        # vLLM's operator promises to leave its input alone.
        return kernel(super().all_reduce)(input_.clone())

    def all_gather(self, input_: Any, dim: int = -1) -> Any:
        return kernel(super().all_gather)(input_, dim)


def _counted(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with card:
        return step(*args, **kwargs)


def _stand_in_for_the_runtime() -> None:
    workers = hook("vllm.v1:worker")
    member(workers.cpu_worker, "CPUModelRunner")
    workers.cpu_worker.CPUModelRunner = EmulatedModelRunner
    # There are no Triton kernels to build ahead, no streams, and nothing to wait for.
    workers.gpu_worker.kernel_warmup = lambda worker: None
    groups = hook("vllm.distributed.parallel_state:GroupCoordinator")
    groups.graph_capture = lambda group, context=None: nullcontext(context)
    torch.cuda.synchronize = lambda device=None: None
    torch.accelerator.get_memory_info = get_memory_info


def _stand_in_for_streams() -> None:
    """A copy has finished when its call returns, so no event is ever waited for."""
    done = SimpleNamespace(
        record=lambda: None, synchronize=lambda: None, elapsed_time=lambda end: 0.0
    )
    torch.cuda.Event = lambda **options: done
    torch.cuda.current_stream = lambda device=None: done
    torch.cuda.stream = lambda stream: nullcontext()
