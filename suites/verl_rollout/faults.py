"""Faults in verl's own path. Those with a number are real bugs, named by the fix."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vhil.workload import fault, replacing, witness

_SYNC = "test_sync.py::test_engine_follows_the_trainer"
_LAUNCH = "test_launch.py::test_settings_arrive"
_TOOLS = "test_agent_loop.py::test_with_tools[qwen]"
_TRAINER = "test_trainer.py::test_numbers_match"
_ROLLOUT = "verl.workers.rollout"
_SERVER = f"{_ROLLOUT}.vllm_rollout.vllm_async_server"
_WORKER = f"{_ROLLOUT}.vllm_rollout.utils:vLLMColocateWorkerExtension"
_RECEIVER = f"{_ROLLOUT}.vllm_rollout.bucketed_weight_transfer:BucketedWeightReceiver"
_ENGINE = "verl.workers.engine.fsdp.transformer_impl"
_ALGORITHMS = "verl.trainer.ppo.core_algos"


def _on_launch(change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    @replacing(f"{_SERVER}:build_cli_args_from_config")
    def flags(original: Any, arguments: dict[str, Any]) -> Any:
        if (changed := change(arguments)) != arguments:
            witness()
        return original(changed)


@fault("V1", f"{_SYNC}[shared-experts-fsdp2]", "after step 1|experts")
def packed_experts_sent_whole() -> None:
    """verl#6896: a layer's experts are sent as the two tensors that transformers keeps."""

    @replacing(f"{_ENGINE}:unfuse_moe_params")
    def unfuse(original: Any, weights: Any, *args: Any) -> Any:
        witness()
        return weights


def _not_cloned_once(tensor: Any) -> Any:
    """verl clones it again once the last bucket has come, which is too late."""
    del tensor.clone
    return tensor


@fault("V2", f"{_SYNC}[adapter-fsdp2]", "after step 1")
def adapter_left_in_its_bucket() -> None:
    """verl#6688: an adapter's tensors stay views of a bucket, which the next one overwrites."""

    @replacing(f"{_RECEIVER}.receive_weights")
    def receive(original: Any, receiver: Any, on_bucket_received: Any) -> None:
        def keep_views(weights: Any, *args: Any) -> None:
            for tensor in (tensor for name, tensor in weights if "lora_" in name):
                witness()
                tensor.clone = partial(_not_cloned_once, tensor)
            on_bucket_received(weights, *args)

        original(receiver, keep_views)


@fault("V2", f"{_SYNC}[adapter-fsdp2]", "IndexError|after step 1")
def adapter_names_fused() -> None:
    """verl#7453: an adapter's names go through the mapper that fuses q, k and v."""

    @replacing("vllm.model_executor.models.utils:WeightsMapper.get_unstacked_mapper")
    def unstacked(original: Any, mapper: Any) -> Any:
        witness()
        return mapper


@fault("V2", f"{_SYNC}[adapter-fsdp2]", "after step 2")
def old_adapter_kept() -> None:
    """The last step's adapter is not removed, so vLLM ignores the new one."""

    @replacing("vllm.v1.worker.gpu_worker:Worker.remove_lora")
    def remove(original: Any, *args: Any) -> bool:
        witness()
        return True


@fault("V3", f"{_LAUNCH}[dp2]", "data_parallel_size=1")
def data_parallel_needs_expert_parallel() -> None:
    """verl#5609: the data-parallel size is passed on only beside expert parallelism."""
    _on_launch(
        lambda arguments: {
            name: value
            for name, value in arguments.items()
            if arguments["enable_expert_parallel"] or "data_parallel" not in name
        }
    )


@fault("V3", f"{_LAUNCH}[replicas3]", "the replicas have")
def replicas_share_a_seed() -> None:
    """verl#5179: every replica is launched with the same seed."""
    _on_launch(lambda arguments: arguments | {"seed": 42})


@fault("V3", f"{_LAUNCH}[replicas3]", "ignore_eos is True")
def ignore_eos_not_passed_on() -> None:
    """verl#6630: the rollout's `ignore_eos` never reaches a request."""

    @replacing(f"{_SERVER}:SamplingParams")
    def sampling(original: Any, **fields: Any) -> Any:
        if fields.pop("ignore_eos", False):
            witness()
        return original(**fields)


@fault("V3", "test_live_rollout.py::test_rollouts_are_the_policys", "tokenizer lacks|log_probs")
def spare_tokens_sampled() -> None:
    """The workers are not kept from sampling the tokens that only pad the vocabulary."""

    @replacing(f"{_WORKER}.monkey_patch_model")
    def patch(original: Any, *args: Any, **kwargs: Any) -> None:
        witness()


@fault("V4", "test_agent_loop.py::test_single_turn", "budget")
def resumed_rollout_gets_a_new_budget() -> None:
    """verl#7207: a rollout that was aborted may take all of `response_length` again."""

    @replacing(f"{_ROLLOUT}.llm_server:FullyAsyncLLMServerClient._configured_response_length")
    def length(original: Any, client: Any) -> None:
        witness()


@fault("V4", _TOOLS, r"tokens: after '<\|im_end\|>'")
def newline_lost_between_turns() -> None:
    """verl#6921: what the template has after the end-of-turn token is left out."""

    @replacing("verl.utils.tokenizer.continuous_token:QwenContinuousTokenBuilder.__init__")
    def initialize(original: Any, builder: Any, *args: Any, **kwargs: Any) -> None:
        original(builder, *args, **kwargs)
        witness()
        builder._im_end_id = None


@fault("V4", _TOOLS, "routed experts")
def tool_loop_drops_routed_experts() -> None:
    """verl#5368: the tool loop's output has none of the experts that the server gave."""

    @replacing("verl.experimental.agent_loop.tool_agent_loop:AgentLoopOutput")
    def output(original: Any, **fields: Any) -> Any:
        if fields.pop("routed_experts", None) is not None:
            witness()
        return original(**fields)


@fault("V5", f"{_TRAINER}[bfloat16-padded]", "log_probs is off", size=0.1)
def trainer_temperature_off(size: float) -> None:
    """The trainer scores tokens at another temperature than they were sampled at."""

    @replacing(f"{_ENGINE}:_scale_logits_by_temperature")
    def scale(original: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        return original(*args, **kwargs) * (1 + size)


@fault("V5", f"{_TRAINER}[float32-packed-by-tokens-2-ranks]", "is off")
def loss_averaged_by_micro_batch() -> None:
    """Each micro-batch divides by its own number of tokens."""

    @replacing(f"{_ALGORITHMS}:agg_loss")
    def aggregate(original: Any, **arguments: Any) -> Any:
        witness()
        return original(**arguments | {"batch_num_tokens": arguments["loss_mask"].sum() + 1e-8})


@fault("V5", "test_algorithms.py::test_advantages[gae]", "differs from its definition")
def advantages_run_through_tool_turns() -> None:
    """GAE takes a tool's tokens for steps of the policy."""

    @replacing(f"{_ALGORITHMS}:compute_gae_advantage_return")
    def gae(original: Any, response_mask: Any, **arguments: Any) -> Any:
        witness()
        up_to_the_last = response_mask.flip(1).cummax(1).values.flip(1)
        return original(response_mask=up_to_the_last, **arguments)
