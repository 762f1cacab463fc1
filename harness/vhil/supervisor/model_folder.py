"""Reads a model's folder, and names the file that it lacks."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vhil.child.shrinking import has_encoder, language_model
from vhil.core.errors import UsageError
from vhil.core.reading import open_input, read_within
from vhil.profiles.schema import ModelSource

_MOST_MEGABYTES = 64
_INDEX = "model.safetensors.index.json"
_TOKENIZERS = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt")
_WITHOUT_A_TOKENIZER = {"tokenizer", "skip_tokenizer_init"}


def read_config(folder: Path) -> dict[str, Any]:
    """With the language model's own keys on top, where the model has other parts too."""
    config = _read_table(folder, "config.json")
    if not isinstance(config.get("text_config") or {}, dict):
        raise UsageError(f"text_config in {folder}/config.json is not a JSON object. Correct it.")
    own = {name: config.get(name) for name in ("architectures", "model_type")}
    return {**config, **language_model(config), **own}


def require_files(folder: Path, source: ModelSource, engine: Mapping[str, Any]) -> None:
    """`engine` has the profile's arguments, with which vLLM may do without some files."""
    if lacking := list(_lacking(folder, source, engine)):
        more = f" (and {len(lacking) - 5} more)" * (len(lacking) > 5)
        model, fix = (
            (f"{source.hub} on the hub", "Name another model in the profile.")
            if source.hub
            else (
                f"the model folder {folder}",
                "Copy the whole model there, or check the profile.",
            )
        )
        raise UsageError(f"{model} has no {' and no '.join(lacking[:5])}{more}. {fix}")


def _lacking(folder: Path, source: ModelSource, engine: Mapping[str, Any]) -> Iterator[str]:
    def has(*patterns: str) -> bool:
        return any(file.is_file() for pattern in patterns for file in folder.glob(pattern))

    config, with_weights = read_config(folder), not source.is_random
    if with_weights and has(_INDEX):
        shards = _read_table(folder, _INDEX).get("weight_map")
        names = map(str, shards.values()) if isinstance(shards, dict) else ()
        yield from sorted(name for name in set(names) if not (folder / name).is_file())
    elif with_weights and not has("*.safetensors"):
        yield "*.safetensors"
    elif with_weights and has("model-*-of-*.safetensors"):
        yield _INDEX
    if engine.keys() & _WITHOUT_A_TOKENIZER or (source.shrink and not has_encoder(config)):
        return
    if not has(*_TOKENIZERS):
        yield "tokenizer.json"
    elif has("vocab.json") and not has("merges.txt", "tokenizer.json", "*.model"):
        yield "merges.txt"
    needs_processor = has_encoder(config) and not engine.get("language_model_only")
    if needs_processor and not has("preprocessor_config.json", "processor_config.json"):
        yield "preprocessor_config.json"


def _read_table(folder: Path, name: str) -> dict[str, Any]:
    path = folder / name
    try:
        with open_input(path) as stream:
            return {**json.loads(read_within(stream, str(path), _MOST_MEGABYTES, seconds=5))}
    except (FileNotFoundError, NotADirectoryError):
        problem = f"the model folder {folder} has no {name}"
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}"
    except (ValueError, TypeError, RecursionError):
        problem = f"{path} is not a JSON object"
    raise UsageError(f"{problem}. Check the profile.")
