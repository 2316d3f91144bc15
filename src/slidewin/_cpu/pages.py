"""Huge pages for large results, whose page faults would else cost more than the kernel."""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

_HUGE_PAGE = 2 << 20


def advise_huge_pages(address: int, size: int) -> None:
    """A hint for the whole huge pages inside a buffer. Where the system takes none, nothing happens."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(start, end - start, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
