"""Runs inside vLLM's workers."""

from collections.abc import Callable
from typing import Any

from vhil.workload import around, hook


def interleave_dummy_batches(worker: Any) -> None:
    """A dummy batch before every step, as a rank whose requests had to wait would run."""

    def step(execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        worker.execute_dummy_batch()
        return execute(*args, **kwargs)

    around(worker, "execute_model", step)


def agree_on_padding(worker: Any, tokens: list[int], graph_modes: list[int]) -> list[int]:
    """The token counts that the ranks settle on, when each brings its own count and graph mode."""
    parallel = worker.vllm_config.parallel_config
    _, counts, _ = hook("vllm.v1.worker.dp_utils:coordinate_batch_across_dp")(
        num_tokens_unpadded=tokens[parallel.data_parallel_rank],
        allow_microbatching=False,
        parallel_config=parallel,
        cudagraph_mode=graph_modes[parallel.data_parallel_rank],
    )
    return list(counts.tolist())
