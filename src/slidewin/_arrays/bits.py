"""Repeated or masked binary morphology on NumPy arrays.

The array is packed into bits, with enough border after each row and plane that a tap is one offset for all of them. So
a step reads an eighth of the bytes, and mostly finds those in the cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._arrays import ndarrays
from slidewin._core import Shape, ceil_div, round_up
from slidewin._core.memory import dense_strides
from slidewin._core.window import Integers
from slidewin._ops.bits import BLOCK_BYTES, BitMorphology

Bytes = NDArray[np.uint8]
Bools = NDArray[np.bool_]

_MOST_STEPS = 32
"""After so many steps, a call looks whether anything still changes."""


class Morphology(NamedTuple):
    taps: Integers
    """Each tap has a row of offsets."""
    grows: bool
    border: bool
    iterations: int
    """Below 1, it goes on until nothing changes."""


class _Packing:
    def __init__(self, shape: Shape, taps: Integers) -> None:
        *outer, row = (abs(taps).max(axis=0, initial=0) + shape).tolist()
        self._shape, self._padded = shape, (*outer, ceil_div(row, 8))
        *pitches, _ = dense_strides(self._padded, tuple(range(len(shape))), 8)
        self.offsets = taps.dot([*pitches, 1]).astype(np.int64)
        self.margin = round_up(int(abs(self.offsets).max(initial=0)) // 8 + 16, BLOCK_BYTES)
        self.nbytes = 2 * self.margin + round_up(math.prod(self._padded), BLOCK_BYTES)

    def packed(self, x: Bools) -> Bytes:
        """The array may be a single row, which then stands for all."""
        flat = np.zeros(self.nbytes, np.uint8)
        self._inside(flat)[...] = np.packbits(x, axis=-1, bitorder="little")
        return flat

    def unpacked(self, flat: Bytes) -> Bools:
        return np.unpackbits(self._inside(flat), axis=-1, count=self._shape[-1], bitorder="little").view(np.bool_)

    def _inside(self, flat: Bytes) -> Bytes:
        padded = flat[self.margin : self.margin + math.prod(self._padded)].reshape(self._padded)
        return padded[(*map(slice, self._shape[:-1]), slice(ceil_div(self._shape[-1], 8)))]


def iterated(morphology: Morphology, x: Bools, mask: Bools | None) -> Bools:
    shape, x = np.shape(x), np.atleast_1d(x)
    if not x.size:
        return np.zeros(shape, np.bool_)
    # A tap from further away than this reads the border, wherever its output lies.
    packing = _Packing(x.shape, morphology.taps.clip(np.negative(x.shape), x.shape))
    bits, inside = packing.packed(x), packing.packed(np.ones(x.shape[-1], np.bool_))
    if morphology.border:
        bits |= ~inside
    may_change = inside if mask is None else packing.packed(np.atleast_1d(mask))
    left, batches, earlier = morphology.iterations if morphology.iterations > 0 else math.inf, 0, bits
    while left:
        steps = int(min(left, _MOST_STEPS))
        op = BitMorphology(packing.nbytes, packing.margin, packing.offsets.tobytes(), morphology.grows, steps)
        bits, *before = ndarrays.run(op, bits, may_change)  # type: ignore[assignment]
        left, batches = left - steps, batches + 1
        if left and np.array_equal(bits, before[0]):
            break
        if left == math.inf and np.array_equal(bits, earlier):
            raise RuntimeError("the iterations go round in a cycle and would never end; give their number")
        earlier = bits if batches.bit_count() == 1 else earlier  # which finds a cycle of any length
    return np.ascontiguousarray(packing.unpacked(bits)).reshape(shape)
