"""What the supervisor, the parent, a keeper and a child say to each other."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
class Call:
    function: str
    """`module:name`, `/path/to/file.py:name`, or `.method` of the hosted object."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    host: bool = False
    """Keep the result in the child, as the object that later methods are called on."""


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str
    vhil_error: str | None
    """For one of vhil's own errors, its nearest class in `vhil.core.errors`."""
    secrets: list[str]
    """The child may have set some of its own."""


@dataclass(frozen=True)
class Started:
    keeper_pid: int


@dataclass(frozen=True)
class Died:
    description: str
    flooded: bool = False


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _STACK_PACKAGES:
            raise TypeError(
                f"a workload returned a {module}.{name}. Return plain data or NumPy arrays: "
                "the pytest process never imports the stack."
            )
        return super().find_class(module, name)


def load_plain(payload: bytes) -> Any:
    return _PlainDataUnpickler(io.BytesIO(payload)).load()
