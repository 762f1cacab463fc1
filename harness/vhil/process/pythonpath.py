"""Lets children import from pytest's `pythonpath`, but only what nothing else provides."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from vhil.process.startup import hook_for


def pythonpath_hooks(folders: Sequence[Path]) -> list[str]:
    return [hook_for(search_last, str(folder)) for folder in folders]


def search_last(folder: str) -> None:
    # The end of `sys.path` would still come before the finder of an editable vLLM or verl.
    sys.meta_path.append(_FolderFinder(folder))


class _FolderFinder:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        # A submodule comes from its own package or not at all.
        return PathFinder.find_spec(name, [self._folder]) if path is None else None
