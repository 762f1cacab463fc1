"""Runs a test's own functions in children that have its devices."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, overload

from typing_extensions import TypeVarTuple, Unpack

from vhil.core.deferred import call_of
from vhil.core.errors import UsageError
from vhil.core.messages import Call
from vhil.supervisor.children import Supervisor

P = ParamSpec("P")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")
Workload = str | Callable[..., Any]


def workload_call(
    workload: Workload, test_folder: Path, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call[Any]:
    """A bare name is looked for in the `workloads.py` beside the test."""
    if isinstance(workload, partial):
        args, kwargs = (*workload.args, *args), {**workload.keywords, **kwargs}
        workload = workload.func
    if isinstance(workload, str) and ":" not in workload:
        if not (module := test_folder / "workloads.py").is_file():
            raise UsageError(f"the workload {workload!r} should be in {module}, which is missing.")
        workload = f"{module}:{workload}"
    return call_of(workload, args, kwargs)


class OnDevice:
    def __init__(self, supervisor: Supervisor, test_folder: Path) -> None:
        self._supervisor = supervisor
        self._test_folder = test_folder

    @overload
    def __call__(self, workload: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @overload
    def __call__(
        self,
        workload: Callable[[Unpack[Arguments]], R],
        /,
        *args: Unpack[Arguments],
        stock: bool = ...,
        timeout: float | None = ...,
    ) -> R: ...

    @overload
    def __call__(self, workload: str, /, *args: Any, **kwargs: Any) -> Any: ...

    # mypy cannot see that `*args: Any` takes an unpacked tuple.
    def __call__(self, workload: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
        __tracebackhide__ = True
        supervisor, stock = self._supervisor, kwargs.pop("stock", False)
        timeout = kwargs.pop("timeout", None) or supervisor.limits.call_seconds
        call = workload_call(workload, self._test_folder, args, kwargs)
        if not stock:
            return supervisor.run(call, timeout)
        child = supervisor.start_confirmed("workload", stock=True)
        result = child.run(call, timeout)
        child.close()
        return result


class OnDevices:
    def __init__(self, supervisor: Supervisor, test_folder: Path) -> None:
        self._supervisor = supervisor
        self._test_folder = test_folder

    def __call__(
        self,
        *calls: tuple[Any, ...] | Callable[[], Any],
        expandable_segments: bool = False,
        stock: bool = False,
    ) -> list[Any]:
        __tracebackhide__ = True
        listed = [each if isinstance(each, tuple | list) else (each,) for each in calls]
        work = [workload_call(workload, self._test_folder, args, {}) for workload, *args in listed]
        if not expandable_segments:
            return self._supervisor.run_together(work, stock=stock)
        # The allocator reads its settings once, so these children are new interpreters.
        worker = pkgutil.resolve_name(self._supervisor.target.plugin.worker)
        variables = worker.expandable_segments_environment
        return self._supervisor.run_together(work, environment=variables, stock=True)
