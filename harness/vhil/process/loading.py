"""Imports a suite's files in a child, with nothing added to the path that the stack comes from."""

import contextlib
import functools
import hashlib
import importlib
import importlib.abc
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from vhil.core.errors import UsageError
from vhil.core.locations import top_package
from vhil.core.messages import PRIVATE_PACKAGE, Call
from vhil.core.spelling import suggest
from vhil.process.startup import hand_down


class _OnePackage(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        if name == self._folder.name:
            return PathFinder.find_spec(name, [str(self._folder.parent)])
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(self._folder)]
        return spec


def function_of(call: Call[Any]) -> Any:
    source, names = call.source, call.name.split(".")
    if not isinstance(source, Path):
        return functools.reduce(getattr, names, importlib.import_module(source))
    with _explaining_mistakes(source):
        module = import_file(source)
    function: Any = module
    for name in names:
        function = getattr(function, name, None)
    if not callable(function):
        functions = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        advice = suggest(names[-1], functions) if functions else "Write one there."
        raise UsageError(f"{source} has no function named {call.name!r}. {advice}")
    return function


@contextlib.contextmanager
def _explaining_mistakes(file: Path) -> Iterator[None]:
    """Those of the suite's own. An import that fails inside the stack is the stack's failure."""
    try:
        yield
    except SyntaxError as error:
        if Path(error.filename or "").parent != file.parent:
            raise
        raise UsageError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}.") from None
    except ModuleNotFoundError as error:
        if not file.with_name(f"{error.name}.py").is_file():
            raise
        raise UsageError(
            f"a suite's folder is not on sys.path, so {file.name} cannot `import {error.name}`. "
            f"Write `from . import {error.name}`."
        ) from None


def import_file(file: Path) -> ModuleType:
    """In a package it has the name that pytest gave it, so that both mean the same classes."""
    top = top_package(file)
    found = importlib.util.find_spec(top.name) if top else None
    origin = found and found.origin and Path(found.origin)
    if top and not origin:
        name = top.name
    elif top and origin and origin.parent.resolve() == top.resolve():
        return importlib.import_module(_name_in(top.name, top, file))
    else:
        top, name = file.parent, _private_name(file.parent)
    expose(name, str(top))
    hand_down(expose, name, str(top))
    return importlib.import_module(_name_in(name, top, file))


def import_privately(file: Path) -> ModuleType:
    """Under a name that no other package has, and without running an `__init__.py`."""
    expose(name := _private_name(file.parent), str(file.parent))
    with _explaining_mistakes(file):
        return importlib.import_module(_name_in(name, file.parent, file))


@functools.cache
def expose(name: str, folder: str) -> None:
    sys.meta_path.insert(0, _OnePackage(name, Path(folder)))


def _private_name(folder: Path) -> str:
    return f"{PRIVATE_PACKAGE}{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"


def _name_in(package: str, folder: Path, file: Path) -> str:
    return ".".join([package, *file.relative_to(folder).with_suffix("").parts])
