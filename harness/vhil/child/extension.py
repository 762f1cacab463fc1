"""vhil's way into vLLM's workers: a `worker_extension_cls`."""

import os
import pickle
from pathlib import Path
from typing import Any

from vhil.child.observer import Observer
from vhil.core.attach import reinterpreted
from vhil.core.errors import Mismatch, VhilError
from vhil.core.messages import Returned
from vhil.process.serve import perform, returned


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
        call = pickle.loads(Path(folder, "call").read_bytes())
        parallel = self.vllm_config.parallel_config
        # For a dense model vLLM resets the rank, and only the index tells replicas apart.
        replica = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        result: Returned[Any] | BaseException
        try:
            result = returned(perform(call, self))
        except Exception as error:
            # Raised, vhil's own error would come back as vLLM's.
            if not isinstance(result := reinterpreted(error), VhilError | Mismatch):
                raise
        reply = (replica, self.rank), result
        Path(folder, f"reply-{os.getpid()}").write_bytes(pickle.dumps(reply))
