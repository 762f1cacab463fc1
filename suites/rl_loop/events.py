"""Evidence from inside a run's processes, which verl's metrics don't give."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from vhil.workload import after_import

EVENTS_VARIABLE = "VHIL_TRAINING_EVENTS"


def _note(kind: str, **details: Any) -> None:
    with Path(os.environ[EVENTS_VARIABLE]).open("a") as events:
        events.write(json.dumps({"kind": kind, **details}) + "\n")


def watch_engine() -> None:
    """A start-up hook. Notes each engine that starts, sleeps or wakes."""

    @after_import("vllm.v1.engine.async_llm")
    def patch(module: Any) -> None:
        _note_start(module.AsyncLLM)
        for name in ("sleep", "wake_up"):
            # A missing method is for verl to trip over, in its own words.
            if hasattr(module.AsyncLLM, name):
                _note_sleep_state_after(module.AsyncLLM, name)


def _note_start(engine_class: Any) -> None:
    start = engine_class.__init__

    @functools.wraps(start)
    def noted(engine: Any, *args: Any, **kwargs: Any) -> None:
        start(engine, *args, **kwargs)
        _note("engine", tensor_parallel=engine.vllm_config.parallel_config.tensor_parallel_size)

    engine_class.__init__ = noted


def _note_sleep_state_after(engine_class: Any, name: str) -> None:
    method = getattr(engine_class, name)

    @functools.wraps(method)
    async def noted(engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = await method(engine, *args, **kwargs)
        _note("sleep", asleep=await engine.is_sleeping())
        return result

    setattr(engine_class, name, noted)
