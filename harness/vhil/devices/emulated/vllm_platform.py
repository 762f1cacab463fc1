"""The emulated device as a vLLM platform."""

from typing import Any

from vhil.core.attach import hook
from vhil.devices.emulated.card import card

_CpuPlatform: Any = hook("vllm.platforms.cpu:CpuPlatform")
# What the CPU platform overrules, and a device leaves as it was asked for.
_AS_ASKED = {
    "compilation_config": ("mode", "cudagraph_capture_sizes", "ir_enable_torch_wrap"),
    "scheduler_config": ("enable_chunked_prefill", "max_num_batched_tokens", "async_scheduling"),
}


class EmulatedPlatform(_CpuPlatform):
    # For the small functions that vLLM compiles apart, which Inductor would take seconds each over.
    simple_compile_backend = "eager"

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.vllm_worker.EmulatedVllmWorker"
        # There is no NCCL.
        vllm_config.parallel_config.eplb_config.communicator = "torch_gloo"
        # Their kernels, and the passes themselves, are a GPU build's alone.
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False
        sections = [(getattr(vllm_config, name), keys) for name, keys in _AS_ASKED.items()]
        asked = [(part, key, getattr(part, key)) for part, keys in sections for key in keys]
        super().check_and_update_config(vllm_config)
        for part, key, value in asked:
            setattr(part, key, value)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **kwargs: Any
    ) -> Any:
        if attn_selector_config.use_mla and not attn_selector_config.use_sparse:
            return f"{__package__}.mla_backend.EmulatedMLABackend"
        return super().get_attn_backend_cls(selected_backend, attn_selector_config, **kwargs)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.vllm_worker.EmulatedCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return 0, 0

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return card.allocated

    def is_sleep_mode_available(self) -> bool:
        return True
