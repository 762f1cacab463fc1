"""The tools for writing a fault."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from vhil.child.context import current
from vhil.core.device_worker import DeviceWorker
from vhil.core.errors import UsageError
from vhil.devices.registry import load_plugin, plugin_names
from vhil.process.hooks import after_import

WITNESS_FILE = "fault-ran"


def witness() -> None:
    """Call this where the fault does its harm: one that never ran cannot have been caught."""
    try:
        context = current()
    except UsageError:
        raise UsageError(
            "witness() was called before any test ran. Call it inside the function that replaces "
            "the stack's."
        ) from None
    (context.log_dir / WITNESS_FILE).touch()


def replacing(target: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Calls to `module:function` or `module:Class.method` go to `f(original, *args, **kwargs)`."""
    module_name, _, path = target.partition(":")
    if not path:
        raise UsageError(f"replacing({target!r}) needs a colon, as in 'torch:Tensor.sum'.")
    *owners, name = path.split(".")

    def register(faulty: Callable[..., Any]) -> Callable[..., Any]:
        @after_import(module_name)
        def patch(module: Any) -> None:
            owner = functools.reduce(lambda o, n: getattr(o, n, None), owners, module)
            # In a release without it, the fault never runs, and `vhil prove` says so.
            if original := getattr(owner, name, None):
                setattr(owner, name, wrapped(original, faulty))

        return faulty

    return register


def on_each_worker(change: Callable[[Any], None]) -> None:
    """Hooks the wrapper that every platform's worker is made in."""

    @replacing("vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker")
    def init_worker(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        change(wrapper.worker)


def wrapped(original: Callable[..., Any], faulty: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return faulty(original, *args, **kwargs)

    return call


def device_workers() -> list[type[DeviceWorker]]:
    """Every installed plugin's, since a fault is put in before a child knows its target."""
    return [pkgutil.resolve_name(load_plugin(name).worker) for name in plugin_names()]
