"""A child's main loop: runs the calls that it is sent."""

import contextlib
import functools
import importlib.util
import os
import pickle
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from vhil.core import secrets
from vhil.core.attach import reinterpreted
from vhil.core.errors import VhilError
from vhil.core.messages import Call, Raised
from vhil.process.failures import summarise


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    hosted: Any = None
    while True:
        try:
            request = channel.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            call: Call = pickle.loads(request)
            is_method = call.function.startswith(".")
            function = getattr(hosted, call.function[1:]) if is_method else resolve(call.function)
            result = function(*call.args, **call.kwargs)
            if call.host:
                hosted, result = result, None
            reply = pickle.dumps(result)
        except BaseException as error:
            reply = pickle.dumps(_describe(error))
        channel.send_bytes(reply)


def resolve(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        return functools.reduce(getattr, name.split("."), _load_file(Path(source)))
    return pkgutil.resolve_name(reference)


@functools.cache
def _load_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"vhil_{path.parent.name}_{path.stem}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _describe(error: BaseException) -> Raised:
    text = "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError):  # The disk may be full.
        print(text, file=sys.stderr, flush=True)
    secrets.remember()
    if isinstance(error := reinterpreted(error), VhilError):
        kind = next(c for c in type(error).__mro__ if c.__module__ == VhilError.__module__)
        return Raised(str(error), text, kind.__name__, secrets.known())
    return Raised(summarise(error), text, None, secrets.known())


if __name__ == "__main__":
    serve(int(sys.argv[1]))
