"""Which of vLLM's two model runners a worker uses, and the model in it."""

from typing import Any

from vhil.child.context import current
from vhil.core.attach import member
from vhil.core.engine_spec import Runner
from vhil.process.hooks import after_import
from vhil.process.startup import hand_down

_NOTE = "model-runner.txt"


def model_of(worker: Any) -> Any:
    return member(worker, "get_model")()


def drafter_of(worker: Any) -> Any:
    """The model that proposes tokens, or None."""
    runner = worker.model_runner
    drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    model = getattr(drafter, "model", None)
    return model if hasattr(model, "named_parameters") else None


def runner_of(worker: Any) -> Runner:
    return "v2" if getattr(worker, "use_v2_model_runner", False) else "v1"


def note_runner() -> None:
    """For workers with no extension of vhil's, in this process and in all that it starts."""
    hand_down(note_runner)

    @after_import("vllm.v1.worker.worker_base")
    def patch(module: Any) -> None:
        wrapper = member(module, "WorkerWrapperBase")
        initialize = member(wrapper, "init_device")

        def init_device(self: Any) -> Any:
            result = initialize(self)
            (current().log_dir / _NOTE).write_text(runner_of(self.worker))
            return result

        wrapper.init_device = init_device


def noted_runner() -> str | None:
    note = current().log_dir / _NOTE
    return note.read_text() if note.exists() else None
