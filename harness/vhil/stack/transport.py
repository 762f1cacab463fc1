"""Tells which transport verl's sender used from what it put on the wire, not from its flags."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import zmq


@contextlib.contextmanager
def watching_sender() -> Iterator[dict[str, Any]]:
    sent: dict[str, Any] = {"transport": None, "buckets": 0}
    segments: list[Path] = []
    send = zmq.Socket.send_pyobj

    def send_pyobj(socket: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        if sent["transport"] is None:
            # The first message is the bucket: a tensor's handle, or a segment's name.
            sent["transport"] = "device_ipc" if isinstance(message, tuple) else "shared_memory"
            if isinstance(message, dict) and "name" in message:
                segments.append(Path("/dev/shm", message["name"]))
        else:
            sent["buckets"] += 1
        return send(socket, message, *args, **kwargs)

    with mock.patch.object(zmq.Socket, "send_pyobj", send_pyobj):
        yield sent
    sent["left_behind"] = [str(segment) for segment in segments if segment.exists()]
