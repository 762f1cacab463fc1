"""Sees whether a test's own function is entered, which an option or a plugin can prevent."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

import pytest


def code_of(item: pytest.Item) -> CodeType | None:
    return getattr(getattr(item, "function", None), "__code__", None)


class Witness:
    def __init__(self) -> None:
        self.body_ran = False

    @contextlib.contextmanager
    def watching(self, body: CodeType | None) -> Iterator[None]:
        if body is None or sys.getprofile():  # Such as a doctest, or under a user's own profiler.
            self.body_ran = True
            yield
            return

        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if self.body_ran or frame.f_code is body:
                self.body_ran = True
                sys.setprofile(None)  # So the test itself runs at full speed.

        threading.setprofile(on_event)
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
