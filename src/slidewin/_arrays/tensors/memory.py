"""New CPU results are made here. Large ones lie on storage that is reused or at least has huge pages."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from slidewin._arrays.tensors import internals
from slidewin._arrays.tensors.kinds import DTYPES
from slidewin._core import Form, Shape, reuse, round_up
from slidewin._core.memory import dense_strides

_HUGE_PAGE = 2 << 20


class Blueprint(NamedTuple):
    """A blueprint is a result's form in PyTorch's terms, so that a call need not convert anything."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    nbytes: int

    @staticmethod
    def of(form: Form) -> Blueprint:
        return Blueprint(form.shape, dense_strides(form.shape, form.order), DTYPES[form.dtype], form.nbytes)


def new_tensor(blueprint: Blueprint) -> Tensor:
    shape, strides, dtype, size = blueprint
    if size < reuse.REUSED_FROM:
        return internals.empty_on_cpu(shape, strides, dtype)
    return reuse.borrow(StorageBlock, size, lambda block: block.lend(blueprint))


class _Released(UntypedStorage):
    """A storage has this class while its block lets go of it. If the storage then dies, it hands itself back."""

    hand_back: Callable[[UntypedStorage], None] | None = None

    def __del__(self) -> None:
        if self.hand_back is not None:
            self.hand_back(self)


class StorageBlock(reuse.Block):
    """A result's owner is its storage, which is an ordinary one of exactly its size: it can be resized and saved.

    PyTorch keeps a storage's Python object alive for as long as any tensor uses it. So the block learns that the last
    result is gone by letting go of that object, and seeing it die. Python reports that only once for each object, so
    the memory then moves to a new storage.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._storage: UntypedStorage | None = UntypedStorage(size, device="cpu")
        _advise_huge_pages(self._storage.data_ptr(), size)

    def is_intact(self) -> bool:
        """A storage can be resized or moved to shared memory, and `numpy()` fixes its size for ever."""
        storage = self._storage
        return storage is not None and storage.nbytes() == self.size and storage.resizable() and not storage.is_shared()

    def lend(self, blueprint: Blueprint) -> Tensor | None:
        if not (self._is_last_holder() and self.is_intact()) or self._storage is None:
            return None
        shape, strides, dtype, _ = blueprint
        # A lazy clone shares the memory until it is written to. It then takes that over, if its original has gone.
        tensor = internals.lazy_clone(internals.empty_on_cpu((0,), (1,), dtype).set_(self._storage, 0, shape, strides))
        self._storage = tensor.untyped_storage()
        tensor.data_ptr()  # which counts as a write
        return tensor

    def _is_last_holder(self) -> bool:
        """Lets go of the storage, and takes it back whether it has died or not."""
        storage, self._storage = self._storage, None
        if storage is None:
            return False
        dead: list[UntypedStorage] = []
        survivor = weakref.ref(storage)
        try:
            storage.__class__, vars(storage)["hand_back"] = _Released, dead.append
            del storage
        finally:
            self._storage = storage = survivor()
            if storage is not None:
                storage.__class__ = UntypedStorage
                vars(storage).pop("hand_back", None)
        return bool(dead)


def _advise_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages wherever whole ones fit in a buffer. If the system takes no such hint, nothing happens."""
    start, end = round_up(address, _HUGE_PAGE), (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(start, end - start, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
