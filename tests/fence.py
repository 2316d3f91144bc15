"""Buffers that lie against a protected page."""

import ctypes
import mmap

import numpy as np
import torch

import geometry

MARGIN = 1 << 20
"""Protected bytes on either side, enough to catch an access that is whole rows away."""


def protect(memory, access):
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size), access):
        raise OSError("mprotect failed")


class Fence:
    """Makes buffers that touch a protected page at one end."""

    def __init__(self, at_end):
        self.at_end = at_end

    def pages(self, size):
        """Accessible pages, and `size` bytes at one end of them."""
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * MARGIN), np.uint8)
        protect(whole[:MARGIN], 0)
        protect(whole[-MARGIN:], 0)
        pages = whole[MARGIN:-MARGIN]
        return pages, pages[room - size :] if self.at_end else pages[:size]

    def array(self, x, writable=False):
        """A copy of `x` with the same strides."""
        spans = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
        pages, memory = self.pages(sum(map(abs, spans)) + x.itemsize)
        copy = np.ndarray(x.shape, x.dtype, memory, -sum(span for span in spans if span < 0), x.strides)
        copy[...] = x
        if not writable:
            protect(pages, mmap.PROT_READ)
        return copy

    def tensor(self, x, writable=False):
        bits = self.array(x, writable).view(f"i{x.itemsize}")
        return torch.from_numpy(bits).view(getattr(torch, x.dtype.name))

    def result(self, shape, dtype):
        return self.tensor(geometry.poisoned(shape, dtype), writable=True)

    def scratch(self, size):
        pages, _ = self.pages(max(size, 1))
        return pages.ctypes.data, size, pages
