"""Turns a random model into a quantized checkpoint, in a format that an engine loads.

Each scale is a power of two and each block reaches its format's largest value. So the values are
exact in bfloat16, and whoever quantizes them again gets this checkpoint to the bit.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from vhil.child.families import FP8_BLOCK, UNQUANTIZED

_LINEAR = re.compile(r"\blayers\.\d+\..*\.((?!weights_)\w*proj\w*|w[123k]|wq_b)\.weight")
_AS_VERL_ASKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
}


@dataclass(frozen=True)
class _Format:
    dtype: Any
    largest: int
    rows: int
    columns: int | None
    """Of a block that shares one scale. None is a whole row."""
    modelslim: str | None = None


_FORMATS = {
    "block_fp8": _Format(torch.float8_e4m3fn, 448, FP8_BLOCK, FP8_BLOCK),
    "w8a8": _Format(torch.int8, 127, 1, None, "W8A8_DYNAMIC"),
    "mxfp8": _Format(torch.float8_e4m3fn, 448, 1, 32, "W8A8_MXFP8"),
}


def quantize(folder: Path, name: str, seed: int, stated: dict[str, Any] | None = None) -> None:
    """`stated` is the `quantization_config` of the model that this one was cut from."""
    form, exact = _FORMATS[name], folder / UNQUANTIZED
    shutil.copytree(folder, exact, ignore=shutil.ignore_patterns("*.safetensors", UNQUANTIZED))
    stated = stated or _AS_VERL_ASKS
    left_out = stated.get("ignored_layers") or stated.get("modules_to_not_convert") or ()
    tensors, stored, kinds = load_file(folder / "model.safetensors"), {}, {}
    for key, tensor in tensors.items():
        stored[key], kinds[key] = tensor, "FLOAT"
        if tensor.ndim == 2 and _LINEAR.search(key) and not any(f"{m}." in key for m in left_out):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{key}".encode()))
            stored[key], scales, values = _quantized(tensor, form, generator)
            tensors[key] = values.to(tensor.dtype)
            beside = {key + end: each for end, each in _scales(name, scales, tensor.dtype).items()}
            stored |= beside
            kinds |= dict.fromkeys([key, *beside], str(form.modelslim))
    save_file(tensors, exact / "model.safetensors", metadata={"format": "pt"})
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    if form.modelslim:
        (folder / "quant_model_description.json").write_text(json.dumps(kinds))
        return
    routers = [key.removesuffix(".weight") for key in kinds if key.endswith("mlp.gate.weight")]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = stated if left_out else stated | {"ignored_layers": routers}
    (folder / "config.json").write_text(json.dumps(config))


def _quantized(weight: Any, form: _Format, generator: Any) -> tuple[Any, Any, Any]:
    """The stored values, a scale for each block, and what the two stand for."""
    height, width = weight.shape
    rows, columns = form.rows, form.columns or width
    padded = torch.nn.functional.pad(weight.float(), (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)
    peaks, places = blocks.abs().max(dim=2, keepdim=True)
    exponents = (peaks / form.largest).log2().ceil()
    if rows > 1:  # Large blocks would all have one scale, and a stale one would do no harm.
        exponents += torch.randint(3, exponents.shape, generator=generator)
    steps = (blocks / exponents.exp2()).scatter(2, places, float(form.largest))
    steps = (steps if form.dtype.is_floating_point else steps.round()).to(form.dtype).float()

    def whole(parts: Any) -> Any:
        laid_out = parts.unflatten(2, (rows, columns)).transpose(1, 2).reshape(padded.shape)
        return laid_out[:height, :width].contiguous()

    return whole(steps).to(form.dtype), exponents[..., 0].exp2(), whole(steps * exponents.exp2())


def _scales(name: str, scales: Any, dtype: Any) -> dict[str, Any]:
    """By what follows the weight's name."""
    if name == "w8a8":
        return {"_scale": scales.to(dtype), "_offset": torch.zeros_like(scales, dtype=dtype)}
    if name == "mxfp8":  # Only the exponent is kept, with float32's bias.
        return {"_scale": (scales.log2() + 127).to(torch.uint8)}
    return {"_scale_inv": scales}


def round_activations(model: Any) -> None:
    """Quantized kernels take their inputs in 8 bits, which is most of such an engine's noise."""

    def to_8_bits(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        scale = inputs[0].abs().amax(dim=-1, keepdim=True).float().clamp(min=1e-12) / 448
        rounded = (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale
        return rounded.to(inputs[0].dtype), *inputs[1:]

    for name, module in model.named_modules():
        if _LINEAR.search(f"{name}.weight") or name.endswith(".experts"):
            module.register_forward_pre_hook(to_8_bits)
