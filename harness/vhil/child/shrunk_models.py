"""A tiny random model of any architecture that transformers has."""

import copy
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from vhil.child import shrinking
from vhil.child.model_outline import decoder_layers
from vhil.child.shrinking import Table
from vhil.child.tiny_models import save_random_model, without_weights
from vhil.child.tiny_tokenizer import EOS_ID, PAD_ID, VOCABULARY, save_tokenizer
from vhil.core.attach import missing
from vhil.core.errors import UsageError

# As small as a trained model's, so that the first norm's epsilon matters.
EMBEDDING_SIZE = 0.02
_MOST_LAYERS = 12
_MOST_PARAMETERS = 200_000_000
_SPARE_TOKENS = 64


def make_shrunk(model_type: str, settings: Table, seed: int, dtype: str, folder: Path) -> None:
    if model_type not in CONFIG_MAPPING:
        raise missing(f"{model_type} model in transformers")
    try:
        table = AutoConfig.for_model(model_type, **copy.deepcopy(settings)).to_dict()
        config = shrunk(with_tiny_vocabulary(table))
        if (count := without_weights(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
        save_random_model(config, seed, dtype, folder, embedding=EMBEDDING_SIZE)
    except OSError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UsageError(f"{model_type} could not be shrunk: {reason[:400]}") from error
    save_tokenizer(folder)


def with_tiny_vocabulary(table: Table) -> Table:
    tokens = {"bos_token_id": PAD_ID, "pad_token_id": PAD_ID, "eos_token_id": EOS_ID}
    return shrinking.with_vocabulary(table, VOCABULARY + _SPARE_TOKENS, tokens, VOCABULARY)


def shrunk(table: Table, keep_context: bool = False) -> Any:
    """Keeps the first layers, up to the last that is of a new kind. Any rule by which vLLM or
    transformers tells a layer's kind from its number then still holds."""
    table = shrinking.narrowed(table, keep_context)
    table = shrinking.with_layers(table, min(shrinking.layer_count(table), _MOST_LAYERS))
    layers, _ = decoder_layers(without_weights(config_of(table)))
    lists = shrinking.per_layer(table).values()
    kinds = [(_shapes(layer), [each[i] for each in lists]) for i, layer in enumerate(layers)]
    needed = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    return config_of(
        shrinking.with_layers(table, needed * shrinking.layer_count(table) // len(kinds))
    )


def config_of(table: Table) -> Any:
    table = copy.deepcopy(table)
    for part in table.values():
        # Some nested configurations refuse these, though they wrote them.
        for name in ("_name_or_path", "output_attentions") if isinstance(part, dict) else ():
            part.pop(name, None)
    return CONFIG_MAPPING[table["model_type"]].from_dict(table)


def _shapes(layer: Any) -> list[tuple[str, Any]]:
    return [(name, tensor.shape) for name, tensor in layer.named_parameters()]
