"""Faults under `vllm serve`."""

import ctypes
from typing import Any

from vhil.workload import around, fault, on_each_worker, replacing, witness

_TOOL_CALL = "test_tool_calls.py::test_tool_call_beside_an_idle_rank[warm]"


@fault("D1", _TOOL_CALL, r"^crash|Segmentation|Segfault|SIGSEGV|answered 500")
def idle_rank_crashes_under_the_server() -> None:
    """An idle rank reads unmapped memory in its dummy batch (vllm#26897)."""

    def change(worker: Any) -> None:
        def crash(execute: Any) -> Any:
            if worker.vllm_config.parallel_config.data_parallel_rank:
                witness()
                ctypes.string_at(0)
            return execute()

        around(worker, "execute_dummy_batch", crash)

    on_each_worker(change)


@fault("serving", "test_requests.py::test_completion[warm]", r"streamed")
def stream_drops_a_token() -> None:
    """A streamed answer lacks its first piece of text."""

    @replacing("vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.get_next_output_text")
    def next_text(original: Any, detokenizer: Any, finished: bool, delta: bool) -> Any:
        text = original(detokenizer, finished, delta)
        if delta and text and not finished and not hasattr(detokenizer, "has_dropped"):
            witness()
            detokenizer.has_dropped = True
            return ""
        return text
