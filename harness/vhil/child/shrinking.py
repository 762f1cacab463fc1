"""Makes a model's configuration small, by what its keys are called, whatever the family.

What sets a model apart stays: the size of a head, the kinds of layer, RoPE's type and the routing.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

Table = dict[str, Any]

# Not twice an expert's width, since verl tells fused layouts apart by their shapes.
_HIDDEN = 384
_WIDEST_HIDDEN = 2048
_SMALLEST_HEAD = 64
_MAMBA_HEAD = 64
_LONGEST_CONTEXT = 4096
# Shorter than the prompt that modules are compared on, so that positions past it are seen.
_UNSCALED_CONTEXT = 192
_SHORTEST_SCALED_CONTEXT = 768

_HIDDEN_KEYS = ("hidden_size", "d_model", "n_embd", "embed_dim")
_LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "num_query_groups")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_MLP_WIDTH = re.compile(r"intermediate_size|(ffn?_dim|ffn_hidden_size|n_inner|expert_hidden_dim)$")
_LAYER_INDEXES = re.compile(r"(moe|only)_layers$|_(idxs|ids|indexes)$")
_AT_MOST = {
    r"sliding_window(_size)?": 80,
    r"attention_chunk_size": 128,  # A whole number of cache blocks.
    r"floor_scale|(mamba_)?chunk_size|(mamba_d|ssm)_state(_size)?|state_size": 64,
    r"[qo]_lora_rank": 512,
    r"num_experts_per_tok|moe_top_?k|moe_k|top_k_experts|n_group|zero_expert_num": 4,
    r"topk_group|(mamba_)?n_?groups|num_kv_shared_layers|num_layers_per_stack": 2,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|max_window_layers": 1,
}


def language_model(config: Table) -> Table:
    """The table that describes the decoder, which may be nested."""
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(name), dict):
            return language_model(config[name])
    return config


def has_encoder(config: Table) -> bool:
    return any(table.get("vision_config") or table.get("audio_config") for table in _tables(config))


def layer_count(config: Table) -> int:
    table = language_model(config)
    return _first(table, _LAYER_KEYS) or len(table.get("layers_block_type") or ())


def per_layer(config: Table) -> dict[str, list[Any]]:
    """The lists that have an entry for each layer."""
    count = layer_count(config)
    return {
        name: value
        for name, value in language_model(config).items()
        if isinstance(value, list) and len(value) == count and not _is_other_list(name)
    }


def with_layers(config: Table, count: int, keep_last: bool = False) -> Table:
    """The first `count` layers. With `keep_last`, the last is of the kind that came last before."""
    config = copy.deepcopy(config)
    table, before = language_model(config), layer_count(config)
    for name, values in per_layer(config).items():
        values = values * math.ceil(count / before)
        table[name] = values[: count - 1] + values[-1:] if keep_last else values[:count]
    for name, value in table.items():
        if name in _LAYER_KEYS and type(value) is int:
            table[name] = max(1, value * count // before)
        elif isinstance(value, list) and _LAYER_INDEXES.search(name) and "token" not in name:
            table[name] = [index for index in value if index < count]
    # The last layer stays an MoE layer in a model that starts with dense ones.
    for name in (
        *("first_k_dense_replace", "num_dense_layers", "num_kv_shared_layers"),
        *("moe_layer_start_index", "moe_layer_end_index"),
    ):
        if type(table.get(name)) is int:
            table[name] = min(table[name], count - 1)
    return config


def narrowed(config: Table, keep_context: bool = False) -> Table:
    """As deep as before. An encoder beside the decoder keeps two blocks."""
    config = copy.deepcopy(config)
    decoder = language_model(config)
    _narrow(decoder)
    if not keep_context:
        _shorten_context(decoder)
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, dict):
            if part is decoder or language_model(part) is decoder:
                continue
            if _first(part, _LAYER_KEYS):
                _narrow_encoder(part, _first(decoder, _HIDDEN_KEYS))
            else:  # More of the decoder's own settings.
                _replace(part, _HIDDEN_KEYS, _first(decoder, _HIDDEN_KEYS))
                _replace(part, ("kv_n_heads",), _first(decoder, _KV_HEAD_KEYS))
                _narrow_mlp(part)
    return config


def with_vocabulary(config: Table, size: int, named: dict[str, int], first_free: int) -> Table:
    """Special tokens that are not `named` are numbered from `first_free`, by their keys' order."""
    config = copy.deepcopy(config)
    special = re.compile(r"_token_(id|index)$")
    keys = {name for table in _tables(config) for name in table if special.search(name)}
    ids = {name: first_free + i for i, name in enumerate(sorted(keys - named.keys()))} | named
    for table in _tables(config):
        for name in table:
            if name.startswith("vocab_size"):
                table[name] = size
            elif name in ids:
                table[name] = ids[name]
    return config


def _narrow(table: Table) -> None:
    before = _first(table, _HIDDEN_KEYS)
    is_mamba = "state_size" in table and "num_attention_heads" not in table
    hidden = _HIDDEN if is_mamba else _narrow_attention(table, before)
    expansion = table.get("expand") or table.get("mamba_expand")
    # Some models in vLLM take the classic ratio for granted.
    classic = [name for name in table if _MLP_WIDTH.search(name) and table[name] == 4 * before]
    _narrow_mlp(table)
    _replace(table, tuple(classic) * (not _first(table, _EXPERT_KEYS)), 4 * hidden)
    _replace(table, _HIDDEN_KEYS, hidden)
    for name, value in table.items():
        if name.endswith(("_proj_dim", "_hidden_size", "conv_dim", "block_dim")) and value in (
            before,
            2 * before,
        ):
            table[name] = value * hidden // before
    if expansion:
        inner = expansion * hidden
        _replace(table, ("mamba_d_ssm", *("intermediate_size",) * is_mamba), inner)
        sizes = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", *("head_dim",) * is_mamba)
        heads = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", *("num_heads",) * is_mamba)
        _replace(table, sizes, _MAMBA_HEAD)
        _replace(table, heads, inner // _MAMBA_HEAD)
    if keys := table.get("linear_num_key_heads"):
        table["linear_num_value_heads"] = 2 * table["linear_num_value_heads"] // keys
        table["linear_num_key_heads"] = 2


def _narrow_attention(table: Table, hidden: int) -> int:
    """Returns the hidden size that goes with the new heads."""
    if not (before := _first(table, _HEAD_KEYS)):
        return _HIDDEN
    kv_before = _first(table, _KV_HEAD_KEYS) or before
    size = table.get("head_dim") or hidden // before
    # Many models take the size of a head from the hidden size, whatever `head_dim` says.
    derived = not table.get("head_dim") or size * before == hidden
    if table.get("kv_lora_rank") or table.get("o_lora_rank"):
        # The kernels for latent attention take 32, 64 or 128 heads.
        derived, heads = False, min(before, 32)
        kv_heads = min(kv_before, heads)
    else:
        if derived and size < _SMALLEST_HEAD:
            _replace(table, ("head_dim",), size := _SMALLEST_HEAD)
        fewest = 2 * math.ceil(_HIDDEN / size / 2) if derived else 2
        kv_heads = fewest if kv_before == before else min(kv_before, 2)
        largest_group = min(8, _WIDEST_HIDDEN // size // kv_heads) if derived else 8
        heads = kv_heads * min(before // kv_before, largest_group)
    _replace(table, _HEAD_KEYS, heads)
    _replace(table, _KV_HEAD_KEYS, kv_heads)
    if counts := table.get("num_attention_heads_per_layer"):
        table["num_attention_heads_per_layer"] = [heads + kv_heads * (n != before) for n in counts]
    return heads * size if derived else _HIDDEN


def _narrow_mlp(table: Table) -> None:
    routed = _first(table, _EXPERT_KEYS) > 1
    has_own_width = any(table.get(f"{part}_intermediate_size") for part in ("moe", "expert"))
    for name, value in table.items():
        if _MLP_WIDTH.search(name) and value and type(value) in (int, list):
            of_an_expert = re.match("moe_|expert_", name) or (routed and not has_own_width)
            width = 128 if of_an_expert and "shared" not in name else 256
            table[name] = [width] * len(value) if isinstance(value, list) else width
        elif name in _EXPERT_KEYS and type(value) is int:
            table[name] = min(value, 16 if (table.get("n_group") or 1) > 1 else 8)
        elif type(value) is int:
            most = (most for pattern, most in _AT_MOST.items() if re.fullmatch(pattern, name))
            table[name] = min(value, next(most, value))


def _narrow_encoder(table: Table, decoder_hidden: int) -> None:
    hidden, heads = _first(table, _HIDDEN_KEYS[::-1]), _first(table, _HEAD_KEYS)
    size = hidden // heads if heads and hidden // heads in (64, 72, 80, 128) else _SMALLEST_HEAD
    # Where there are both, `embed_dim` is the encoder's width and `hidden_size` that of its output.
    outputs = ("out_hidden_size", "text_hidden_size", *("hidden_size",) * ("embed_dim" in table))
    _replace(table, _HIDDEN_KEYS, 2 * size)
    _replace(table, outputs, decoder_hidden)
    _replace(table, _HEAD_KEYS + _KV_HEAD_KEYS, 2)
    _replace(table, _LAYER_KEYS, 2)
    _narrow_mlp(table)
    for name, value in table.items():
        if value and isinstance(value, list) and _LAYER_INDEXES.search(name):
            table[name] = [1]


def _shorten_context(table: Table) -> None:
    """A scaled RoPE keeps its factor, and the ratio of the two lengths."""
    longest, key = _first(table, _CONTEXT_KEYS), "original_max_position_embeddings"
    scaled = [each for each in _tables(table) if each.get(key)]
    if not scaled:
        _replace(table, _CONTEXT_KEYS, min(longest, _LONGEST_CONTEXT))
        return
    ratio = max(1, longest / scaled[0][key])
    unscaled = max(_UNSCALED_CONTEXT, math.ceil(_SHORTEST_SCALED_CONTEXT / ratio))
    for each in scaled:
        each[key] = unscaled
    _replace(table, _CONTEXT_KEYS, round(unscaled * ratio))


def _is_other_list(name: str) -> bool:
    """One that has as many entries as there are layers only by chance."""
    others = r"token|architectures|section|multipliers|limit|^mtp_|_factor$"
    return bool(_LAYER_INDEXES.search(name) or re.search(others, name))


def _tables(table: Table) -> Iterator[Table]:
    yield table
    for name, value in table.items():
        if isinstance(value, dict) and name != "id2label":
            yield from _tables(value)


def _first(table: Table, names: tuple[str, ...]) -> int:
    return next((table[name] for name in names if type(table.get(name)) is int), 0)


def _replace(table: Table, names: tuple[str, ...], value: int) -> None:
    table.update({name: value for name in names if type(table.get(name)) is int})
