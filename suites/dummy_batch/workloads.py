"""Runs inside vLLM's workers."""

from collections.abc import Callable
from typing import Any

from vhil.stack.observer import around


def interleave_dummy_batches(worker: Any) -> None:
    """A dummy batch before every step, as a rank whose requests had to wait would run."""

    def step(execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        worker.execute_dummy_batch()
        return execute(*args, **kwargs)

    around(worker, "execute_model", step)
