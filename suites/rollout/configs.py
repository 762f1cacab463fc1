"""The engines that scenarios run on."""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

FEATURES = (
    *("chunked", "small_cache", "prefix_caching", "lora", "speculation"),
    *("async", "graphs", "tp", "dp", "ep"),
)
# Settings of the scheduler and the output processor that are tried, but not in every pair.
EXTRAS = (
    "priority",
    "stream_interval",
    "partial_prefills",
    "fp64_gumbel",
    "spare_lora_slots",
    "lora_head",
    "stats",
    "eagle",
    "sharded_lora",
    "prompt_embeds",
)
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
CAPABILITY_FOR = {"async": "async_scheduling", "graphs": "graphs", "ep": "expert_parallel"}
# vLLM refuses async scheduling beside its n-gram proposer, which reads tokens on the host.
NEVER_TOGETHER = {"async", "speculation"}

# What must happen on an engine with these features, or it has not tested them.
_EVIDENCE = {
    "logprobs": set(),
    "chunks": {"chunked"},
    "preemptions": {"small_cache"},
    "evictions": {"small_cache", "prefix_caching"},
    "cache_hits": {"prefix_caching"},
    "accepted_drafts": {"speculation"},
    "rejected_drafts": {"speculation"},
}

_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {**_SHAPE, "model_type": "llama", "attention_bias": True},
    "window": {
        **_SHAPE,
        "model_type": "gemma3_text",
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    # Its layers' pages differ in size, so vLLM gives them blocks of different lengths.
    "uneven_window": {
        **_SHAPE,
        "model_type": "gemma4_text",
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 256,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    },
    "moe": {
        **_SHAPE,
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 128,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
}
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
# Each is a rank, an alpha and the modules. Some fill only a part of a fused projection.
ADAPTERS = [
    (8, 16, [*_ATTENTION, *_MLP, "embed_tokens", "lm_head"]),
    (8, 4, ["q_proj", "v_proj", "up_proj"]),
    (4, 2, ["k_proj", "o_proj", "gate_proj", "lm_head"]),
    (2, 2, ["v_proj", "down_proj", "embed_tokens"]),
]
MOST_SEQUENCES = 8
_BLOCKS_A_SEQUENCE = 5


@dataclass(frozen=True)
class Config:
    model: str
    logprobs_mode: str
    features: frozenset[str]
    scenarios: int = 0
    """How many it plays before a merge."""
    block_size: int = 32
    themes: tuple[str, ...] = ()
    """It plays one more of each of these."""

    def __contains__(self, feature: str) -> bool:
        return feature in self.features

    def on(self, capabilities: Collection[str], block_size: int) -> "Config":
        """Without the features that such a target lacks."""
        lacking = {name for name, need in CAPABILITY_FOR.items() if need not in capabilities}
        # Its window's blocks are half as long, and those too must suit the kernels.
        if self.model == "uneven_window" and block_size < 128 and "short_blocks" not in self:
            block_size *= 2
        return replace(self, features=self.features - lacking, block_size=block_size)

    @property
    def devices(self) -> int:
        return (1 + ("tp" in self)) * (1 + ("dp" in self))

    @property
    def has_window(self) -> bool:
        return "sliding_window" in MODELS[self.model]

    @property
    def lockstep(self) -> bool:
        """Data-parallel ranks keep step with each other, so they run freely."""
        return "dp" not in self

    @property
    def length(self) -> int:
        return _BLOCKS_A_SEQUENCE * self.block_size

    @property
    def drafts(self) -> int:
        return (2 if "eagle" in self else 4) * ("speculation" in self)

    @property
    def budget(self) -> int:
        """Tokens a step. With speculation, so few that two requests' drafts take them all."""
        if "chunked" not in self:
            return 2 * self.length
        if "speculation" in self and "eagle" not in self:
            # With LoRA, vLLM wants room for every request's drafts.
            return 5 * MOST_SEQUENCES + 1 if "lora" in self else 9
        return self.block_size * 3 // 4 + 1

    @property
    def longest_chunk(self) -> int:
        return self.budget // (2 if self.features >= {"partial_prefills", "chunked"} else 1)

    @property
    def evidence(self) -> list[str]:
        needed = [what for what, features in _EVIDENCE.items() if self.features >= features]
        drafts_fill_a_step = self.features >= {"chunked", "speculation"} and self.budget < 10
        if self.features >= {"lora", "prefix_caching"} and self.devices == 1:
            needed.append("prefixes_of_another_adapter")
        if "lora" in self and "turnover" in self.themes:
            needed += [f"tokens_of_adapter_{index}" for index in range(len(ADAPTERS))]
        elif "lora" in self:
            needed.append("adapter_tokens")
        if "speculation" in self and "stops" in self.themes:
            needed += ["stop_tokens_behind_drafts", "stop_strings_behind_drafts"]
        if "stats" in self and self.lockstep:
            needed.append("statistics")
        return needed + ["scored_prompts_left_out_of_a_step"] * drafts_fill_a_step

    @property
    def lora_slots(self) -> int:
        return len(ADAPTERS) + 1 if "spare_lora_slots" in self else 2

    @property
    def adapters(self) -> list[tuple[int, int, list[str]]]:
        """Each has only the modules that take an adapter here, which no expert does."""
        fit = _ATTENTION + _MLP * (self.model != "moe")
        fit += ["embed_tokens", "lm_head"] * ("lora_head" in self)
        fitted = [(rank, alpha, [m for m in fit if m in some]) for rank, alpha, some in ADAPTERS]
        return fitted if "lora" in self else []

    def arguments(self) -> dict[str, Any]:
        """vLLM's own, but for graphs and the drafter's folder."""
        groups = 1 + self.has_window * (1 + ("eagle" in self))
        few = groups * (_BLOCKS_A_SEQUENCE + 2) + 1
        # A whole prompt in one step takes twice as many of the blocks that are half as long.
        few += _BLOCKS_A_SEQUENCE * (self.model == "uneven_window" and "chunked" not in self)
        arguments: dict[str, Any] = {
            "tensor_parallel_size": 1 + ("tp" in self),
            "data_parallel_size": 1 + ("dp" in self),
            "enable_expert_parallel": "ep" in self,
            "block_size": self.block_size,
            "num_gpu_blocks_override": few if "small_cache" in self else 400,
            "max_model_len": self.length,
            "max_num_seqs": MOST_SEQUENCES,
            "max_num_batched_tokens": self.budget,
            "enable_chunked_prefill": "chunked" in self,
            "enable_prefix_caching": "prefix_caching" in self,
            "async_scheduling": "async" in self,
            "logprobs_mode": self.logprobs_mode,
            "max_logprobs": -1,
            "disable_log_stats": "stats" not in self,
        }
        if "lora" in self:
            arguments |= {"enable_lora": True, "max_lora_rank": 8}
            arguments |= {"max_loras": self.lora_slots, "max_cpu_loras": self.lora_slots + 1}
            arguments["fully_sharded_loras"] = "sharded_lora" in self
            if "lora_head" not in self:
                mlp = ["gate_up_proj", "down_proj"] * (self.model != "moe")
                arguments["lora_target_modules"] = ["qkv_proj", "o_proj", *mlp]
        if "speculation" in self:
            ngram = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
            method = {"method": "eagle"} if "eagle" in self else ngram
            arguments["speculative_config"] = {**method, "num_speculative_tokens": self.drafts}
        if "prompt_embeds" in self:
            arguments["enable_prompt_embeds"] = True
        if "fp64_gumbel" in self:
            arguments["use_fp64_gumbel"] = True
        if "priority" in self:
            arguments["scheduling_policy"] = "priority"
        if "stream_interval" in self:
            arguments["stream_interval"] = 2
        if self.longest_chunk < self.budget:
            arguments["long_prefill_token_threshold"] = self.longest_chunk
        return arguments


def config(words: str, scenarios: int = 0, themes: str = "") -> Config:
    """A model, a log-probability mode and features."""
    model, mode, *features = words.split()
    return Config(model, mode, frozenset(features), scenarios, themes=tuple(themes.split()))


def random_config(choices: random.Random, devices: int) -> Config:
    features = {name for name in (*FEATURES, *EXTRAS) if choices.random() < 0.5}
    # Several ranks are slow, so they come up less often.
    ranks = [names for names in (set(), {"tp"}, {"dp"}, {"tp", "dp"}) if 2 ** len(names) <= devices]
    features = features - {"tp", "dp"} | choices.choice([set(), set(), *ranks])
    if features >= NEVER_TOGETHER:
        features.remove(choices.choice(sorted(NEVER_TOGETHER)))
    model = choices.choice(sorted(MODELS))
    if model != "moe" or not features & {"tp", "dp"}:
        features.discard("ep")
    if model != "dense" or "lora" not in features:
        features.discard("lora_head")
    if "speculation" not in features or "lora" in features:
        features.discard("eagle")
    return Config(model, choices.choice(LOGPROBS_MODES), frozenset(features))


# Every two features are on together somewhere, and each with each mode.
PREMERGE = {
    "chunks": config(
        "dense raw_logprobs chunked prefix_caching async graphs", 12, "text text turnover prefixes"
    ),
    "adapters": config(
        "dense processed_logprobs small_cache prefix_caching lora async priority fp64_gumbel stats",
        5,
        "turnover seeds prefixes adapters",
    ),
    "drafts": config("dense raw_logprobs speculation chunked prefix_caching graphs stats", 12),
    "window-drafts": config(
        "window processed_logprobs speculation small_cache prefix_caching stats prompt_embeds",
        6,
        "text stops turnover seeds prefixes",
    ),
    "window": config(
        "uneven_window processed_logprobs chunked small_cache prefix_caching "
        "stream_interval partial_prefills",
        5,
        "text turnover turnover prefixes",
    ),
    "eagle": config("dense raw_logprobs speculation eagle chunked prefix_caching", 2, "prefixes"),
    "window-eagle": config(
        "window processed_logprobs speculation eagle small_cache prefix_caching",
        2,
        "prefixes prefixes",
    ),
    "logits": config("dense raw_logits small_cache graphs priority", 3, "text turnover seeds"),
    "tp-raw_logprobs": config(
        "moe raw_logprobs tp ep small_cache lora async spare_lora_slots sharded_lora", 1
    ),
    "tp-processed_logprobs": config(
        "dense processed_logprobs tp graphs lora lora_head", 1, "turnover"
    ),
    "tp-raw_logits": config(
        "dense raw_logits tp chunked prefix_caching lora speculation graphs", 1
    ),
    "tp-processed_logits": config("moe processed_logits tp ep speculation graphs", 1),
    "dp-raw_logprobs": config("dense raw_logprobs dp speculation lora graphs spare_lora_slots", 1),
    "dp-processed_logprobs": config("moe processed_logprobs dp ep chunked prefix_caching", 2),
    "dp-raw_logits": config("moe raw_logits dp ep async", 1),
    "dp-processed_logits": config(
        "dense processed_logits dp chunked small_cache prefix_caching lora async", 1
    ),
    "tp-dp": config("moe raw_logprobs tp dp ep chunked prefix_caching graphs", 1),
}
