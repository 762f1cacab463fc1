"""A child's main loop: runs the calls that it is sent."""

import contextlib
import inspect
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from vhil.core import errors, secrets
from vhil.core.attach import reinterpreted
from vhil.core.messages import UNPICKLABLE, Call, Host, OnHosted, Raised, Request, Returned
from vhil.process.failures import summarise
from vhil.process.loading import function_of

R = TypeVar("R")


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    hosted: object = None
    while True:
        try:
            request: Request = channel.recv()
        except (EOFError, ConnectionError):
            return
        reply: Returned[Any] | Raised
        try:
            if isinstance(request, Host):
                hosted, reply = perform(request.call), returned(None)
            elif isinstance(request, OnHosted):
                reply = returned(perform(request.call, hosted))
            else:
                reply = returned(perform(request))
        except BaseException as error:
            reply = describe(error)
        channel.send(reply)


def perform(call: Call[R], *first: object) -> R:
    """`first` goes before the call's own arguments."""
    function = function_of(call)
    args, kwargs = pickle.loads(call.arguments)
    try:
        result: R = function(*first, *args, **kwargs)
    except TypeError as error:
        # With no frame of its own, it was never entered. Triage would call that API drift.
        entered = error.__traceback__ and error.__traceback__.tb_next
        if entered or not (isinstance(call.source, Path) and inspect.isfunction(function)):
            raise
        raise errors.UsageError(f"{error}. Check the test's call of this workload.") from None
    return result


def returned(value: R) -> Returned[R]:
    try:
        return Returned(pickle.dumps(value))
    except UNPICKLABLE as error:
        raise errors.UsageError(
            f"a workload's result cannot be sent back: {error}. Return plain data or NumPy arrays."
        ) from None


def describe(error: BaseException) -> Raised:
    text = "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError):  # The disk may be full.
        print(text, file=sys.stderr, flush=True)
    secrets.remember()
    if isinstance(error := reinterpreted(error), errors.VhilError | errors.Mismatch):
        kind = next(c for c in type(error).__mro__ if c.__module__ == errors.__name__)
        return Raised(str(error), text, kind, secrets.known())
    return Raised(summarise(error), text, None, secrets.known())


if __name__ == "__main__":
    serve(int(sys.argv[1]))
