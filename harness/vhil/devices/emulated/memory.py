"""The driver's half of vLLM's sleep allocator, under the names that `cumem.py` calls it by.

An address stays reserved while its memory is unmapped, and touching it then is a fault. Mapped
again, it holds neither its old contents nor zeros.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Handle = tuple[int, int, int, int]
"""Device, size, address and the driver's own handle, as vLLM keeps them."""

# About 12 as a float. Not NaN, which even a sound kernel may spread from slots that it masks.
_GARBAGE = 0x41
_NO_ACCESS = 0
_DEVICE_BYTES = 64 << 30
_libc = ctypes.CDLL(None, use_errno=True)
_mapped: dict[int, int] = {}

cumem_available = True
libcudart = SimpleNamespace(cudaMemcpy=ctypes.memmove)


def python_unmap_and_release(device: int, size: int, address: int, handle: int) -> None:
    if _mapped.pop(address, None) is None:
        raise RuntimeError(f"invalid argument (emulated): {address:#x} is not mapped")
    _call("madvise", address, size, mmap.MADV_DONTNEED)
    _call("mprotect", address, size, _NO_ACCESS)


def python_create_and_map(device: int, size: int, address: int, handle: int) -> None:
    if address in _mapped:
        raise RuntimeError(f"invalid argument (emulated): {address:#x} is mapped already")
    _call("mprotect", address, size, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memset(address, _GARBAGE, size)
    _mapped[address] = size


def get_memory_info(device: Any = None) -> tuple[int, int]:
    """Free and total bytes. The host's own figures move with every other process."""
    return _DEVICE_BYTES - sum(_mapped.values()), _DEVICE_BYTES


@contextlib.contextmanager
def use_memory_pool_with_allocator(
    on_malloc: Callable[[Handle], None], on_free: Callable[[int], Handle]
) -> Iterator[tuple[Any, None]]:
    with _Pool(on_malloc, on_free):
        # Memory is freed with its tensor, so the pool never has any to spare.
        yield SimpleNamespace(snapshot=list), None


class _Pool(TorchDispatchMode):
    """Moves each new tensor to pages of its own."""

    def __init__(self, on_malloc: Callable[[Handle], None], on_free: Callable[[int], Handle]):
        super().__init__()
        self._on_malloc, self._on_free = on_malloc, on_free

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        # `torch.tensor` fills its memory first, and then shows it to this operator.
        inputs = [] if func is torch.ops.aten.lift_fresh.default else tree_leaves((args, kwargs))
        given = {storage.data_ptr() for storage in map(_storage, inputs) if storage}
        for tensor in tree_leaves(results):
            if (storage := _storage(tensor)) and storage.data_ptr() not in given:
                pages = self._allocate(storage.nbytes()).copy_(storage)
                tensor.set_(pages, tensor.storage_offset(), tensor.shape, tensor.stride())
        return results

    def _allocate(self, size: int) -> Any:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        address = storage.data_ptr()
        _mapped[address] = size
        self._on_malloc((0, size, address, 0))
        weakref.finalize(pages, self._free, address).atexit = False
        return storage

    def _free(self, address: int) -> None:
        _mapped.pop(address, None)
        self._on_free(address)


def _storage(value: Any) -> Any:
    """False unless it is some memory on the device."""
    storage = value.untyped_storage() if isinstance(value, torch.Tensor) else value
    return isinstance(storage, torch.UntypedStorage) and storage.device.type == "cpu" and storage


def _call(name: str, address: int, size: int, flag: int) -> None:
    if getattr(_libc, name)(ctypes.c_void_p(address), ctypes.c_size_t(size), flag):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
