"""Whether the target, the profile and the model can give the engine that a test asks for.

What the test cannot have here is a skip. What the profile cannot have is a usage error, since
skipping for it would leave a green run that tested nothing.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import pytest
from _pytest.outcomes import Skipped

from vhil.child import preload
from vhil.child.families import FP8_BLOCK, is_block_fp8
from vhil.core.deferred import call, deferred_imports
from vhil.core.device_plugin import CAPABILITIES
from vhil.core.engine_spec import SHORTEST_CONTEXT, EngineSpec, Mode, Settled
from vhil.core.errors import UsageError
from vhil.core.spelling import suggest
from vhil.process.child import Child
from vhil.process.failures import ChildCrashed, ChildFailure, ChildRaised
from vhil.profiles.choose import Target
from vhil.profiles.schema import Profile
from vhil.supervisor.children import Supervisor
from vhil.supervisor.model_folder import read_config

with deferred_imports():
    from vhil.child import refusals

_MOST_CACHE_BYTES = 1 << 40
_CAPABILITY_FOR = {
    "enable_sleep_mode": "sleep",
    "enable_expert_parallel": "expert_parallel",
    "enable_eplb": "expert_load_balancing",
}
_LONGEST_DEFAULT_CONTEXT = 4096
_SMALL_FLOATS = re.compile(r"fp[48]|float-quantized", re.IGNORECASE)
_LOG_TAIL_BYTES = 1 << 18
_UNSUPPORTED = re.compile(r"not supported|unsupported|unknown|invalid", re.IGNORECASE)


class UnfitModel(Skipped):
    """A skip that the choice of model caused. If nothing else ran, the set-up is at fault."""


def require_fit(supervisor: Supervisor, spec: EngineSpec) -> None:
    """All that can be told before the engine starts."""
    __tracebackhide__ = True
    if spec.mode not in (modes := get_args(Mode)):
        raise UsageError(f"no mode is named {spec.mode!r}. {suggest(str(spec.mode), modes)}")
    stages = spec.overrides.get("pipeline_parallel_size", 1)
    if not all(
        type(n) is int and n > 0 for n in (spec.tensor_parallel, spec.data_parallel, stages)
    ):
        raise UsageError("a tensor, data or pipeline parallel size is a whole number from 1.")
    if spec.ranks > supervisor.trial.device_count:
        raise UsageError(f"this engine needs @pytest.mark.devices({spec.ranks}) on its test.")
    _require_capabilities(supervisor, spec)
    _require_kernels(supervisor.target, spec)
    if clash := _clash(supervisor.target.profile, spec):
        raise UsageError(f"the profile's engine.{clash} overrules what this test asks. Remove it.")
    if (_number(spec.arguments({}), "kv_cache_memory_bytes") or 0) > _MOST_CACHE_BYTES:
        raise UsageError("the KV cache is larger than the limit of 1 TB. Lower limits.kv_cache_mb.")
    length = SHORTEST_CONTEXT
    if "max_model_len" not in spec.from_profile:
        length = _number(spec.overrides, "max_model_len") or length
    _require_context(supervisor.target.profile, Path(spec.model), spec.overrides, length)
    _require_divisible(Path(spec.model), spec.overrides, spec.tensor_parallel, spec.data_parallel)


def _require_capabilities(supervisor: Supervisor, spec: EngineSpec) -> None:
    needs = {name: need for name, need in _CAPABILITY_FOR.items() if spec.overrides.get(name)}
    for name in ("quantization", "kv_cache_dtype"):
        if _SMALL_FLOATS.search(str(spec.overrides.get(name))):
            needs[name] = "fp8"
    if spec.mode != "eager":
        needs[f"mode={spec.mode}"] = "compile" if spec.mode == "compile" else "graphs"
    if spec.model_runner == "v2":
        needs["model_runner=v2"] = "v2_runner"
    for name, need in needs.items():
        if need not in supervisor.target.capabilities:
            reason = (
                f"{name} needs {need} ({CAPABILITIES[need]}), which {supervisor.target.name} lacks"
            )
            if name in spec.from_profile:
                raise UsageError(f"{reason}. Remove it from the profile's [engine].")
            pytest.skip(reason)


def _require_kernels(target: Target, spec: EngineSpec) -> None:
    __tracebackhide__ = True
    config = _config(Path(spec.model), spec.overrides)
    in_blocks = is_block_fp8(config) and "fp8" not in target.capabilities
    needs = {
        "block_fp8" if in_blocks else "fp8": _SMALL_FLOATS.search(
            str(config.get("quantization_config"))
        ),
        "mla": config.get("kv_lora_rank"),
        "sparse_attention": config.get("index_topk"),
    }
    for need, needed in needs.items():
        if needed and need not in target.capabilities:
            raise UnfitModel(
                f"the model needs {need} ({CAPABILITIES[need]}), which {target.name} lacks"
            )
    if config.get("linear_num_key_heads") and spec.dtype == "float32":
        raise UnfitModel("the model has a gated delta net, whose kernels take no float32")


def require_unquantized(spec: EngineSpec) -> None:
    __tracebackhide__ = True
    quantized = _config(Path(spec.model), spec.overrides).get("quantization_config")
    cache = str(spec.overrides.get("kv_cache_dtype", "auto"))
    if quantized or spec.overrides.get("quantization") or cache not in ("auto", spec.dtype):
        raise UnfitModel("the limits of modules do not allow for quantized weights or caches")


def _clash(profile: Profile, spec: EngineSpec) -> str | None:
    """An argument of the profile's that would replace the test's model, ranks or mode."""
    theirs = {name: value for name, value in profile.engine.items() if name in spec.from_profile}
    ours = replace(spec, overrides={}).arguments({})
    names = ["model", "tensor_parallel_size", "data_parallel_size"]
    if spec.mode != "eager":
        names.append("enforce_eager")
        if isinstance(compilation := theirs.get("compilation_config"), dict):
            graphs = ours["compilation_config"]["cudagraph_mode"]
            lowered = (
                spec.mode.upper() not in str(compilation.get("cudagraph_mode", graphs)).upper()
            )
            if spec.mode == "compile":
                lowered = str(compilation.get("cudagraph_mode", graphs)).upper() != graphs
            if lowered or (spec.mode != "full" and compilation.get("mode") in (0, "NONE")):
                return "compilation_config"
    return next((name for name in names if theirs.get(name, ours[name]) != ours[name]), None)


def require_model_fits(
    target: Target,
    model: Path,
    engine_arguments: Mapping[str, Any],
    length: int,
    tensor_parallel: int = 1,
) -> None:
    """What `start_engine` checks of the model, for a test that starts vLLM in another way."""
    __tracebackhide__ = True
    _require_context(target.profile, model, engine_arguments, length)
    _require_divisible(model, engine_arguments, tensor_parallel)


def _require_context(profile: Profile, model: Path, engine: Mapping[str, Any], length: int) -> None:
    """`length` is what the test needs, and `engine` has the arguments laid over vhil's."""
    asked = _number(engine, "max_model_len") or length
    if asked < length:
        raise UsageError(f"this test needs {length} tokens. Raise engine.max_model_len to that.")
    config = _config(model, engine)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    stretched = isinstance(rope, dict) and "factor" in rope
    most = _model_context(config)
    waived = "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in {*os.environ, *profile.environment}
    if most and most < asked and not (stretched or waived):
        raise UsageError(
            f"the model in {model} has a context of {most} tokens, and the engine needs {asked}. "
            "Check the profile."
        )


def _require_divisible(
    model: Path, engine: Mapping[str, Any], tensor_parallel: int, data_parallel: int = 1
) -> None:
    __tracebackhide__ = True
    config, ranks = _config(model, engine), tensor_parallel * data_parallel

    def require(divides: bool, what: str, among: int = tensor_parallel) -> None:
        __tracebackhide__ = True
        if not divides:
            raise UnfitModel(f"the model's {what} cannot be divided among {among} ranks")

    if heads := _number(config, "num_attention_heads", "n_head"):
        require(heads % tensor_parallel == 0, f"{heads} attention heads")
    # Fewer KV heads than ranks are replicated. Latent attention has none to share out.
    if (heads := _number(config, "num_key_value_heads")) and not config.get("kv_lora_rank"):
        require(0 in (heads % tensor_parallel, tensor_parallel % heads), f"{heads} KV heads")
    # No rank can hold a part of a block that shares one scale.
    width, block = _number(config, "intermediate_size"), FP8_BLOCK if is_block_fp8(config) else 1
    names = "num_experts", "n_routed_experts", "moe_num_experts", "num_local_experts"
    if not (experts := _number(config, *names)):
        require(not width or width % (block * tensor_parallel) == 0, f"MLP width of {width}")
    elif engine.get("enable_expert_parallel"):
        require(experts >= ranks, f"{experts} experts", ranks)
    else:
        require(experts >= tensor_parallel, f"{experts} experts")
        # Each expert is then split over the data-parallel ranks too.
        width = _number(config, "moe_intermediate_size") or width
        require(not width or width % (block * ranks) == 0, f"expert width of {width}", ranks)


def require_kept(supervisor: Supervisor, spec: EngineSpec, ranks: Sequence[Settled]) -> None:
    """vLLM changes what it cannot honour, at most with a warning."""
    __tracebackhide__ = True
    if ranks[0].unseen:
        supervisor.trial.record.evidence(arguments_not_checked=ranks[0].unseen)
    # A test that sets these itself has replaced its mode.
    own = {name: value for name, value in spec.overrides.items() if name not in spec.from_profile}
    replaced = "enforce_eager" in own or "cudagraph_mode" in str(own.get("compilation_config"))
    for rank, settled in enumerate(ranks):
        for name, value in settled.changed.items():
            change = f"vLLM changed {name} to {value} on {supervisor.target.name}"
            if name.partition(".")[0] not in own:
                raise UsageError(f"{change}. Take that setting out of the profile.")
            if name not in settled.by_platform:
                raise AssertionError(f"rank {rank} did not run as asked: {change}")
        if settled.changed:
            changes = ", ".join(f"{name} to {value}" for name, value in settled.changed.items())
            pytest.skip(f"vLLM's platform for {supervisor.target.name} always changes {changes}")
        if not replaced and (lack := _lack(spec.mode, settled)):
            raise AssertionError(f"rank {rank} did not run as {spec.mode}: {lack}")


def _lack(mode: Mode, settled: Settled) -> str | None:
    if mode == "compile":
        return None if settled.compiles else "nothing was compiled"
    if mode != "eager" and mode.upper() not in settled.graph_mode:
        return f"vLLM lowered the graph mode to {settled.graph_mode}"
    return None


@contextlib.contextmanager
def blaming_the_profile(supervisor: Supervisor, spec: EngineSpec, child: Child) -> Iterator[None]:
    """A failed start stays the stack's, unless the profile is shown to be at fault."""
    __tracebackhide__ = True
    try:
        yield
    except (ChildRaised, ChildCrashed):
        with contextlib.suppress(ChildFailure, OSError):
            _find_fault(supervisor, spec, child)
        raise


def _find_fault(supervisor: Supervisor, spec: EngineSpec, failed: Child) -> None:
    failed.close()
    with failed.log.open("rb") as file:
        file.seek(max(0, failed.log.stat().st_size - _LOG_TAIL_BYTES))
        log = file.read().decode(errors="replace")
    config = read_config(Path(spec.model))
    if "KV cache is needed" in log or "No available memory for the cache blocks" in log:
        _require_room(spec, config)
    if not spec.from_profile:
        return
    names = sorted(spec.from_profile & spec.overrides.keys())
    refused = [name for name in names if _is_refused(name, spec.overrides[name], log)]
    if not refused:
        child, timeout = (
            supervisor.start("profile-check", preload.ENGINE),
            supervisor.limits.start_seconds,
        )
        if "model" in spec.from_profile:
            child.run(call(refusals.check_model, spec, config.get("architectures")), timeout)
        if names:
            refused = child.run(call(refusals.refused_arguments, spec), timeout)
    if refused:
        raise UsageError(
            f"vLLM refuses the profile's engine.{' and engine.'.join(refused)}. "
            f"Its reason is in {failed.log.name}."
        )


def _is_refused(name: str, value: Any, log: str) -> bool:
    """By `vllm serve`'s parser, or by a worker that quotes the value."""
    flag = re.escape(name.replace("_", "-"))
    if re.search(rf"error: (argument|unrecognized arguments:) .*--(no-)?{flag}(?![\w-])", log):
        return True
    errors = filter(_UNSUPPORTED.search, re.findall(r"ValueError: .*", log))
    return isinstance(value, str) and any(value in re.split(r"""[`'"]""", each) for each in errors)


def _require_room(spec: EngineSpec, config: Mapping[str, Any]) -> None:
    """By vhil's own sum, so that a vLLM which wants too much is still at fault."""
    arguments = spec.arguments({})
    length = _number(arguments, "max_model_len") or spec.context
    needed = length * _cache_bytes_a_token(spec, config)
    if needed > (_number(arguments, "kv_cache_memory_bytes") or needed):
        raise UsageError(
            f"one request takes at least {needed / 2**20:.1f} MB of this model's KV cache. "
            "Raise limits.kv_cache_mb."
        )


def default_context(spec: EngineSpec) -> int:
    """As long as the model and the KV cache allow, for an engine that is given no length."""
    config, arguments = _config(Path(spec.model), spec.overrides), spec.arguments({})
    sized_by_hand = (
        "num_gpu_blocks_override" in arguments or "max_num_batched_tokens" in spec.overrides
    )
    if sized_by_hand or not (per_token := _cache_bytes_a_token(spec, config)):
        return SHORTEST_CONTEXT
    # A quarter, since vhil's sum leaves out padding, rotary keys and recurrent state.
    room = (_number(arguments, "kv_cache_memory_bytes") or 0) // (4 * per_token)
    return max(SHORTEST_CONTEXT, min(room, _model_context(config) or 0, _LONGEST_DEFAULT_CONTEXT))


def _model_context(config: Mapping[str, Any]) -> int | None:
    return _number(config, "model_max_length", "max_position_embeddings", "n_positions")


def _cache_bytes_a_token(spec: EngineSpec, config: Mapping[str, Any]) -> int:
    heads = _number(config, "num_attention_heads") or 1
    width = _number(config, "head_dim") or (_number(config, "hidden_size") or 0) // heads
    on_a_rank = max(1, (_number(config, "num_key_value_heads") or heads) // spec.tensor_parallel)
    values = _number(config, "kv_lora_rank") or 2 * on_a_rank * width
    values *= _number(config, "num_hidden_layers") or 0
    return values * (4 if spec.dtype == "float32" else 2)


def _config(model: Path, engine: Mapping[str, Any]) -> dict[str, Any]:
    overrides = engine.get("hf_overrides")
    return read_config(model) | (overrides if isinstance(overrides, dict) else {})


def _number(table: Mapping[str, Any], *names: str) -> int | None:
    """The first that is a positive whole number."""
    values = (table.get(name) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)
