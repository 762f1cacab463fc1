"""Patches modules as they are imported, so that no installed file has to change."""

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


class _PatchingLoader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        module: ModuleType | None = self._loader.create_module(spec)
        return module

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for patch in _finder.patches.get(module.__name__, []):
            patch(module)


class _PatchingFinder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader)
                return spec
        return None


_finder = _PatchingFinder()


def after_import(name: str) -> Callable[[Patch], Patch]:
    """Calls the decorated function with the module `name`, before any importer sees it."""

    def register(patch: Patch) -> Patch:
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
        _finder.patches.setdefault(name, []).append(patch)
        if name in sys.modules:
            patch(sys.modules[name])
        return patch

    return register
