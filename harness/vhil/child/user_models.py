"""Models that a profile names: on a hub, in a folder, or as a config cut to a few layers."""

import errno
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from vhil.child.quantizing import quantize
from vhil.child.shrinking import has_encoder, with_layers
from vhil.child.shrunk_models import EMBEDDING_SIZE, config_of, shrunk, with_tiny_vocabulary
from vhil.child.tiny_models import save_random_model
from vhil.child.tiny_tokenizer import save_tokenizer
from vhil.core.errors import MachineFault, UsageError

_BESIDE_WEIGHTS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
_WEIGHTS = "*.safetensors"
# The hub's statuses that another try, or another machine, would meet again.
_REFUSALS = (400, 401, 403, 404, 410, 451)


def download(name: str, with_weights: bool) -> Path:
    patterns = [*_BESIDE_WEIGHTS, *[_WEIGHTS] * with_weights]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"the hub has no model {name!r} open to this user. Check the profile, or set HF_TOKEN."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
            raise UsageError(
                f"cannot write the hub's cache: {error}. Set HF_HOME to another folder."
            ) from error
        # Whatever the hub answered, the library may report only that nothing is in the cache.
        wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        cause = wrapped or error
        reason = f"{type(cause).__name__}: {cause}".strip().partition("\n")[0].rstrip(".")
        if isinstance(cause, errors.HfHubHTTPError) and cause.response is not None:
            status = cause.response.status_code
            reason = f"HTTP {status} {cause.server_message or ''}".rstrip(". ")
            if status in _REFUSALS:
                raise UsageError(
                    f"the hub refused {name!r}: {reason}. Set HF_TOKEN to a valid token that may "
                    "read it, or name another model in the profile."
                ) from error
        raise MachineFault(
            f"cannot fetch {name} from the model hub: {reason}. "
            'If this runner has no hub, say so in its profile: without = ["hub"].'
        ) from error


@contextmanager
def _blaming(source: Path) -> Iterator[None]:
    """Neither vLLM nor verl runs inside this, so what fails is the model or its files."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        kind = MachineFault if "No space left" in reason else UsageError
        raise kind(f"cannot use the model in {source}: {reason} Check the profile.") from error


def check(source: Path, trust_remote_code: bool) -> None:
    with _blaming(source):
        AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        for shard in source.glob(_WEIGHTS):
            safe_open(shard, "pt")


def cut(
    source: Path, layers: int | None, seed: int, dtype: str, in_fp8: bool, folder: Path
) -> None:
    """The source's architecture with random weights: with that many layers, or else shrunk."""
    with _blaming(source):
        stated = _cut(source, layers, seed, dtype, folder)
        if in_fp8:
            quantize(folder, "block_fp8", seed, stated)


def perturb(source: Path, seed: int, folder: Path) -> None:
    """The source with every tensor moved, as if by training."""
    with _blaming(source):
        _perturb(source, seed, folder)


def _cut(source: Path, layers: int | None, seed: int, dtype: str, folder: Path) -> Any:
    """Returns the source's `quantization_config`, which this model is still without."""
    table = AutoConfig.from_pretrained(source, trust_remote_code=False).to_dict()
    stated = table.pop("quantization_config", None)
    if layers or has_encoder(table):  # An encoder's processor is tied to the tokenizer.
        _copy_beside_weights(source, folder)
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    else:
        table = with_tiny_vocabulary(table)
        save_tokenizer(folder)
    if layers:
        config = config_of(with_layers(table, layers, keep_last=True))
    else:
        # vLLM picks LongRoPE's factors by the engine's context, and transformers by the sequence.
        config = shrunk(table, keep_context="long_factor" in str(table))
    save_random_model(config, seed, dtype, folder, embedding=1.0 if layers else EMBEDDING_SIZE)
    return stated


def _perturb(source: Path, seed: int, folder: Path) -> None:
    _copy_beside_weights(source, folder)
    for shard in source.glob(_WEIGHTS):
        tensors = load_file(shard)
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
                size = float(tensor.float().square().mean().sqrt()) or 1.0
                noise = torch.randn(tensor.shape, generator=generator) * size / 5
                tensors[name] = (tensor.float() + noise).to(tensor.dtype)
        save_file(tensors, folder / shard.name, metadata={"format": "pt"})


def _copy_beside_weights(source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for pattern in _BESIDE_WEIGHTS:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
