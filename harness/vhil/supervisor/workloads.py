"""Names a function so that a child can find it."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vhil.core.errors import UsageError

Workload = str | Callable[..., Any]


def locate(workload: Workload, test_folder: Path) -> str:
    """A bare name is looked for in the `workloads.py` beside the test."""
    if not isinstance(workload, str):
        if "<" in workload.__qualname__:
            raise UsageError(f"{workload.__qualname__} must be a module's top-level function.")
        return f"{inspect.getfile(workload)}:{workload.__qualname__}"
    if ":" in workload:
        return workload
    if not (module := test_folder / "workloads.py").is_file():
        raise UsageError(f"the workload {workload!r} should be in {module}, which is missing.")
    return f"{module}:{workload}"
