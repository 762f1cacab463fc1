"""What the supervisor, the parent, a keeper and a child say to each other."""

import io
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from vhil.core.errors import Mismatch, UsageError, VhilError

R = TypeVar("R", covariant=True)

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)
"""What `pickle.dumps` raises for a value of the wrong kind."""
PRIVATE_PACKAGE = "vhil_suite_"
"""Starts the name that a suite's folder has in a child, where it is no package."""
_STACK_PACKAGES = {"ray", "torch", "torch_npu", "transformers", "verl", "vllm", "vllm_ascend"}


@dataclass(frozen=True)
class Launch:
    log: Path
    scratch: Path
    """Made and removed by the keeper."""
    log_limit: int
    """In bytes. The keeper ends a child whose log outgrows it."""
    environment: dict[str, str] = field(default_factory=dict)
    fresh: bool = False
    """Run a new interpreter rather than a copy of the parent."""
    hold: tuple[Path, ...] = ()
    """Files to keep share-locked for as long as any process of this child lives."""


@dataclass(frozen=True)
class Extend:
    """Become another warm parent, which has these modules too."""

    modules: tuple[str, ...]
    without: tuple[str, ...]
    """Packages that it must not come to hold, since it outlives an edit to them."""


@dataclass(frozen=True)
class Call(Generic[R]):
    """Of a function that returns an `R`."""

    source: Path | str
    """The function's file, or its module's name."""
    name: str
    arguments: bytes
    """Pickled apart, since their classes can be found only once the function's package is."""


@dataclass(frozen=True)
class Host:
    """Keep this call's result in the child, for `OnHosted` calls."""

    call: Call[object]


@dataclass(frozen=True)
class OnHosted(Generic[R]):
    """Make this call with the hosted object as its first argument."""

    call: Call[R]


@dataclass(frozen=True)
class Returned(Generic[R]):
    pickled: bytes

    @property
    def value(self) -> R:
        value: R = _PlainDataUnpickler(io.BytesIO(self.pickled)).load()
        return value


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str
    kind: type[VhilError | Mismatch] | None
    """For one of vhil's own errors, the class that the supervisor raises again."""
    secrets: list[str]
    """The child may have set some of its own."""


@dataclass(frozen=True)
class Started:
    keeper_pid: int


@dataclass(frozen=True)
class Died:
    description: str
    exit_code: int | None = None
    """Negative for a signal, as in `subprocess`."""


@dataclass(frozen=True)
class Flooded:
    megabytes: int


Request = Call[Any] | Host | OnHosted[Any]


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _STACK_PACKAGES:
            raise TypeError(
                f"a workload returned a {module}.{name}. Return plain data or NumPy arrays: "
                "the pytest process never imports the stack."
            )
        is_workloads = module.endswith(".workloads") and module not in sys.modules
        if is_workloads or module.startswith(PRIVATE_PACKAGE):
            raise UsageError(
                f"a workload returned a {name}, whose class the pytest process cannot import. "
                "Give the suite an __init__.py, and define the class in a module other than "
                "workloads.py."
            )
        return super().find_class(module, name)
