"""Names a child's function in a process that must not import its module."""

import builtins
import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

from vhil.core.errors import UsageError
from vhil.core.locations import top_package
from vhil.core.messages import UNPICKLABLE, Call

P = ParamSpec("P")
R = TypeVar("R")


class deferred_imports:
    """An `import` in this block imports nothing, and gives names that only a child looks up."""

    def __enter__(self) -> None:
        self._importer = sys._getframe(1).f_globals
        self._import = builtins.__import__
        builtins.__import__ = self._defer

    def __exit__(self, *exception: object) -> None:
        builtins.__import__ = self._import

    def _defer(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        if globals is not self._importer:
            return self._import(name, globals, locals, fromlist, level)
        if "*" in (fromlist or ()):
            raise UsageError("`import *` cannot be deferred. Name each workload, or the module.")
        file, parts = Path(self._importer["__file__"]).absolute(), name.split(".") if name else []
        if level:
            return _Deferred(file.parents[level - 1], parts)
        for root in (file.parent, (top_package(file) or file).parent, *map(Path, sys.path)):
            if (root / parts[0]).is_dir() or (root / f"{parts[0]}.py").is_file():
                return _Deferred(root.absolute(), parts if fromlist else parts[:1])
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class _Deferred:
    def __init__(self, root: Path, parts: Sequence[str]) -> None:
        self.__dict__["__location__"] = root, parts

    def __getattr__(self, name: str) -> "_Deferred":
        if name.startswith(("__", "_pytest")):
            raise AttributeError(name)
        root, parts = vars(self)["__location__"]
        return _Deferred(root, [*parts, name])

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = _source_of(self)[1]
        raise UsageError(
            f"{name} runs only in a child. Pass it to a fixture, as in on_device({name}, ...)."
        )

    def __repr__(self) -> str:
        return ".".join(vars(self)["__location__"][1])

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Deferred):
            return vars(self) == vars(other)
        if isinstance(other, Number | Collection):
            self._has_no_value()
        return False

    def _has_no_value(self, *operands: object) -> NoReturn:
        __tracebackhide__ = True
        raise UsageError(
            f"{self} is a deferred name, and has no value here. Keep what tests and workloads "
            "share in a module that does not import the stack, and import that as usual."
        )

    # Or `assert workloads.ENABLED` would pass, whatever the file says.
    __bool__ = __iter__ = __len__ = __getitem__ = __contains__ = __index__ = _has_no_value
    __lt__ = __le__ = __gt__ = __ge__ = __float__ = __reduce__ = _has_no_value
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _has_no_value
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _has_no_value


def call(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
    return call_of(function, args, kwargs)


def call_of(
    function: Callable[..., R] | str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call[R]:
    """For a caller whose own signature checks the arguments. Text is `module:name`."""
    source, name = _source_of(function)
    try:
        return Call(source, name, pickle.dumps((tuple(args), dict(kwargs))))
    except UNPICKLABLE as error:
        raise UsageError(
            f"an argument of {name} cannot be sent to a child: {error}. "
            "Pass plain data or NumPy arrays."
        ) from None


def _source_of(function: Callable[..., Any] | str) -> tuple[Path | str, str]:
    if isinstance(function, str):
        source, _, name = function.rpartition(":")
        return Path(source) if source.endswith(".py") else source, name
    if isinstance(function, _Deferred):
        folder, parts = vars(function)["__location__"]
        for index, part in enumerate(parts[:-1], start=1):
            if (file := folder / f"{part}.py").is_file():
                return file, ".".join(parts[index:])
            folder /= part
        if parts and (folder / f"{parts[-1]}.py").is_file():
            raise UsageError(
                f"{function} is a module. Name a function of it, as in {function}.run."
            )
        raise UsageError(f"{'.'.join(parts)} names no function in a file: {folder}.py is missing.")
    if not inspect.isfunction(function) or "<" in function.__qualname__:
        name = getattr(function, "__qualname__", None) or f"this {type(function).__name__}"
        raise UsageError(f"a workload is a module's top-level function, and {name} is not.")
    return Path(inspect.getfile(inspect.unwrap(function))), function.__qualname__
