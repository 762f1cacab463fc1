"""Puts the emulation where a driver and kernels would be. Importing this imports no stack."""

import importlib
from typing import Any

from vhil.core.attach import hook, member
from vhil.process.hooks import after_import

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_QUANTISED_OPERATORS = (
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "silu_and_mul_quant",
    "fused_qk_norm_rope",
)

ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": f"{__package__}.verl_platform",
    "VERL_PLATFORM": "emulated",
    "VERL_DISABLE_TRITON_FP8": "1",
}
ADAPTATIONS = {
    f"{__name__}:schedule_ahead_only_if_asked": "async scheduling is off unless asked for",
    f"{__name__}:emulate_platform": (
        "vLLM's CPU platform turns graphs, sleep and MLA off, so the emulated one takes its place"
    ),
    f"{__name__}:emulate_graphs": (
        "a graph records kernels and the memory that they were given, and replays them"
    ),
    f"{__name__}:emulate_sleep": (
        "vLLM's sleep allocator maps and unmaps host pages, in place of a device's"
    ),
    f"{__name__}:emulate_ipc": "an IPC handle names shared host memory, in place of a device's",
    f"{__name__}:emulate_attention": (
        "attention and MLA kernels read their metadata at each launch, and check its bounds"
    ),
    f"{__name__}:emulate_experts": (
        "MoE layers take vLLM's GPU path, with its gating and Triton kernels written in torch"
    ),
    f"{__name__}:emulate_load_balancing": (
        "vLLM balances experts on GPUs alone, with a Triton kernel that maps them to replicas"
    ),
    f"{__name__}:emulate_fp8": "block FP8 takes vLLM's Triton path, with kernels written in torch",
    f"{__name__}:emulate_lora": (
        "LoRA takes vLLM's GPU path, since the CPU's branches in Python and cannot be captured"
    ),
}


def _supply(module_name: str, source: str, *names: str) -> None:
    """Once the stack imports that module, each of its `names` is the one in our module `source`."""

    @after_import(module_name)
    def patch(module: Any) -> None:
        ours = importlib.import_module(f"{__package__}.{source}")
        for name in names:
            member(module, name)
            setattr(module, name, getattr(ours, name))


def emulate_platform() -> None:
    @after_import("vllm.platforms")
    def patch(module: Any) -> None:
        plugins = member(module, "builtin_platform_plugins")
        is_cpu_build = plugins["cpu"]
        plugins["cpu"] = lambda: is_cpu_build() and f"{__package__}.vllm_platform.EmulatedPlatform"


def schedule_ahead_only_if_asked() -> None:
    @after_import("vllm.engine.arg_utils")
    def patch(module: Any) -> None:
        create = member(member(module, "EngineArgs"), "create_engine_config")

        def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.async_scheduling = bool(self.async_scheduling)
            return create(self, *args, **kwargs)

        module.EngineArgs.create_engine_config = create_engine_config


def emulate_graphs() -> None:
    @after_import("torch")
    def driver(torch: Any) -> None:
        from vhil.devices.emulated.graphs import Graph, capture

        torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture

    @after_import("torch._inductor.codecache")
    def compiled_kernels(module: Any) -> None:
        """Inductor calls what it has built directly, where no dispatch mode would see it."""
        from vhil.devices.emulated.graphs import kernel

        cache = member(module, "CppPythonBindingsCodeCache")
        load = member(cache, "load_pybinding_async").__func__

        def load_pybinding_async(cls: Any, *args: Any, **kwargs: Any) -> Any:
            built = load(cls, *args, **kwargs)
            return lambda: kernel(built())

        cache.load_pybinding_async = classmethod(load_pybinding_async)

    @after_import("vllm.compilation.passes.utility.fix_functionalization")
    def gpu_operators(module: Any) -> None:
        """This pass looks them up by name, though a model that is not quantised calls none."""
        torch = module.torch
        module.emulated_library = torch.library.Library("_C", "FRAGMENT")
        for name in _QUANTISED_OPERATORS:
            if not hasattr(torch.ops._C, name):
                module.emulated_library.define(f"{name}() -> ()")

    _supply("vllm.utils.torch_utils", "graphs", "weak_ref_tensor")


def emulate_sleep() -> None:
    _supply(
        "vllm.device_allocator.cumem",
        "memory",
        *("cumem_available", "libcudart", "python_create_and_map", "python_unmap_and_release"),
        "use_memory_pool_with_allocator",
    )

    @after_import("vllm.device_allocator")
    def choose_allocator(module: Any) -> None:
        member(module, "get_mem_allocator_instance")
        allocator = "vllm.device_allocator.cumem:CuMemAllocator"
        module.get_mem_allocator_instance = lambda: hook(allocator).get_instance()


def emulate_ipc() -> None:
    @after_import("torch")
    def patch(torch: Any) -> None:
        from vhil.devices.emulated.ipc import reduce_tensor

        # By now multiprocessing holds torch's own function, which is right for host tensors.
        torch.multiprocessing.reductions.reduce_tensor = reduce_tensor


def emulate_attention() -> None:
    _supply("vllm._custom_ops", "mla", "concat_and_cache_mla", "gather_and_maybe_dequant_cache")
    _supply("vllm.v1.attention.ops.merge_attn_states", "mla", "merge_attn_states")
    _supply("vllm.v1.attention.backends.mla.triton_mla", "mla", "decode_attention_fwd")
    _supply("vllm.v1.attention.backends.mla.triton_mla", "mla", "_compute_num_kv_splits")

    @after_import("vllm.config.compilation")
    def between_graphs(module: Any) -> None:
        """A piecewise graph ends at the GPU's gated delta net, so it must at the CPU's too."""
        config = member(module, "CompilationConfig")
        member(config, "_attention_ops").append("vllm::cpu_gdn_attention_core")

    @after_import("vllm._custom_ops")
    def rotary(module: Any) -> None:
        from vhil.devices.emulated.mla import for_strided_heads

        module.rotary_embedding = for_strided_heads(member(module, "rotary_embedding"))

    @after_import("vllm.v1.attention.backends.cpu_attn")
    def paged(module: Any) -> None:
        from vhil.devices.emulated.attention import make_capturable

        make_capturable(module)


def emulate_experts() -> None:
    kernels = "topk_softmax", "topk_sigmoid", "moe_align_block_size", "moe_sum"
    _supply("vllm._custom_ops", "experts", *kernels)
    _supply(f"{_FUSED_MOE}.experts.triton_moe", "experts", "invoke_fused_moe_triton_kernel", "tl")
    _supply(f"{_FUSED_MOE}.oracle.unquantized", "experts", "select_unquantized_moe_backend")

    @after_import(f"{_FUSED_MOE}.activation")
    def supply_activation(module: Any) -> None:
        from vhil.devices.emulated.experts import swigluoai_and_mul

        if not hasattr(module.torch.ops._C, "swigluoai_and_mul"):
            module.torch.ops._C.swigluoai_and_mul = swigluoai_and_mul

    @after_import(f"{_FUSED_MOE}.runner.moe_runner")
    def through_the_operator(module: Any) -> None:
        """A CPU calls the function behind the custom operator, which Dynamo then traces into."""
        runner, operators = member(module, "MoERunner"), module.torch.ops.vllm
        select = member(runner, "_select_forward")
        runner._select_forward = lambda self: getattr(operators, select(self).__name__.lstrip("_"))


def emulate_load_balancing() -> None:
    _supply(f"{_FUSED_MOE}.router.base_router", "experts", "eplb_map_to_physical_and_record")

    @after_import("vllm.config.parallel")
    def allow(module: Any) -> None:
        module.current_platform = _AsIfCuda(member(module, "current_platform"))


class _AsIfCuda:
    def __init__(self, platform: Any) -> None:
        self._platform = platform

    def is_cuda_alike(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)


def emulate_fp8() -> None:
    quantization = "vllm.model_executor.layers.quantization"
    _supply(f"{quantization}.utils.fp8_utils", "fp8", "w8a8_triton_block_scaled_mm")
    _supply(f"{_FUSED_MOE}.utils", "fp8", "per_token_group_quant_fp8")
    _supply(f"{_FUSED_MOE}.oracle.fp8", "fp8", "select_fp8_moe_backend")
    _supply("vllm._custom_ops", "fp8", "silu_and_mul_per_block_quant")

    @after_import("vllm.model_executor.kernels.linear")
    def choose_triton(module: Any) -> None:
        triton = member(module, "TritonFp8BlockScaledMMKernel")
        triton.is_supported = classmethod(lambda cls, capability=None: (True, None))
        member(module, "_POSSIBLE_FP8_BLOCK_KERNELS")[module.PlatformEnum.CPU] = [triton]


def emulate_lora() -> None:
    @after_import("vllm.lora.punica_wrapper.punica_gpu")
    def patch(module: Any) -> None:
        from vhil.devices.emulated import lora

        # The module imports these only where Triton has a driver.
        module.LoRAKernelMeta = hook("vllm.lora.ops.triton_ops:LoRAKernelMeta")
        module.lora_shrink, module.lora_expand = lora.lora_shrink, lora.lora_expand
