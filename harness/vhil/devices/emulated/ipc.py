"""Device IPC. A handle is plain data that names the sender's memory, for as long as that lives."""

import os
from pathlib import Path
from typing import Any

import torch


def reduce_tensor(tensor: Any) -> tuple[Any, tuple[Any, ...]]:
    """The device is the seventh argument, as in torch's, where receivers put their own."""
    # This leaves no name in /dev/shm, so nothing outlives a process that is killed.
    descriptor, size = tensor.untyped_storage()._share_fd_cpu_()
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    path, inode = Path(f"/proc/{os.getpid()}/fd/{descriptor}"), os.fstat(descriptor).st_ino
    return rebuild_tensor, (*layout, path, inode, 0, size)


def rebuild_tensor(
    shape: Any, stride: Any, offset: int, dtype: Any, path: Path, inode: int, device: int, size: int
) -> Any:
    if not path.exists() or path.stat().st_ino != inode:
        raise RuntimeError("invalid resource handle (emulated): the sender has freed this memory")
    with path.open("r+b") as memory:
        storage = torch.UntypedStorage._new_shared_fd_cpu(memory.fileno(), size)
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, stride)
