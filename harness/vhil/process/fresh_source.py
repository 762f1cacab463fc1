"""Keeps cached bytecode from hiding an edit."""

from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any


def compile_files_changed_after(seconds: str) -> None:
    """A start-up hook. Python's own check misses an edit of the same size in the same second."""
    path_stats = SourceFileLoader.path_stats

    def stats_unless_changed(loader: Any, path: str) -> Any:
        if Path(path).stat().st_ctime > float(seconds):
            raise OSError  # The loader then neither reads the cache nor writes it.
        return path_stats(loader, path)

    SourceFileLoader.path_stats = stats_unless_changed  # type: ignore[assignment]
