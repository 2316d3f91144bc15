"""Large CPU results, on storage that is reused or at least has huge pages."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from slidewin._arrays.tensors import internals
from slidewin._core import reuse
from slidewin._core.window import Shape, round_up

_HUGE_PAGE = 2 << 20


class StorageBlock(reuse.Block[UntypedStorage]):
    """It has exactly its tensor's size, since `torch.save` writes a whole storage."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.memory = UntypedStorage(size, device="cpu")
        self._address = self.memory.data_ptr()
        _advise_huge_pages(self._address, size)

    def references(self) -> int:
        """From Python, and from tensors."""
        assert internals.storage_use_count is not None
        tensors = internals.storage_use_count(self.memory._cdata)
        return super().references() + tensors

    def is_intact(self) -> bool:
        """A storage can be resized or moved to shared memory, and `numpy()` fixes its size for ever."""
        storage = self.memory
        return storage.nbytes() == self.size and storage.resizable() and storage.data_ptr() == self._address


def empty_large(shape: Shape, strides: Shape, dtype: torch.dtype, size: int) -> Tensor:
    can_reuse = internals.storage_use_count is not None
    storage = reuse.allocate(StorageBlock, size) if can_reuse else StorageBlock(size).memory
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides).data  # whose version is 0


def _advise_huge_pages(address: int, size: int) -> None:
    """A hint for the whole huge pages inside a buffer. Where the system takes none, nothing happens."""
    start, end = round_up(address, _HUGE_PAGE), (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(start, end - start, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
