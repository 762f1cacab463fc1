"""Finds the parts of the stack that vhil calls, by probing rather than by version number."""

import importlib
from types import ModuleType
from typing import Any

from vhil.errors import CannotAttach


def import_if_present(name: str) -> ModuleType | None:
    """None if there is no such module. An import that fails inside it is let through."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def hook(*candidates: str) -> Any:
    """The first `module:name` that exists."""
    for candidate in candidates:
        module_name, _, name = candidate.partition(":")
        if (module := import_if_present(module_name)) and hasattr(module, name):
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
