"""Imports a suite's files in a child, with nothing added to the path that the stack comes from."""

import functools
import hashlib
import importlib
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from vhil.core.locations import top_package
from vhil.core.messages import Call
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
    source = call.source
    module = import_file(source) if isinstance(source, Path) else importlib.import_module(source)
    return functools.reduce(getattr, call.name.split("."), module)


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
    return importlib.import_module(_name_in(name, file.parent, file))


@functools.cache
def expose(name: str, folder: str) -> None:
    sys.meta_path.insert(0, _OnePackage(name, Path(folder)))


def _private_name(folder: Path) -> str:
    return f"vhil_suite_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"


def _name_in(package: str, folder: Path, file: Path) -> str:
    return ".".join([package, *file.relative_to(folder).with_suffix("").parts])
