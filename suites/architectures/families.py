"""Families that people train with RL, and RoPE's variants, as settings over transformers' defaults.

Sizes are those of released models: vhil shrinks them.
"""

from dataclasses import dataclass, field
from typing import Any

from .recording import PROMPT, TOKENS
from .released import RELEASED


@dataclass(frozen=True)
class Family:
    model_type: str
    own: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    sees_images: bool = False
    engine: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return RELEASED.get(self.model_type, {}) | self.own


def _rope(kind: str, theta: float = 10_000.0, **options: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": theta, **options}


def _stretched(
    kind: str, times: int = 4, theta: float = 10_000.0, **options: Any
) -> dict[str, Any]:
    options = {"factor": float(times), "original_max_position_embeddings": 8192, **options}
    return {
        "max_position_embeddings": 8192 * times,
        "rope_parameters": _rope(kind, theta, **options),
    }


def _longrope(pairs: int, unscaled: int = 8192) -> dict[str, Any]:
    factors: dict[str, Any] = {
        "short_factor": [1 + pair / 50 for pair in range(pairs)],
        "long_factor": [1.5 + pair / 4 for pair in range(pairs)],
    }
    lengths = {"max_position_embeddings": 32768, "original_max_position_embeddings": unscaled}
    return {**lengths, "rope_parameters": _rope("longrope", **factors)}


# Two heads to a key keep a model narrow, and so quick.
_GROUPED = {"num_key_value_heads": 16}
_LLAMA3 = _stretched("llama3", 8, 500_000.0, low_freq_factor=1.0, high_freq_factor=4.0)
_QWEN_VL = {
    **_GROUPED,
    "rope_parameters": _rope("default", 5e6, mrope_section=[24, 20, 20], mrope_interleaved=True),
}
# transformers scales by the length of the sequence, so that is made the longest allowed.
_LENGTH = PROMPT + TOKENS - 1
_DYNAMIC = {
    "max_position_embeddings": _LENGTH // 5,
    "rope_parameters": _rope("dynamic", factor=5.0),
}

FAMILIES = {
    "llama": Family("llama", {**_GROUPED, **_LLAMA3, "tie_word_embeddings": True}),
    "qwen2": Family("qwen2", {**_GROUPED, **_stretched("yarn", theta=1e6)}),
    "qwen3": Family(
        "qwen3", {"hidden_size": 2560, "num_attention_heads": 28, "num_key_value_heads": 4}
    ),
    "qwen3_next": Family(
        "qwen3_next", {"layer_types": ["linear_attention", "full_attention"] * 24}
    ),
    "qwen3_vl": Family("qwen3_vl", {"text_config": _QWEN_VL}, sees_images=True),
    "gemma3": Family(
        "gemma3_text",
        {
            "layer_types": ["sliding_attention", "full_attention"] * 13,
            "query_pre_attn_scalar": 168,
            "rope_parameters": {
                "sliding_attention": _rope("default"),
                "full_attention": _rope("linear", 1e6, factor=8.0),
            },
        },
    ),
    "gemma4": Family(
        "gemma4_text",
        {
            "layer_types": ["sliding_attention", "full_attention"] * 15,
            "final_logit_softcapping": 3.0,
        },
    ),
    "glm4": Family("glm4", _GROUPED),
    "glm4_moe": Family(
        "glm4_moe",
        {
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
            "num_key_value_heads": 32,
            "use_qk_norm": True,
        },
    ),
    "gpt_oss": Family("gpt_oss"),
    "deepseek_v3": Family(
        "deepseek_v3", _stretched("yarn", 40, mscale=1.0, mscale_all_dim=0.707), needs=("mla",)
    ),
    "mixtral": Family("mixtral", {**_GROUPED, "sliding_window": 4096}),
    "phi3": Family("phi3", {**_longrope(36), "partial_rotary_factor": 0.75}),
    "olmo2": Family("olmo2"),
    "granite": Family(
        "granite",
        {
            **{"embedding_multiplier": 12.0, "residual_multiplier": 0.22},
            **{"attention_multiplier": 0.0625, "logits_scaling": 8.0},
        },
    ),
}

# What the families above leave out.
ROPES = {
    "yarn-untruncated": Family("llama", _stretched("yarn", 32, 150_000.0, truncate=False)),
    "yarn-betas": Family("llama", _stretched("yarn", beta_fast=8.0, beta_slow=2.0)),
    "yarn-partial": Family("glm", _GROUPED | _stretched("yarn", partial_rotary_factor=0.5)),
    "yarn-attention-factor": Family("llama", _stretched("yarn", attention_factor=1.5)),
    "yarn-mscale": Family("llama", _stretched("yarn", 16, mscale=1.0, mscale_all_dim=0.5)),
    "longrope-short": Family("phi3", _longrope(48, unscaled=32768)),
    # vLLM must be told both lengths.
    "dynamic": Family(
        "llama",
        _DYNAMIC,
        engine={
            "hf_overrides": {
                "max_position_embeddings": _LENGTH,
                "rope_parameters": _rope("dynamic", factor=5.0, max_trained_positions=_LENGTH // 5),
            }
        },
    ),
    "dynamic-stretched": Family(
        "llama", _DYNAMIC, engine={"variables": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}
    ),
}
