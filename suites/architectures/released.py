"""What a family's released checkpoints set, where transformers' defaults would not run.

Most are keys that vLLM reads from `config.json`, and for which transformers has no field.
"""

from typing import Any

_BIASED_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# The kernels for attention sinks and for gated delta nets take no float32.
_HALF = {"dtype": "bfloat16"}

RELEASED: dict[str, dict[str, Any]] = {
    "dbrx": {
        "attn_config": {"clip_qkv": 8.0, "kv_n_heads": 8, "rope_theta": 500000.0},
        "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4},
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    },
    "deepseek_v2": {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _BIASED_SIGMOID,
    "exaone_moe": {"is_moe_layer": [False] + [True] * 31},
    "glm4_moe": {"head_dim": 128, "attention_bias": True},
    "glm4_moe_lite": {**_BIASED_SIGMOID, "first_k_dense_replace": 1},
    "glm_moe_dsa": {
        **_BIASED_SIGMOID,
        "first_k_dense_replace": 1,
        "mlp_layer_types": ["dense"] + ["sparse"] * 77,
    },
    "gpt_oss": _HALF,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128, "use_qk_norm": True},
    "hunyuan_v1_moe": {
        **{"head_dim": 128, "use_qk_norm": True, "num_experts": 64, "moe_topk": 8},
        **{"moe_intermediate_size": None, "use_mixed_mlp_moe": True, "num_shared_expert": 1},
    },
    "hy_v3": {"expert_hidden_dim": 1536},
    "lfm2": {
        "conv_dim": 2560,
        "block_dim": 2560,
        "layer_types": ["conv", "conv", "full_attention", "conv"] * 8,
    },
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "longcat_flash": {
        **{"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    },
    "minimax_m2": {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron": {"num_key_value_heads": 8},
    "olmo_hybrid": _HALF,
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen3_next": _HALF,
}
