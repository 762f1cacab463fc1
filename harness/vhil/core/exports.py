"""Makes a public module lazy: every child and every pytest in the environment imports `vhil`."""

import ast
import importlib
import sys
from pathlib import Path
from typing import Any


def exported(module_name: str, name: str) -> Any:
    """Makes the import that the module shows to type checkers."""
    module = sys.modules[module_name]
    if name in module.__all__:
        for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module:
                for alias in node.names:
                    if name == (alias.asname or alias.name):
                        return getattr(importlib.import_module(node.module), alias.name)
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
