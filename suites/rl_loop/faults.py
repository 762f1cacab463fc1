"""Faults under a stock verl training run."""

from typing import Any

from vhil.workload import after_import, fault, replacing, witness

_DRAIN = "wait_for_requests_to_drain"


@fault(
    "rl_loop",
    "test_grpo.py::test_rollout_follows_the_trainer",
    r"^mismatch: .*the sync after step 2",
    nightly=True,
)
def trainer_skips_a_sync() -> None:
    """The trainer sends no weights after its second step, and reports nothing amiss."""

    @replacing("verl.workers.rollout.vllm_rollout.vllm_rollout:ServerAdapter.update_weights")
    async def update_weights(original: Any, adapter: Any, weights: Any, **options: Any) -> Any:
        if options.get("global_steps") == 2:
            witness()
            weights = iter(())
        return await original(adapter, weights, **options)


@fault(
    "A2",
    "test_grpo.py::test_rollout_sleeps_and_wakes_between_steps",
    rf"no attribute '{_DRAIN}'",
    nightly=True,
)
def engine_cannot_drain() -> None:
    """The engine lacks `wait_for_requests_to_drain`, which verl calls to sleep it (verl#4027)."""

    def absent(engine: Any) -> None:
        witness()
        raise AttributeError(f"'{type(engine).__name__}' object has no attribute '{_DRAIN}'")

    @after_import("vllm.v1.engine.async_llm")
    def patch(module: Any) -> None:
        setattr(module.AsyncLLM, _DRAIN, property(absent))
