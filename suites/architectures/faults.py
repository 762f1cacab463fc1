"""Errors in one module. Those with a number are real bugs, put back."""

import re
from collections.abc import Callable
from typing import Any

from vhil.workload import fault, model_of, on_each_worker, replacing, witness, wrapped

_DENSE = "test_families.py::test_role_agrees[dense]"
_MOE = "test_families.py::test_role_agrees[moe]"
_FAMILY = "test_families.py::test_family_agrees"


def _placed(module: str, phases: str = "prefill and decode", rank: int = 0) -> str:
    return rf"^mismatch: {re.escape(module)} of .* in {phases} on rank {rank}: "


def _change_output(name: str, change: Callable[[Any], Any], phase: str = "", rank: int = 0) -> None:
    """`name` is a module's, or `compute_logits`."""

    def on_worker(worker: Any) -> None:
        step = {"phase": ""}

        def execute(original: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            step["phase"] = "prefill" if scheduled.total_num_scheduled_tokens > 1 else "decode"
            return original(scheduled, *args, **kwargs)

        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if phase not in ("", step["phase"]):
                return result
            witness()
            return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)

        def load(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            model = model_of(worker)
            if name == "compute_logits":
                model.compute_logits = wrapped(model.compute_logits, forward)
            elif worker.rank == rank:
                module = model.get_submodule(name)
                module.forward = wrapped(module.forward, forward)

        worker.load_model = wrapped(worker.load_model, load)
        worker.execute_model = wrapped(worker.execute_model, execute)

    on_each_worker(on_worker)


def _noisy(values: Any, size: float) -> Any:
    import torch

    return (values.float() * (1 + size * torch.randn_like(values.float()))).to(values.dtype)


@fault("L1", _DENSE, _placed("model.embed_tokens", "decode"), size=0.02)
def embedding_too_large_in_decode(size: float) -> None:
    """A sampled token's embedding is too large by that share."""
    _change_output("model.embed_tokens", lambda values: values * (1 + size), "decode")


@fault("L1", _DENSE, _placed("model.layers.1.self_attn", "decode"), size=0.02)
def attention_too_large_in_decode(size: float) -> None:
    """One layer's attention is too large by that share, in decode alone."""
    _change_output("model.layers.1.self_attn", lambda values: values * (1 + size), "decode")


@fault("L1", _DENSE, _placed("model.layers.0.self_attn", "prefill"), size=0.02)
def attention_noisy_in_prefill(size: float) -> None:
    """Each value of one layer's attention is off by about that share, in prefill alone."""
    _change_output("model.layers.0.self_attn", lambda values: _noisy(values, size), "prefill")


@fault("L1", _DENSE, _placed("model.layers.1.mlp", "prefill"), size=0.02)
def mlp_too_small_in_prefill(size: float) -> None:
    """One layer's MLP is too small by that share, in prefill alone."""
    _change_output("model.layers.1.mlp", lambda values: values * (1 - size), "prefill")


@fault("L1", _MOE, _placed("model.layers.0.mlp", "decode"), size=0.02)
def experts_too_large_in_decode(size: float) -> None:
    """One layer's experts are too large by that share, in decode alone."""
    _change_output("model.layers.0.mlp", lambda values: values * (1 + size), "decode")


@fault("L1", _MOE, _placed("model.layers.1.self_attn.k_norm"), size=0.02)
def key_norm_too_small(size: float) -> None:
    """The norm of one layer's keys is too small by that share."""
    _change_output("model.layers.1.self_attn.k_norm", lambda values: values * (1 - size))


@fault("L1", _DENSE, _placed("model.norm", "decode"), size=0.02)
def last_norm_noisy_in_decode(size: float) -> None:
    """Each value of the final norm is off by about that share, in decode alone."""
    _change_output("model.norm", lambda values: _noisy(values, size), "decode")


@fault("L1", _DENSE, _placed("lm_head", "prefill"), size=0.02)
def logits_too_small_in_prefill(size: float) -> None:
    """The logits of the first token are too small by that share."""
    _change_output("compute_logits", lambda values: values * (1 - size), "prefill")


@fault(
    "L1",
    "test_families.py::test_shards_agree",
    _placed("model.layers.1.self_attn", rank=1),
    size=0.05,
)
def one_rank_attends_too_strongly(size: float) -> None:
    """The second rank's heads are too large by that share, and the all-reduce spreads it."""
    _change_output("model.layers.1.self_attn.attn", lambda values: values * (1 + size), rank=1)


@fault("L2", f"{_FAMILY}[gpt_oss]", r"^mismatch: model\.layers\.\d\.self_attn of ")
def yarn_always_truncates() -> None:
    """YaRN ignores `truncate`, and rounds the ends of its ramp (vllm#28244)."""

    @replacing("vllm.model_executor.layers.rotary_embedding.common:yarn_find_correction_range")
    def find(original: Any, *args: Any, **kwargs: Any) -> Any:
        witness()
        return original(*args[:5])


@fault("L2", f"{_FAMILY}[gemma3]", _placed("model.layers.0.self_attn"))
def local_layers_scale_their_rope() -> None:
    """Gemma 3's sliding-window layers take the scaling of its global ones (vllm#29111)."""

    @replacing("vllm.model_executor.models.gemma3:Gemma3Attention.__init__")
    def make(original: Any, attention: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        witness()
        local, scaled = (
            config.rope_parameters[f"{kind}_attention"] for kind in ("sliding", "full")
        )
        local.update(rope_type=scaled["rope_type"], factor=scaled["factor"])
        original(attention, config, *args, **kwargs)
