"""What vLLM's CPU build needs before it can reload weights and run data-parallel ranks."""

import os
from typing import Any

from vhil.process.hooks import after_import
from vhil.stack.attach import member

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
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
            return (False, "none") if _verl_will_reload() else packing_check(self, layer)

        module.CPUFusedMOE.check_grouped_gemm = check_grouped_gemm


def _verl_will_reload() -> bool:
    """Other engines keep the packed expert kernel, so that it is tested too."""
    return "VERL_RAY_JOB_ID" in os.environ


def add_uneven_collectives() -> None:
    @after_import("vllm.distributed.device_communicators.cpu_communicator")
    def patch(module: Any) -> None:
        for collective in (all_gatherv, reduce_scatterv):
            if collective.__name__ not in vars(module.CpuCommunicator):
                setattr(module.CpuCommunicator, collective.__name__, collective)


def all_gatherv(self: Any, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    if isinstance(input_, list):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in input_]
    sizes = sizes or [input_.shape[dim]] * self.world_size
    whole = input_.new_zeros((*input_.shape[:dim], sum(sizes), *input_.shape[dim + 1 :]))
    whole.split(sizes, dim)[self.rank_in_group].copy_(input_)
    return self.all_reduce(whole)


def reduce_scatterv(self: Any, input_: Any, dim: int = -1, sizes: list[int] | None = None) -> Any:
    sizes = sizes or [input_.shape[dim] // self.world_size] * self.world_size
    return self.all_reduce(input_.clone()).split(sizes, dim)[self.rank_in_group].contiguous()


def honour_start_method() -> None:
    @after_import("vllm.platforms.cpu")
    def patch(module: Any) -> None:
        update_config = module.CpuPlatform.check_and_update_config.__func__

        def check_and_update_config(cls: Any, vllm_config: Any) -> None:
            asked = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")
            update_config(cls, vllm_config)
            if asked:
                os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = asked

        module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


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
