"""Seeded models in which every tensor is random."""

import contextlib
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from vhil.child import drafter_model
from vhil.child.families import FAMILIES, QUANTIZED
from vhil.child.model_outline import kind_of
from vhil.child.quantizing import quantize
from vhil.child.tiny_tokenizer import EOS_ID, PAD_ID, VOCABULARY, save_tokenizer
from vhil.core.attach import missing


def make_tiny_model(family: str, seed: int, dtype: str, folder: Path) -> None:
    settings = FAMILIES[family]
    drafters = settings.get("num_nextn_predict_layers", 0)
    settings = settings | {"num_hidden_layers": settings["num_hidden_layers"] + drafters}
    tokens = {"bos_token_id": PAD_ID, "pad_token_id": PAD_ID, "eos_token_id": EOS_ID}
    try:
        config = AutoConfig.for_model(**settings, **tokens, vocab_size=VOCABULARY)
    except ValueError as error:
        raise missing(f"{settings['model_type']} model in transformers") from error
    embedding = drafter_model.EMBEDDING_SIZE if drafters else 1.0
    save_random_model(config, seed, dtype, folder, family == "ernie", embedding)
    save_tokenizer(folder)
    if drafters:
        drafter_model.make_last_layer_a_drafter(folder, seed)
    if family in QUANTIZED:
        quantize(folder, family, seed)


def model_class(config: Any) -> Any:
    """For a model with an encoder, the class that has it too: checkpoints are named for that."""
    is_nested = config.get_text_config() is not config
    if is_nested and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def without_weights(config: Any, dtype: str = "float32") -> Any:
    with torch.device("meta"):
        return model_class(config).from_config(config, dtype=getattr(torch, dtype))


def save_random_model(
    config: Any,
    seed: int,
    dtype: str,
    folder: Path,
    level_bias: bool = False,
    embedding: float = 1.0,
) -> None:
    """With `level_bias`, all experts get one random correction bias, which sways no choice."""
    model = without_weights(config, dtype)
    model.to_empty(device="cpu").tie_weights()
    centred = {f"{name}.weight" for name, each in model.named_modules() if _adds_one(each)}
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
            drawn = _draw(name, tensor.shape, generator, embedding) - int(name in centred)
            if level_bias and name.endswith("correction_bias"):
                drawn = drawn.flatten()[0]
            if config.model_type == "glm_moe_dsa" and name.endswith("kv_a_proj_with_mqa.weight"):
                # transformers rotates these keys by halves and vLLM by pairs, so they are left out.
                drawn[-config.qk_rope_head_dim :] = 0
            tensor.copy_(drawn)
        else:
            tensor.zero_()
    model.save_pretrained(folder)


def _adds_one(module: Any) -> bool:
    """Some norms scale by one plus their weight, and at twice the size attention is too sharp."""
    weight = getattr(module, "weight", None)
    if kind_of(module) != "norm" or weight is None or weight.ndim != 1:
        return False
    with torch.no_grad(), contextlib.suppress(TypeError, AttributeError, RuntimeError, ValueError):
        for parameter in module.parameters():
            parameter.zero_()
        return bool(module(torch.arange(len(weight), dtype=weight.dtype)[None]).any())
    return False


def _draw(name: str, shape: Any, generator: Any, embedding: float) -> Any:
    """Scaled so that each tensor, a norm or a bias included, has a clear say in the output."""
    normal = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return normal * (0.05 if "correction" in name else 0.2)
    if len(shape) <= 1:
        return 1 + normal.clamp(-2, 2) / 4
    if "patch_embed" in name:
        return normal * shape[1:].numel() ** -0.5
    if "embed" in name:
        return normal * embedding
    # A sharp gate gives the last expert chosen a small weight, so a near-tie disturbs little.
    sharp = name.endswith(("lm_head.weight", "mlp.gate.weight"))
    return normal * shape[-1] ** -0.5 * (2 if sharp else 1)
