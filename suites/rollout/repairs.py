"""Mends for upstream faults so broad that keeping their trigger out would leave a path untested.

A failure's script holds this file, so it imports nothing of vhil's.
"""

from typing import Any


def expand_in_torch(rejection_sampler: Any) -> None:
    """Gives each draft its request's temperature, top-k and top-p."""

    def expand(
        x: Any, ends: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
    ) -> Any:
        counts = ends.diff(prepend=ends.new_zeros(1))
        return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts)

    rejection_sampler.expand_batch_to_tokens = expand


def reject_padding(rejection_sampler: Any) -> None:
    """Gives each draft of -1 a threshold that no probability reaches."""
    sample, draw = rejection_sampler.rejection_sample, rejection_sampler.generate_uniform_probs

    def rejection_sample(drafts: Any, *args: Any, **kwargs: Any) -> Any:
        def thresholds(*args: Any, **kwargs: Any) -> Any:
            return draw(*args, **kwargs).masked_fill(drafts < 0, float("inf"))

        rejection_sampler.generate_uniform_probs = thresholds
        return sample(drafts, *args, **kwargs)

    rejection_sampler.rejection_sample = rejection_sample


def map_slots_again(mixin_module: Any) -> None:
    """After `add_lora` or `remove_lora`, has the next step look up its adapters' slots."""

    def forgetting(call: Any) -> Any:
        def change(runner: Any, *args: Any) -> Any:
            runner.lora_manager._adapter_manager._last_mapping = None
            return call(runner, *args)

        return change

    mixin = mixin_module.LoRAModelRunnerMixin
    mixin.add_lora, mixin.remove_lora = forgetting(mixin.add_lora), forgetting(mixin.remove_lora)


REPAIRS = {
    "adapter-added-while-others-run": ("vllm.v1.worker.lora_model_runner_mixin", map_slots_again),
    "sampling-with-drafts": ("vllm.v1.sample.rejection_sampler", expand_in_torch),
    "padding-accepted-as-a-draft": ("vllm.v1.sample.rejection_sampler", reject_padding),
}
"""By trigger, the module and what to do to it."""
