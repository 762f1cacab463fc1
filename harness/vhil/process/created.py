"""The sockets and `/dev/shm` files that a child's tree made, noted by the process that makes each.

Linux does not say who made a file, and to have it open or mapped shows nothing.
"""

import _posixshmem  # type: ignore[import-not-found]
import contextlib
import functools
import json
import os
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vhil.process.hooks import after_import

CREATED_VARIABLE = "VHIL_CREATED_FILE"
_SHARED_MEMORY = "/dev/shm/"


def note_creations() -> None:
    _posixshmem.shm_open = _noting_open(_posixshmem.shm_open, _segment)
    os.open = _noting_open(os.open, os.fsdecode)
    os.supports_dir_fd.add(os.open)
    _note_binds(socket.socket, "")
    after_import("zmq")(lambda zmq: _note_binds(zmq.Socket, "ipc://"))
    after_import("vllm.distributed.device_communicators.cpu_communicator")(_note_rank_buffers)
    if any("from multiprocessing.resource_tracker import main" in word for word in sys.orig_argv):
        # The tracker unlinks every segment that its clients opened, whoever made it.
        _posixshmem.shm_unlink = _unlink_own_segment


def _note(path: str, descriptor: int | None = None) -> None:
    """For the keeper to remove. Only for a file that the caller has just made."""
    with contextlib.suppress(OSError, KeyError):
        status = os.lstat(path) if descriptor is None else os.fstat(descriptor)
        with Path(os.environ[CREATED_VARIABLE]).open("a") as record:
            record.write(json.dumps([str(Path(path).absolute()), _identity(status)]) + "\n")


def remove_created(record: Path, only: str | None = None) -> None:
    """A file that has since taken the name of one of them is another's."""
    with contextlib.suppress(OSError), record.open() as lines:
        for line in lines:
            with contextlib.suppress(OSError, ValueError):
                path, identity = json.loads(line)
                if only in (None, path) and _identity(os.lstat(path)) == identity:
                    Path(path).unlink()


def _identity(status: os.stat_result) -> list[int]:
    # A disk gives a freed inode's number to the next file. tmpfs does not.
    made = status.st_mtime_ns if stat.S_ISSOCK(status.st_mode) else 0
    return [status.st_dev, status.st_ino, made]


def _segment(name: str) -> str:
    return _SHARED_MEMORY + name.lstrip("/")


def _unlink_own_segment(path: str) -> None:
    remove_created(Path(os.environ.get(CREATED_VARIABLE, os.devnull)), only=_segment(path))


def _noting_open(plain: Callable[..., int], locate: Callable[[Any], str]) -> Callable[..., int]:
    @functools.wraps(plain)
    def noting(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & os.O_CREAT and os.path.normpath(file := locate(path)).startswith(_SHARED_MEMORY):
            # Only an exclusive open that succeeds shows who made the file.
            with contextlib.suppress(FileExistsError):
                descriptor = plain(path, flags | os.O_EXCL, *args, **kwargs)
                _note(file, descriptor)
                return descriptor
        return plain(path, flags, *args, **kwargs)

    return noting


def _note_binds(kind: Any, scheme: str) -> None:
    plain = kind.bind

    @functools.wraps(plain)
    def bind(self: Any, addr: Any) -> Any:
        bound = plain(self, addr)
        if isinstance(addr, str | bytes) and (address := os.fsdecode(addr)).startswith(scheme):
            path = address.removeprefix(scheme)
            # An abstract address has no file, and neither has ZeroMQ's wildcard by that name.
            if path[:1] not in ("", "\0", "@", "*"):
                _note(path)
        return bound

    kind.bind = bind


def _note_rank_buffers(module: Any) -> None:
    """vLLM makes each rank's all-reduce buffer in C++, exclusively, and a killed rank leaves it."""
    group: Any = getattr(module, "_CPUSHMDistributed", None)
    if not (plain := getattr(group, "_init_cpu_shm", None)):
        return

    @functools.wraps(plain)
    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            path = _segment(f"{self.group_name}_{self.communicator.rank}")
        except AttributeError:
            return plain(self, *args, **kwargs)
        existed = os.path.lexists(path)
        handle = plain(self, *args, **kwargs)
        if not existed:
            _note(path)
        return handle

    group._init_cpu_shm = noting
