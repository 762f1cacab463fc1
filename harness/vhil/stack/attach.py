"""Finds the parts of the stack that vhil calls, by probing rather than by version number."""

import importlib
from typing import Any

from vhil.errors import CannotAttach


def hook(*candidates: str) -> Any:
    """The first `module:name` that exists. An import that fails inside the stack is let through."""
    for candidate in candidates:
        module_name, _, name = candidate.partition(":")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
        else:
            if hasattr(module, name):
                return getattr(module, name)
    raise missing(" or ".join(candidates))


def member(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise missing(f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def missing(what: str) -> CannotAttach:
    return CannotAttach(
        f"vhil cannot attach to this stack, which has no {what}. This is no verdict on the stack."
    )
