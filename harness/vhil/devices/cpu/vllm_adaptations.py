"""What vLLM's CPU build needs before it can reload weights and run data-parallel ranks."""

import os
from typing import Any

from vhil.core.attach import hook, member
from vhil.core.engine_spec import RELOADS_VARIABLE
from vhil.process.hooks import after_import

# numba, which the n-gram proposer uses, would raise OpenMP's thread count to its own.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_SPIN_SECONDS, _LOOK_AGAIN_MS = 0.0002, 5
ADAPTATIONS = {
    f"{__name__}:keep_weights_unpacked": (
        "vLLM packs linear and expert weights and frees the originals, so they cannot be reloaded"
    ),
    f"{__name__}:add_uneven_collectives": (
        "vLLM's CPU communicator lacks all_gatherv and reduce_scatterv, which an MoE needs at DP>1"
    ),
    f"{__name__}:honour_start_method": (
        "vLLM's CPU platform forces spawn on its workers, even where fork was asked for"
    ),
    f"{__name__}:honour_instruction_set": (
        "vLLM picks its kernels by what the processor has, even under ATEN_CPU_CAPABILITY=avx2"
    ),
    f"{__name__}:honour_cache_size": (
        "older CPU builds of vLLM take half the host's memory, whatever kv_cache_memory_bytes says"
    ),
    f"{__name__}:wait_without_spinning": (
        "vLLM's processes spin for a second after each message, on the cores that its ranks need"
    ),
    f"{__name__}:waive_preloading": (
        "older CPU builds of vLLM refuse to start without tcmalloc and Intel OpenMP in LD_PRELOAD"
    ),
}


def keep_weights_unpacked() -> None:
    @after_import("vllm._custom_ops")
    def linear(module: Any) -> None:
        member(module, "_supports_onednn")
        module._supports_onednn = False

    @after_import("vllm.model_executor.layers.fused_moe.cpu_fused_moe")
    def experts(module: Any) -> None:
        packing_check = member(member(module, "CPUFusedMOE"), "check_grouped_gemm")

        def check_grouped_gemm(self: Any, layer: Any) -> Any:
            packs, instruction_set = packing_check(self, layer)
            if not (packs and _will_be_reloaded()):
                return packs, instruction_set
            _lend_config_to_activations(module)
            return False, "none"

        module.CPUFusedMOE.check_grouped_gemm = check_grouped_gemm


def _lend_config_to_activations(module: Any) -> None:
    """In some releases the unpacked kernel cannot run for want of vLLM's config. That is vLLM's
    fault where vLLM chose that kernel, and must not be laid on it where vhil did."""
    in_config = hook("vllm.config:set_current_vllm_config")
    activations = getattr(module, "_CPU_MOE_ACT_FN", {})
    for name, activation in activations.items():
        if activation.__name__ == "<lambda>" and not hasattr(activation, "__wrapped__"):
            # There is a config only at the first load, and not when verl reloads.
            config = hook("vllm.config:get_current_vllm_config")()
            activations[name] = in_config(config)(activation)


def _will_be_reloaded() -> bool:
    """Other engines keep the packed expert kernel, so that it is tested too."""
    return bool({"VERL_RAY_JOB_ID", RELOADS_VARIABLE} & os.environ.keys())


def add_uneven_collectives() -> None:
    @after_import("vllm.distributed.device_communicators.cpu_communicator")
    def patch(module: Any) -> None:
        communicator = member(module, "CpuCommunicator")
        for collective in (all_gatherv, reduce_scatterv):
            if collective.__name__ not in vars(communicator):
                setattr(communicator, collective.__name__, collective)


def all_gatherv(self: Any, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    if isinstance(input_, list):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in input_]
    sizes = sizes or [input_.shape[dim]] * self.world_size
    if input_.is_floating_point() and input_.itemsize == 1:  # gloo cannot add these.
        as_bytes = input_.view(hook("torch:uint8"))
        return all_gatherv(self, as_bytes, dim, sizes).view(input_.dtype)
    whole = input_.new_zeros((*input_.shape[:dim], sum(sizes), *input_.shape[dim + 1 :]))
    whole.split(sizes, dim)[self.rank_in_group].copy_(input_)
    return self.all_reduce(whole)


def reduce_scatterv(self: Any, input_: Any, dim: int = -1, sizes: list[int] | None = None) -> Any:
    sizes = sizes or [input_.shape[dim] // self.world_size] * self.world_size
    return self.all_reduce(input_.clone()).split(sizes, dim)[self.rank_in_group].contiguous()


def honour_start_method() -> None:
    @after_import("vllm.platforms.cpu")
    def patch(module: Any) -> None:
        update_config = member(member(module, "CpuPlatform"), "check_and_update_config").__func__

        def check_and_update_config(cls: Any, vllm_config: Any) -> None:
            asked = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")
            update_config(cls, vllm_config)
            if asked:
                os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = asked

        module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def honour_cache_size() -> None:
    @after_import("vllm.v1.worker.cpu_worker")
    def patch(module: Any) -> None:
        determine = member(member(module, "CPUWorker"), "determine_available_memory")

        def determine_available_memory(self: Any) -> Any:
            cache = self.cache_config
            if getattr(cache, "cpu_kvcache_space_bytes", None) and cache.kv_cache_memory_bytes:
                cache.cpu_kvcache_space_bytes = cache.kv_cache_memory_bytes
            return determine(self)

        module.CPUWorker.determine_available_memory = determine_available_memory


def wait_without_spinning() -> None:
    @after_import("vllm.distributed.device_communicators.shm_broadcast")
    def patch(module: Any) -> None:
        if not hasattr(module, "SpinCondition"):
            return
        wait = member(module.SpinCondition, "wait")

        def wait_briefly(self: Any, timeout_ms: int | None = None) -> None:
            self.busy_loop_s = _SPIN_SECONDS
            # The socket that wakes a reader drops a signal that closely follows another.
            wait(self, _LOOK_AGAIN_MS)

        module.SpinCondition.wait = wait_briefly


def waive_preloading() -> None:
    """The libraries are for speed alone, and later releases only warn."""

    @after_import("vllm.v1.worker.cpu_worker")
    def patch(module: Any) -> None:
        initialize = member(member(module, "CPUWorker"), "init_device")

        def init_device(self: Any) -> Any:
            try:
                return initialize(self)
            except RuntimeError as refusal:
                if "is not found in LD_PRELOAD" not in str(refusal):
                    raise
            preloaded = os.environ.get("LD_PRELOAD", "")
            os.environ["LD_PRELOAD"] = f"{preloaded} libtcmalloc libiomp"
            try:
                return initialize(self)
            finally:
                os.environ["LD_PRELOAD"] = preloaded

        module.CPUWorker.init_device = init_device


def honour_instruction_set() -> None:
    """Lets a host with AVX-512 test what hosts without it run."""
    if os.environ.get("ATEN_CPU_CAPABILITY") != "avx2":
        return

    @after_import("torch")
    def patch(torch: Any) -> None:
        for probes in (torch.cpu, torch._C._cpu):
            for name in dir(probes):
                if name.startswith(("_is_avx512", "_is_amx")):
                    setattr(probes, name, lambda: False)
