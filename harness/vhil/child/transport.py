"""Tells which transport verl's sender used from what it did, not from its flags."""

import contextlib
import time
from collections.abc import Iterator
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any
from unittest import mock

import zmq

from vhil.core.attach import missing
from vhil.core.engine_spec import Sent


@contextlib.contextmanager
def watching_sender() -> Iterator[Sent]:
    """It is filled in on leaving."""
    sent, began = Sent(), time.monotonic()
    segments: list[Path] = []
    messages: list[bytes] = []
    open_segment, send = SharedMemory.__init__, zmq.Socket.send

    def note_segment(segment: SharedMemory, *args: Any, **kwargs: Any) -> None:
        open_segment(segment, *args, **kwargs)
        segments.append(Path("/dev/shm", segment.name))

    def note_message(socket: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        messages.append(bytes(data)[:1024])
        return send(socket, data, *args, **kwargs)

    with (
        mock.patch.object(SharedMemory, "__init__", note_segment),
        mock.patch.object(zmq.Socket, "send", note_message),
    ):
        yield sent
    # The first message offers the bucket. A tensor's handle names the function that rebuilds it.
    by_handle = bool(messages) and b"rebuild_" in messages[0]
    if messages and not by_handle and not segments:
        raise missing("transport that vhil can recognise in verl's sender")
    sent.seconds = time.monotonic() - began
    sent.transport = "device_ipc" if by_handle else "shared_memory" if segments else None
    sent.buckets = max(len(messages) - 1, 0)
    sent.left_behind = [str(segment) for segment in segments if segment.exists()]
