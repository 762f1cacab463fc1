"""verl's trainer takes a step, and exports its weights into an engine that verl has launched."""

from dataclasses import dataclass, field

import pytest

from vhil import assert_differs, assert_matches, assert_same_tensors, deferred_imports, prompts

with deferred_imports():
    from . import live

pytestmark = pytest.mark.needs("verl")

OFFLOAD = {"actor.fsdp_config.param_offload": True, "actor.fsdp_config.optimizer_offload": True}
# Large enough to take several buckets, and to change the answers in one step.
LORA = {"model.lora_rank": 64, "model.lora_alpha": 96, "actor.optim.lr": 0.02}
MERGED = {**LORA, "model.lora.merge": True}
AWAKE = {"rollout.free_cache_engine": False}


@dataclass(frozen=True)
class Case:
    role: str
    strategy: str
    settings: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    """verl has a setting for each of these, and the running engine is checked for it."""

    @property
    def devices(self):
        return self.engine.get("tensor_parallel", 1) * self.engine.get("data_parallel", 1)


CASES = {
    "dense-fsdp2-offload-tp2": Case(
        "llama", "fsdp2", OFFLOAD, {"tensor_parallel": 2, "max_num_seqs": 7}
    ),
    "packed-experts-fsdp-offload-dp2": Case("moe_raw", "fsdp", OFFLOAD, {"data_parallel": 2}),
    "shared-experts-fsdp2": Case(
        "shared_experts",
        "fsdp2",
        {},
        {"enable_prefix_caching": False, "scheduling_policy": "priority"},
    ),
    "adapter-fsdp2": Case("tied_qwen2", "fsdp2", LORA | AWAKE),
    "adapter-by-layer-fsdp-tp2": Case(
        "llama",
        "fsdp",
        {**LORA, "rollout.layered_summon": True, "rollout.load_format": "safetensors"},
        {"tensor_parallel": 2},
    ),
    "merged-fsdp2-offload": Case("tied_qwen2", "fsdp2", MERGED | OFFLOAD),
}
NIGHTLY = {
    "tied-fsdp": Case("tied_qwen2", "fsdp", AWAKE, {"scheduling_policy": "priority", "seed": 7}),
    "dense-fsdp-dp2": Case("llama", "fsdp", {}, {"data_parallel": 2}),
    "tied-fsdp2-tp2": Case("tied_qwen2", "fsdp2", {}, {"tensor_parallel": 2}),
    "shared-experts-fsdp2-ep2": Case(
        "qwen2_moe", "fsdp2", {}, {"tensor_parallel": 2, "enable_expert_parallel": True}
    ),
    "adapter-by-layer-fsdp2-tp2": Case(
        "llama",
        "fsdp2",
        {**LORA, "rollout.layered_summon": True, "rollout.load_format": "safetensors"},
        {"tensor_parallel": 2},
    ),
    "dense-fsdp2-graphs": Case("llama", "fsdp2", {}, {"mode": "full_and_piecewise"}),
    "adapter-fsdp-offload": Case("llama", "fsdp", LORA | OFFLOAD),
    "merged-fsdp-tp2": Case("llama", "fsdp", MERGED, {"tensor_parallel": 2}),
    "merged-experts-fsdp2": Case(
        "shared_experts", "fsdp2", {**MERGED, "model.target_modules": ["q_proj", "v_proj"]}
    ),
}


def parameter(name, case):
    marks = [pytest.mark.devices(case.devices), *[pytest.mark.nightly] * (name in NIGHTLY)]
    marks += [pytest.mark.needs("expert_parallel")] * ("enable_expert_parallel" in case.engine)
    marks += [pytest.mark.needs("graphs")] * ("mode" in case.engine)
    return pytest.param(case, id=name, marks=marks)


@pytest.mark.parametrize("case", [parameter(*each) for each in (CASES | NIGHTLY).items()])
def test_engine_follows_the_trainer(start_engine, trainer, models, reference, target, case):
    model, settings = models.get(case.role), {"actor.strategy": case.strategy, **case.settings}
    engine = start_engine(model, verl_config=settings, block_size=target.block_size, **case.engine)
    actor = trainer(model, settings)
    # The same in each step, and longer than a block, so that a stale cache would show.
    asked = prompts(2, target.block_size + 3)
    is_adapter = "model.lora_rank" in settings and "model.lora.merge" not in settings
    # FSDP2's merged weights travel in bfloat16, and an adapter is never rounded into its model.
    is_rounded = "model.lora.merge" in settings and case.strategy == "fsdp2"
    dtype = "float32" if is_adapter else "bfloat16" if is_rounded else None
    old = model

    # What a second step shows does not depend on the ranks, and those are slow.
    for step in (1, 2) if case.devices == 1 else (1,):
        actor.step()
        sent = actor.sync_to(engine)

        answers = engine.on_engine(live.answer_greedily, asked, step)
        answers += [] if is_adapter else engine.generate(asked[:1], 4)
        new = actor.weights(dtype)
        assert_matches(answers, reference(new), label=f"after step {step}, the engine")
        assert_differs(answers, reference(old))
        assert sent.buckets > 1, "the weights went in one bucket, which shows too little"
        assert not sent.left_behind
        old = new


@pytest.mark.needs("bfloat16")
def test_narrower_engine_holds_what_it_would_load(start_engine, trainer, models):
    """To the bit: vLLM keeps some tensors in float32, and few answers show if they are rounded."""
    model = models.get("shared_experts")
    settings = {"actor.strategy": "fsdp2", "rollout.dtype": "bfloat16"}
    engine = start_engine(model, verl_config=settings, dtype="bfloat16")
    actor = trainer(model, settings)

    actor.sync_to(engine)

    got, saved = engine.weights(), actor.weights("float32")
    engine.close()
    assert_same_tensors(got, start_engine(saved, dtype="bfloat16").weights(), "after a sync")
