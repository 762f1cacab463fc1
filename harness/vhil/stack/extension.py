"""vhil's way into vLLM's workers: a `worker_extension_cls`."""

import os
import pickle
from pathlib import Path
from typing import Any

from vhil.process.serve import resolve
from vhil.stack.observer import Observer


class Extension:
    vhil_observer: Observer

    def __new__(cls, *args: Any, **kwargs: Any) -> "Extension":
        inherited: Any = super().__new__
        worker: Extension = (
            inherited(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)
        )
        worker.vhil_observer = Observer(worker)
        return worker

    def vhil_call(self: Any, folder: str) -> None:
        """Answers through files, since vLLM returns the first data-parallel rank's reply alone."""
        function, args = pickle.loads(Path(folder, "call").read_bytes())
        parallel = self.vllm_config.parallel_config
        # For a dense model vLLM resets the rank, and only the index tells replicas apart.
        replica = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        reply = ((replica, self.rank), resolve(function)(self, *args))
        Path(folder, f"reply-{os.getpid()}").write_bytes(pickle.dumps(reply))
