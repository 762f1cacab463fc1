"""Counts a process's tensors against the size of a card, which the target's profile sets."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SIZE_VARIABLE = "VHIL_EMULATED_CARD_MB"


class Card(TorchDispatchMode):
    """Counting slows every operator, so it is on only in an engine that sizes its own cache."""

    def __init__(self) -> None:
        super().__init__()
        self.is_counting = False
        self.allocated = self.peak = 0
        self._counted: set[int] = set()

    @property
    def size(self) -> int:
        return int(os.environ.get(SIZE_VARIABLE) or 512) << 20

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        given = {id(each) for each in _storages((args, kwargs))}
        self._count(each for each in _storages(results) if id(each) not in given)
        return results

    def hold(self, values: Any) -> None:
        """For what a graph keeps, since compiled code allocates where no mode sees it."""
        if self.is_counting:
            self._count(_storages(values))

    def _count(self, storages: Iterable[Any]) -> None:
        for storage in storages:
            if id(storage) in self._counted:
                continue
            size = storage.nbytes()
            if self.allocated + size > self.size:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory (emulated). Tried to allocate {size / 2**20:.2f} MiB, on "
                    f"a card of {self.size >> 20} MiB ({SIZE_VARIABLE})."
                )
            self._counted.add(id(storage))
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._free, id(storage), size).atexit = False

    def _free(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.allocated -= size

    def stand_in_for_the_allocator(self) -> None:
        self.is_counting = True
        accelerator = torch.accelerator
        accelerator.get_memory_info = lambda device=None: (self.size - self.allocated, self.size)
        accelerator.memory_reserved = lambda device=None: self.allocated
        accelerator.memory_stats = lambda device=None: {"allocated_bytes.all.peak": self.peak}
        accelerator.reset_peak_memory_stats = lambda device=None: self._reset_peak()

    def _reset_peak(self) -> None:
        self.peak = self.allocated


def _storages(values: Any) -> list[Any]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return [storage for storage in storages if storage.device.type == "cpu"]


card = Card()
