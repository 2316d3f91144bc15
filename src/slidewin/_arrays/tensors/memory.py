"""New CPU results. Large ones lie on storage that is reused or at least has huge pages."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, is_inference_mode_enabled

from slidewin._arrays.tensors import internals
from slidewin._arrays.tensors.kinds import DTYPES
from slidewin._core import reuse
from slidewin._core.memory import Form, dense_strides
from slidewin._core.window import Shape, round_up

_HUGE_PAGE = 2 << 20


class LargeStorage:
    """It has exactly its tensor's size, since `torch.save` writes a whole storage.

    It keeps a tensor like the last that it gave, because a shallow copy of that is far quicker than a new one.
    """

    __slots__ = ("_form", "_template", "storage")

    def __init__(self, size: int) -> None:
        self.storage = UntypedStorage(size, device="cpu")
        _advise_huge_pages(self.storage.data_ptr(), size)
        self._form: tuple[object, ...] = ()
        self.tensor((size,), (1,), torch.uint8)

    def tensor(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        form = shape, strides, dtype, is_inference_mode_enabled()
        if form != self._form:
            self._template = torch.empty(0, dtype=dtype, device="cpu").set_(self.storage, 0, shape, strides)
            self._form = form
        return self._template.data  # whose version is 0


class StorageBlock(reuse.Block[LargeStorage]):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.memory = LargeStorage(size)
        self._address = self.memory.storage.data_ptr()

    def references(self) -> int:
        """From a call that has just been given it, from Python, and from tensors."""
        assert internals.storage_use_count is not None
        tensors = internals.storage_use_count(self.memory.storage._cdata)
        return super().references() + reuse.references_to(self.memory.storage) + tensors

    def is_intact(self) -> bool:
        """A storage can be resized or moved to shared memory, and `numpy()` fixes its size for ever."""
        storage = self.memory.storage
        return storage.nbytes() == self.size and storage.resizable() and storage.data_ptr() == self._address


class Blueprint(NamedTuple):
    """Of a result."""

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
    can_reuse = internals.storage_use_count is not None
    memory = reuse.allocate(StorageBlock, size) if can_reuse else LargeStorage(size)
    return memory.tensor(shape, strides, dtype)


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
