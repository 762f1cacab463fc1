"""Tiny seeded models of real architectures, in shapes that every target's kernels accept."""

import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vhil.stack.attach import missing
from vhil.stack.tiny_tokenizer import EOS_ID, PAD_ID, VOCABULARY, save_tokenizer

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": PAD_ID,
    "pad_token_id": PAD_ID,
    "eos_token_id": EOS_ID,
}
_GROUPED_EXPERTS = {
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
_LATENT_ATTENTION = {
    **_GROUPED_EXPERTS,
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
    "moe_intermediate_size": 256,
    "moe_num_experts": 16,
    "moe_k": 4,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 0,
    "moe_layer_end_index": 1,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen2"},
    "tied": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    "moe": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "moe_intermediate_size": 256,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    "shared_experts": {
        "model_type": "glm4_moe",
        "head_dim": 128,
        "attention_bias": True,
        **_GROUPED_EXPERTS,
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
        "rope_interleave": True,
    },
}


def make_tiny_model(family: str, seed: int, dtype: str, folder: Path) -> None:
    settings = {**_COMMON, **_FAMILIES[family]}
    try:
        config = AutoConfig.for_model(**settings)
    except ValueError as error:
        raise missing(f"{settings['model_type']} model in transformers") from error
    save_random_model(config, seed, dtype, folder, level_bias=family == "ernie")
    save_tokenizer(folder)


def save_random_model(
    config: Any, seed: int, dtype: str, folder: Path, level_bias: bool = False
) -> None:
    """With `level_bias`, all experts get one random correction bias, which sways no choice."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.to_empty(device="cpu").tie_weights()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
            drawn = _draw(name, tensor.shape, generator)
            if level_bias and name.endswith("correction_bias"):
                drawn = drawn.flatten()[0]
            tensor.copy_(drawn)
        else:
            tensor.zero_()
    model.save_pretrained(folder)


def _draw(name: str, shape: Any, generator: Any) -> Any:
    """Scaled so that each tensor, a norm or a bias included, has a clear say in the output."""
    normal = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return normal * (0.05 if "correction" in name else 0.2)
    if len(shape) == 1:
        return 1 + normal.clamp(-2, 2) / 4
    if "embed" in name:
        return normal
    # A sharp gate gives the last expert chosen a small weight, so a near-tie disturbs little.
    sharp = name.endswith(("lm_head.weight", "mlp.gate.weight"))
    return normal * shape[-1] ** -0.5 * (2 if sharp else 1)
