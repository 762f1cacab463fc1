"""The tiny models' architectures, in shapes that every target's kernels accept."""

from collections.abc import Mapping
from typing import Any

FP8_BLOCK = 128
UNQUANTIZED = "unquantized"
"""The folder in a quantized model's that has the same values, as a trainer holds them."""

# Gate and up together must not be as wide as the model: verl tells layouts apart by shape.
_EXPERT_WIDTH = 128
_COMMON = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_QWEN_EXPERTS = {
    "moe_intermediate_size": _EXPERT_WIDTH,
    "num_experts": 16,
    "num_experts_per_tok": 4,
}
_QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 128, **_QWEN_EXPERTS}
_GROUPED_EXPERTS = {
    "moe_intermediate_size": _EXPERT_WIDTH,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
_LATENT_ATTENTION = {
    **_GROUPED_EXPERTS,
    # transformers always routes this way, and vLLM only if the config says so.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_ERNIE = {
    "model_type": "ernie4_5_moe",
    "moe_intermediate_size": _EXPERT_WIDTH,
    "moe_num_experts": 16,
    "moe_k": 4,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 0,
    "moe_layer_end_index": 1,
}
_GLM = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True, **_GROUPED_EXPERTS}
# Two ranks each hold a whole block of an expert.
_TO_QUANTIZE = {**_QWEN3_MOE, "hidden_size": 384, "moe_intermediate_size": 256, "num_experts": 8}
_OWN: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen2"},
    "llama": {"model_type": "llama"},
    "tied": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    "tied_qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "moe": {**_QWEN3_MOE, "norm_topk_prob": True},
    "moe_raw": {**_QWEN3_MOE, "norm_topk_prob": False},
    "qwen2_moe": {
        "model_type": "qwen2_moe",
        "shared_expert_intermediate_size": 256,
        **_QWEN_EXPERTS,
    },
    "shared_experts": _GLM,
    "mtp": {**_GLM, "num_nextn_predict_layers": 1},
    "block_fp8": _TO_QUANTIZE,
    "w8a8": _TO_QUANTIZE,
    "mxfp8": _TO_QUANTIZE,
    "deep": {
        "model_type": "qwen2",
        "hidden_size": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": 64,
    },
    # DeepSeek-V3's hidden size and routing, which size the buffers that carry tokens to experts.
    "wide_moe": {
        **_QWEN3_MOE,
        **{"hidden_size": 7168, "num_experts": 256, "num_experts_per_tok": 8},
        **{"num_hidden_layers": 1, "moe_intermediate_size": 32, "norm_topk_prob": True},
    },
    "ernie": _ERNIE,
    "ernie_biased": _ERNIE,
    "mla": {"model_type": "deepseek_v3", **_LATENT_ATTENTION},
    # GLM-5 has DeepSeek-V3.2's attention and the same code in vLLM, and transformers can run it.
    "sparse_attention": {
        "model_type": "glm_moe_dsa",
        **_LATENT_ATTENTION,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "mlp_layer_types": ["dense", "sparse"],
    },
}
FAMILIES = {role: _COMMON | settings for role, settings in _OWN.items()}
SHRUNK = {"recurrent": ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"] * 24})}
QUANTIZED = ("block_fp8", "w8a8", "mxfp8")
"""Each is a role, a format, and the capability that it needs."""
NO_FLOAT32 = (*QUANTIZED, "recurrent", "wide_moe")


def is_block_fp8(config: Mapping[str, Any]) -> bool:
    stated = config.get("quantization_config")
    return (
        isinstance(stated, dict)
        and stated.get("quant_method") == "fp8"
        and stated.get("weight_block_size") == [FP8_BLOCK, FP8_BLOCK]
    )
