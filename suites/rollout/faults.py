"""Faults on a request's way through vLLM. Those with a number are real bugs, put back."""

from typing import Any
from unittest import mock

from vhil.workload import fault, replacing, witness

# Whichever engine's scenarios come upon it: no test is aimed at one of these.
_TRAFFIC = "test_traffic.py::test_traffic_follows_the_rules"
_SAMPLER = "vllm.v1.sample.sampler:Sampler"
_REJECTION = "vllm.v1.sample.rejection_sampler"
_BATCH = "vllm.v1.worker.gpu_input_batch:InputBatch"
_WRONG_VALUES = r"^mismatch: log-probabilities: "


@fault("R1", _TRAFFIC, rf"{_WRONG_VALUES}.* at prompt position|out of range integral|overflow")
def prompt_logprobs_lost_in_an_idle_step() -> None:
    """A chunked prompt that sits out a step loses its log-probabilities so far (vllm#41411)."""

    @replacing("vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_states")
    def update(original: Any, runner: Any, scheduled: Any) -> Any:
        idle = runner.input_batch.req_id_to_index.keys() - scheduled.num_scheduled_tokens.keys()
        for request in filter(None, map(runner.requests.get, idle)):
            if request.in_progress_prompt_logprobs_cpu is not None:
                witness()
                request.in_progress_prompt_logprobs_cpu = None
        return original(runner, scheduled)


@fault("R1", _TRAFFIC, _WRONG_VALUES)
def processed_logprobs_lack_the_temperature() -> None:
    """Processed log-probabilities are taken before the temperature (vllm#22387)."""

    @replacing(f"{_SAMPLER}.sample")
    def sample(original: Any, sampler: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        early = sampler.compute_logprobs(logits)
        sampled, processed = original(sampler, logits, *args, **kwargs)
        if sampler.logprobs_mode != "processed_logprobs" or processed is None:
            return sampled, processed
        witness()
        return sampled, early


@fault("R1", _TRAFFIC, _WRONG_VALUES)
def drafts_logprobs_shifted_by_a_chunk() -> None:
    """Behind an unfinished prompt, drafts get another request's log-probabilities (vllm#29216)."""

    @replacing(f"{_REJECTION}:RejectionSampler.parse_output")
    def parse(original: Any, *args: Any, **kwargs: Any) -> Any:
        tokens, logprobs = original(*args, **kwargs)
        if logprobs is not None:
            starts = [sum(map(len, tokens[:index])) for index in range(len(tokens) + 1)]
            if starts != logprobs.cu_num_generated_tokens:
                witness()
            logprobs = logprobs._replace(cu_num_generated_tokens=starts)
        return tokens, logprobs


@fault("R1", _TRAFFIC, _WRONG_VALUES)
def drafts_raw_logprobs_are_processed() -> None:
    """Sampling changes the drafts' logits in place, before the raw ones are read (vllm#30846)."""

    processed: list[Any] = []

    @replacing(f"{_REJECTION}:apply_sampling_constraints")
    def constrain(original: Any, *args: Any) -> Any:
        processed[:] = [original(*args)]
        return processed[0]

    @replacing(f"{_REJECTION}:RejectionSampler._get_logprobs_tensors")
    def gather(original: Any, sampler: Any, *args: Any) -> Any:
        witness()
        return original(sampler, *args[:3], processed[0], *args[4:])


@fault(
    "R2", _TRAFFIC, r"index -?\d+ is out of bounds|outside its top-k|operator-failure|device-memory"
)
def top_k_beside_none() -> None:
    """A request without top-k keeps its 0, which breaks a batch that has one with (vllm#14301)."""

    @replacing(f"{_BATCH}.add_request")
    def add(original: Any, batch: Any, request: Any) -> Any:
        index = original(batch, request)
        if request.req_id not in batch.top_k_reqs:
            witness()
            batch.top_k_cpu[index] = 0
        return index


@fault("R2", _TRAFFIC, r"^mismatch: (distribution|stopping|log-probabilities): ")
def min_tokens_bans_no_eos() -> None:
    """On its way to the engine core, a request forgets which tokens end it (vllm#15407)."""

    @replacing("vllm.v1.engine.core:EngineCore.preprocess_add_request")
    def receive(original: Any, core: Any, request: Any) -> Any:
        if (settings := request.sampling_params).min_tokens:
            witness()
            settings._all_stop_token_ids = set(settings.stop_token_ids)
        return original(core, request)


@fault("R2", _TRAFFIC, r"^mismatch: distribution: sampled tokens", size=0.25)
def sampling_too_cold(size: float) -> None:
    """Tokens are drawn from logits too large by the size, though the right ones are shown."""

    @replacing("vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.__call__")
    def sample(original: Any, sampler: Any, logits: Any, generators: Any, k: Any, p: Any) -> Any:
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

        witness()
        _, shown = original(sampler, logits.clone(), {}, k, p)
        kept = apply_top_k_top_p(logits, k, p)
        return original(sampler, kept * (1 + size), generators, None, None)[0], shown


@fault("R3", _TRAFFIC, r"^mismatch: independence: ")
def group_shares_one_seed() -> None:
    """Every member of a seeded group gets the same seed, and so the same answer (vllm#11898)."""

    @replacing("vllm.v1.engine.parallel_sampling:ParentRequest._get_child_sampling_params")
    def for_child(original: Any, parent: Any, index: int) -> Any:
        if parent.sampling_params.seed is not None:
            witness()
        return original(parent, 0)


@fault("R3", _TRAFFIC, r"^mismatch: repeatability: ")
def generator_left_behind_in_a_move() -> None:
    """When the batch closes a gap, the request that moves loses its seeded generator."""

    @replacing(f"{_BATCH}.condense")
    def condense(original: Any, batch: Any) -> None:
        before = dict(batch.generators)
        original(batch)
        for index in [i for i, each in batch.generators.items() if before.get(i) is not each]:
            witness()
            del batch.generators[index]


@fault("R4", _TRAFFIC, r"^mismatch: (text|stream): ")
def stop_string_leaks_into_the_stream() -> None:
    """No text is held back, so a stream shows the start of the stop string."""

    @replacing("vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.get_next_output_text")
    def next_text(original: Any, detokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        if detokenizer.stop_buffer_length:
            witness()
            detokenizer.stop_buffer_length = 0
        return original(detokenizer, *args, **kwargs)


@fault("R5", _TRAFFIC, r"^mismatch: ending: .* never ended")
def aborted_request_never_ends() -> None:
    """An aborted request gets no last output, which its caller waits for (vllm#22283)."""

    @replacing("vllm.v1.engine.output_processor:OutputProcessor.abort_requests")
    def abort(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.v1.engine.output_processor import RequestOutputCollector

        with mock.patch.object(RequestOutputCollector, "put", side_effect=lambda _: witness()):
            return original(processor, *args, **kwargs)


@fault("R5", _TRAFFIC, r"^mismatch: (clean-up: .*blocks|ending)|Failed to reset KV cache")
def aborted_request_keeps_its_blocks() -> None:
    """An aborted request's cache blocks stay in use."""

    @replacing("vllm.v1.core.kv_cache_manager:KVCacheManager.free")
    def free(original: Any, manager: Any, request: Any) -> None:
        if request.status.name == "FINISHED_ABORTED":
            witness()
        else:
            original(manager, request)


@fault("R6", f"{_TRAFFIC}[adapters]", r"^mismatch: prefix cache: ")
def adapters_share_cached_prefixes() -> None:
    """A cached block's hash leaves out the adapter that computed it."""

    @replacing("vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys")
    def keys(original: Any, request: Any) -> list[Any]:
        if original(request):
            witness()
        return []
