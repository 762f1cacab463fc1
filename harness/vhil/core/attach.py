"""Finds the parts of the stack that vhil calls, by probing rather than by version number."""

import errno
import importlib
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from vhil.core.errors import CannotAttach, UsageError

_OWN_CODE = str(Path(__file__).parents[1])
# These run a suite's code, or in a wheel hold it. Its mistakes are not drift in the stack.
_CALLERS = tuple(f"{_OWN_CODE}/{name}/" for name in ("process", "faults", "suites"))
_CACHES = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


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
        raise missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls to the method now go to `wrapper(method, *args, **kwargs)`."""
    method = member(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


def reinterpreted(error: BaseException) -> BaseException:
    """A name or an argument that the stack refuses in vhil's own call is no fault of the stack."""
    if isinstance(error, OSError) and _is_locked_out_of_a_cache(error):
        return UsageError(f"cannot use {error.filename}: {error.strerror}. Make it writable.")
    frames = traceback.extract_tb(error.__traceback__)
    # A hook's wrapper passes on a call that the stack made, and is innermost if that is wrong.
    ours = bool(frames) and _is_own(frames[-1].filename)
    ours = ours and "*args" not in (frames[-1].line or "")
    refused = isinstance(error, AttributeError) and "NoneType" not in str(error)
    refused = refused or (isinstance(error, TypeError) and "argument" in str(error))
    return missing(f"match for a call of vhil's ({error})") if ours and refused else error


def _is_own(file: str) -> bool:
    return file.startswith(_OWN_CODE + os.sep) and not file.startswith(_CALLERS)


def _is_locked_out_of_a_cache(error: OSError) -> bool:
    # A container's HOME may be `/`, which holds everything.
    folders = [folder for name in _CACHES if (folder := os.environ.get(name, "").rstrip("/"))]
    inside = any(Path(str(error.filename)).is_relative_to(folder) for folder in folders)
    return inside and error.errno in (errno.EROFS, errno.EACCES)


def missing(what: str) -> CannotAttach:
    return CannotAttach(
        f"vhil cannot attach to this stack, which has no {what}. This is no verdict on the stack."
    )
