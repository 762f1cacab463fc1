"""Drift in vLLM's API. A check that runs nothing sees no hook, so these edit a source copy."""

from vhil.workload import fault

_FITS = "test_api_contract.py::test_verl_fits_vllm"
_ENGINE = "vllm/v1/engine/async_llm.py"


@fault("A2", f"{_FITS}[attribute]", r"wait_for_requests_to_drain", edits=_ENGINE)
def engine_method_renamed(source: str) -> str:
    """The engine's `wait_for_requests_to_drain` has another name (verl#4027)."""
    return source.replace("def wait_for_requests_to_drain(", "def wait_until_drained(")


@fault("A1", f"{_FITS}[import]", r"RequestOutput", edits="vllm/outputs.py")
def class_renamed(source: str) -> str:
    """`RequestOutput`, which verl imports, has another name."""
    return source.replace("class RequestOutput:", "class GenerationOutput:")
