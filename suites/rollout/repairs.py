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


REPAIRS = {"sampling-with-drafts": ("vllm.v1.sample.rejection_sampler", expand_in_torch)}
"""By trigger, the module and what to do to it."""
