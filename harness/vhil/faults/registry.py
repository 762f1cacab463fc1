"""What a fault is, and the tools for writing one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vhil.child.context import current
from vhil.process.hooks import after_import

WITNESS_FILE = "fault-ran"

Install = Callable[..., Any]


@dataclass(frozen=True)
class Fault:
    install: Install
    """Called at the start of every Python process, with the size if the fault has one."""
    mechanism: str
    test: str
    """The test that must catch it, relative to `suites/`."""
    cause: str
    """A regular expression for that test's `kind: cause line`."""
    size: float | None = None
    simulated: bool = False
    """It only raises an imitation of a device's error."""
    needs: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    """Where the target has one of these capabilities, the change is no fault."""
    dtypes: tuple[str, ...] = ()
    """If given, in other dtypes the fault lies below the rounding noise."""
    edits: str | None = None
    """A source file. `install` is then given its text, and returns that of an edited copy."""
    hangs: bool = False
    nightly: bool = False

    @property
    def name(self) -> str:
        return self.install.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.install) or ""

    @property
    def suite(self) -> str:
        return self.test.partition("/")[0]

    @property
    def nodeid(self) -> str:
        return f"suites/{self.test}"

    def hook(self, size: float | None = None) -> str:
        sized = "" if self.size is None else f"@{size or self.size!r}"
        return f"vhil.faults:inject@{self.name}{sized}"


FAULTS: dict[str, Fault] = {}


def fault(mechanism: str, test: str, cause: str, **traits: Any) -> Callable[[Install], Install]:
    """Registers the function as a fault of the same name, with its docstring as the summary."""

    def register(install: Install) -> Install:
        registered = Fault(install, mechanism, test, cause, **traits)
        FAULTS[registered.name] = registered
        return install

    return register


def inject(name: str, *size: str) -> None:
    FAULTS[name].install(*map(float, size))


def witness() -> None:
    """Call this where the fault does its harm: one that never ran cannot have been caught."""
    (current().log_dir / WITNESS_FILE).touch()


def replacing(target: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Calls to `module:function` or `module:Class.method` go to `f(original, *args, **kwargs)`."""
    module_name, _, path = target.partition(":")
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
