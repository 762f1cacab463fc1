"""First on every child's `PYTHONPATH`: this reaches the workers that vLLM and Ray spawn."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_shadowed_sitecustomize() -> None:
    here = str(Path(__file__).parent)
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [entry for entry in sys.path if entry != here]
    )
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_shadowed_sitecustomize()

# A vendor's tool may be another Python, without vhil.
if importlib.util.find_spec("vhil"):
    from vhil.process.startup import prepare_process

    prepare_process()
