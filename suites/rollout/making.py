"""Makes random models, their drafters and LoRA adapters. A failure's script holds this file."""

import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def make_model(
    folder: Path,
    config: dict[str, Any],
    seed: int,
    dtype: str,
    words: list[bytes],
    special: list[str],
    added: list[str],
) -> None:
    """The first special token pads, and the others end a sequence."""
    pad = 256 + len(words)
    ids = {"pad_token_id": pad, "bos_token_id": pad, "eos_token_id": pad + 1}
    settings = AutoConfig.for_model(**config, **ids, vocab_size=pad + len(special) + len(added))
    model = AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, dtype))
    for name, tensor in model.state_dict().items():
        drawn = _normal(f"{seed}/{name}", *tensor.shape)
        if tensor.dim() == 1:
            tensor.copy_(drawn / 5 if name.endswith("bias") else tensor + drawn.clamp(-2, 2) / 4)
        else:
            # A sharp head and gate, so that tokens and experts differ clearly in likelihood.
            sharp = name.endswith(("lm_head.weight", "mlp.gate.weight"))
            tensor.copy_(drawn * (1 if "embed" in name else (1 + sharp) * tensor.shape[1] ** -0.5))
        # Gemma 4 leaves it to this weight to scale attention. Without that one token takes all
        # of it, and rounding now and then decides which.
        if name.endswith("q_norm.weight") and config["model_type"] == "gemma4_text":
            tensor.mul_(len(tensor) ** -0.5)
    model.generation_config.eos_token_id = list(range(pad + 1, pad + len(special)))
    model.save_pretrained(folder)

    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]
    pieces = letters + ["".join(letters[byte] for byte in word) for word in words]
    merges = [(piece[:-1], piece[-1]) for piece in pieces[256:]]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # An added token is decoded with a space before it, as in Llama's tokenizer.
    spacing = decoders.Replace(Regex("^<(?=.)"), letters[ord(" ")] + "<")
    tokenizer.decoder = decoders.Sequence([spacing, decoders.ByteLevel()])
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    names = {"pad_token": special[0], "unk_token": special[0], "eos_token": special[1]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)


def make_drafter(folder: Path, model: Path) -> None:
    """For EAGLE. It embeds a token as the model's last state after it, so many drafts are right."""
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    size, width = target.config.vocab_size, target.config.hidden_size
    order = _normal("order", size).argsort()
    with torch.no_grad():
        states = target.model(order[None]).last_hidden_state[0, order.argsort()]
    settings = AutoConfig.for_model(
        "llama",
        architectures=["LlamaForCausalLM"],
        **{"vocab_size": size, "hidden_size": width, "intermediate_size": width},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1},
        **{"head_dim": width, "max_position_embeddings": target.config.max_position_embeddings},
    )
    tensors = {"embed_tokens.weight": states, "fc.weight": torch.eye(width, 2 * width)}
    for name, tensor in AutoModelForCausalLM.from_config(settings).model.state_dict().items():
        if name.startswith("layers") and "input_layernorm" not in name:
            tensors[name] = tensor if tensor.dim() == 1 else _normal(name, *tensor.shape) / 32
    settings.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def make_adapter(folder: Path, model: Path, rank: int, alpha: int, targets: list[str]) -> None:
    """In PEFT's format."""
    tensors: dict[str, Any] = {}
    for name, weight in load_file(model / "model.safetensors").items():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and module.endswith(tuple(targets)) and ".experts." not in module:
            key, (rows, columns) = f"base_model.model.{module}", weight.shape
            down = _normal(f"{rank}/{alpha}/A/{name}", rank, columns) * columns**-0.5
            up = _normal(f"{rank}/{alpha}/B/{name}", rows, rank) * rank**0.5 / alpha / 2
            pair = {"lora_A.weight": down, "lora_B.weight": up}
            if module.endswith("embed_tokens"):
                pair = {"lora_embedding_A": up.T, "lora_embedding_B": down.T * columns**0.5}
            tensors |= {f"{key}.{n}": t.to(weight.dtype).contiguous() for n, t in pair.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def make_merged(folder: Path, model: Path, adapter: Path) -> None:
    """The model with the adapter added into its weights, in float32, for the reference."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    low_rank = load_file(adapter / "adapter_model.safetensors")
    weights = {name: t.float() for name, t in load_file(model / "model.safetensors").items()}
    for name, down in low_rank.items():
        module, _, kind = name.removeprefix("base_model.model.").partition(".lora_")
        if kind in ("A.weight", "embedding_A"):
            change = low_rank[name.replace("_A", "_B")].float() @ down.float()
            change = change.T if kind == "embedding_A" else change
            weights[f"{module}.weight"] += change * config["lora_alpha"] / config["r"]
    shutil.copy(model / "config.json", folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _normal(name: str, *shape: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
