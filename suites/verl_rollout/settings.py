"""Each of verl's rollout settings: where it must arrive, or why there is no rule for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Fields = dict[str, Any]
SECTIONS = ("val_kwargs", "multi_turn", "agent", "checkpoint_engine")
"""Those whose settings are listed one by one."""


@dataclass(frozen=True)
class Layout:
    tensor_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    replicas: int = 1
    nodes: int = 1
    """Of one replica."""

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.data_parallel

    @property
    def devices(self) -> int:
        return self.ranks * self.replicas

    @property
    def settings(self) -> Fields:
        return {
            "rollout.tensor_model_parallel_size": self.tensor_parallel,
            "rollout.data_parallel_size": self.data_parallel,
            "rollout.expert_parallel_size": self.ranks if self.expert_parallel else 1,
            "trainer.n_gpus_per_node": self.ranks // self.nodes if self.nodes > 1 else self.devices,
        }


@dataclass
class Arrived:
    engines: list[tuple[int, int, Fields]]
    """Each server's replica, node and engine arguments."""
    training: list[list[Fields]] = field(default_factory=list)
    """For each way of collecting, the fields of each request's `SamplingParams`."""
    validation: list[list[Fields]] = field(default_factory=list)
    prompts: int = 0


@dataclass(frozen=True)
class Rule:
    values: list[Any]
    where: str
    """`engine`, `training` or `validation`."""
    name: str = ""
    """There, if it is another."""
    expected: Callable[[Any], Any] = lambda value: value


def _engine(*values: Any, name: str = "") -> Rule:
    return Rule([*values], "engine", name)


RULES = {
    "dtype": _engine("float16", "bfloat16", "float32"),
    "gpu_memory_utilization": _engine(0.35, 0.8),
    "enforce_eager": _engine(True, False),
    "cudagraph_capture_sizes": _engine([1, 3, 8], None, [16]),
    "max_num_batched_tokens": _engine(1111, 4444),
    "max_model_len": _engine(999, 555),
    "max_num_seqs": _engine(33, 5),
    "enable_chunked_prefill": _engine(True, True, False),
    "enable_prefix_caching": _engine(False, True),
    "enable_sleep_mode": _engine(True, False, False),
    "logprobs_mode": _engine("raw_logprobs", "processed_logprobs"),
    "scheduling_policy": _engine("priority", "fcfs"),
    "load_format": _engine("safetensors", "dummy", "auto"),
    "disable_log_stats": _engine(False, True, True),
    "enable_rollout_routing_replay": _engine(False, True, name="enable_return_routed_experts"),
    "limit_images": Rule(
        [3, None], "engine", "limit_mm_per_prompt", lambda n: {"image": n} if n else {}
    ),
    # vLLM would turn the last of these on, unless it is told not to.
    "engine_kwargs.vllm.block_size": _engine(32, 64, name="block_size"),
    "engine_kwargs.vllm.disable_cascade_attn": _engine(False, True, name="disable_cascade_attn"),
    "engine_kwargs.vllm.async_scheduling": _engine(True, False, name="async_scheduling"),
    "temperature": Rule([0.7, 1.3], "training"),
    "top_k": Rule([9, 40, 2], "training"),
    "top_p": Rule([0.9, 0.5], "training"),
    "ignore_eos": Rule([True, False], "training"),
    "calculate_log_probs": Rule(
        [True, False], "training", "logprobs", lambda on: 0 if on else None
    ),
    "response_length": Rule([21, 77], "training", "max_tokens"),
    "val_kwargs.temperature": Rule([0.4, 0.9], "validation", "temperature"),
    "val_kwargs.top_k": Rule([5, 17], "validation", "top_k"),
    "val_kwargs.top_p": Rule([0.6, 0.95], "validation", "top_p"),
}
# Each has a test of its own, so that a known issue for it hides no other.
APART = {"repetition_penalty": Rule([1.2], "training")}
# These have rules further down.
_OTHERS: dict[str, list[Any]] = {
    "seed": [42, 0, 1234],
    "full_determinism": [False, False, True],
    "n": [2, 3],
    "val_kwargs.n": [3, 1],
    "prompt_length": [64],
}
_EXTENSION = "verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension"
_LORA = [
    {},
    {"model.lora_rank": 12},
    {"model.lora.rank": 64},
    {"model.lora_rank": 8, "model.lora.merge": True},
]
HELD_ELSEWHERE = (
    *("tensor_model_parallel_size", "data_parallel_size", "expert_parallel_size"),
    *("n_gpus_per_node", "engine_kwargs", "name", "free_cache_engine", "layered_summon"),
    *("log_prob_micro_batch_size_per_gpu", "log_prob_use_dynamic_bsz"),
    *("log_prob_max_token_len_per_gpu", "agent.num_workers", "agent.default_agent_loop"),
    *("multi_turn.max_assistant_turns", "multi_turn.max_user_turns", "multi_turn.enable"),
    *("multi_turn.max_parallel_calls", "multi_turn.max_tool_response_length"),
    *("multi_turn.tool_response_truncate_side", "multi_turn.function_tool_path"),
    *("checkpoint_engine.backend", "checkpoint_engine.update_weights_bucket_megabytes"),
    *("checkpoint_engine.custom_backend_module", *_OTHERS),
)
NO_RULE_BECAUSE = {
    "vLLM's path does not read it": (
        *("do_sample", "val_kwargs.do_sample", "over_sample_rate", "multi_stage_wake_up", "mode"),
        *("sglang_engine_mode", "moe_tensor_parallel_size", "layer_name_map", "server", "custom"),
        *("skip_tokenizer_init", "pipeline_model_parallel_size", "log_prob_micro_batch_size"),
        *("multi_turn.use_inference_chat_template", "multi_turn.num_repeat_rollouts"),
        "multi_turn.tokenization_sanity_check_mode",
    ),
    "it needs a Ray cluster": ("nnodes", "standalone_gpu_memory_utilization", "disaggregation"),
    "it only observes": ("trace", "profiler", "prometheus", "moe_load_balance_metrics_interval"),
    "it needs a quantised model or a drafter": (
        *("quantization", "quantization_config_file", "qat", "mtp"),
    ),
    "it names a user's own code": (
        *("router_config_path", "checkpoint_manager_class", "agent.agent_loop_config_path"),
        *("agent.custom_async_server", "multi_turn.tool_config_path"),
        "checkpoint_engine.engine_kwargs",
    ),
    "only `hermes` is tried": ("multi_turn.format",),
}


def chosen(number: int) -> Fields:
    """By their names in `rollout`. Each value comes up within three numbers in a row."""
    values = {name: rule.values for name, rule in RULES.items()} | _OTHERS
    return {name: each[number % len(each)] for name, each in values.items()}


def lora(number: int) -> Fields:
    return _LORA[number % len(_LORA)]


def lost_on_the_way(rules: dict[str, Rule], asked: Fields, arrived: Arrived) -> Iterator[str]:
    places = {
        "engine": [arguments for _, _, arguments in arrived.engines],
        "training": [request for requests in arrived.training for request in requests],
        "validation": [request for requests in arrived.validation for request in requests],
    }
    for setting, rule in rules.items():
        name, expected = rule.name or setting, rule.expected(asked[setting])
        assert places[rule.where], f"nothing reached the {rule.where} side"
        if wrong := [each[name] for each in places[rule.where] if each[name] != expected]:
            holder = "the engine" if rule.where == "engine" else f"a {rule.where} request"
            yield f"{setting} is {asked[setting]}, and {holder} has {name}={wrong[0]}"


def laid_out_wrongly(
    layout: Layout, asked: Fields, lora: Fields, arrived: Arrived
) -> Iterator[str]:
    places = [(replica, node) for replica in range(layout.replicas) for node in range(layout.nodes)]
    if (got := sorted(each[:2] for each in arrived.engines)) != places:
        yield f"the replicas and nodes that were launched are {got}, not {places}"
    for replica, node, arguments in arrived.engines:
        for name, expected in _layout_arguments(layout, node, lora).items():
            if (arguments[name] or False) != expected:
                yield f"replica {replica} has {name}={arguments[name]}, not {expected}"
    seeds = {replica: arguments["seed"] for replica, _, arguments in arrived.engines}
    if seeds[0] != asked["seed"] or len(set(seeds.values())) < len(seeds):
        yield f"seed is {asked['seed']}, and the replicas have {[*seeds.values()]}"
    for name, batches in (("n", arrived.training), ("val_kwargs.n", arrived.validation)):
        for requests in batches:
            if len(requests) != asked[name] * arrived.prompts:
                yield f"{name} is {asked[name]}, and {arrived.prompts} prompts made {len(requests)}"
            if {request["seed"] is not None for request in requests} != {asked["full_determinism"]}:
                yield f"full_determinism is {asked['full_determinism']}, and the seeds say not"
            used = {request["replica"] for request in requests}
            if len(used) < layout.replicas and not asked["full_determinism"]:
                yield f"only {len(used)} of {layout.replicas} replicas got a request"


def _layout_arguments(layout: Layout, node: int, lora: Fields) -> Fields:
    rank = lora.get("model.lora_rank") or lora.get("model.lora.rank")
    is_adapter = bool(rank) and not lora.get("model.lora.merge")
    arguments = {
        "tensor_parallel_size": layout.tensor_parallel,
        "data_parallel_size": layout.data_parallel,
        "enable_expert_parallel": layout.expert_parallel,
        "nnodes": layout.nodes,
        "node_rank": node,
        "enable_lora": is_adapter,
        "worker_extension_cls": _EXTENSION,
    }
    if rank and is_adapter:
        arguments["max_lora_rank"] = 1 << (rank - 1).bit_length()
    if layout.data_parallel > 1:
        arguments["data_parallel_size_local"] = layout.data_parallel // layout.nodes
    return arguments
