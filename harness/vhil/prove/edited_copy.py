"""Puts an edited copy of an installed package first on `PYTHONPATH`."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def edited_copy(file: str, edit: Callable[[str], str]) -> Iterator[bool]:
    """`file` starts with its package. Yields whether the edit changed anything."""
    package = Path(file).parts[0]
    spec = importlib.util.find_spec(package)
    installed = Path(spec.origin).parent if spec and spec.origin else None
    if installed is None or not (installed.parent / file).is_file():
        yield False
        return
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(installed, Path(folder, package), copy_function=os.symlink)
        copy = Path(folder, file)
        source = copy.read_text()
        copy.unlink()  # Or the write would go through the link, into the installed file.
        copy.write_text(edited := edit(source))
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, PYTHONPATH=search_path):
            yield edited != source
