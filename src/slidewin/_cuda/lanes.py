"""A thread finds its work by unravelling its number into a coordinate for each axis, the fastest in memory first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._core import ceil_div
from slidewin._cuda.launch import THREADS, fixed


class Digit(NamedTuple):
    """A digit counts up to `extent`. For n below 2^31, n // extent is n * (2^31 + 2^30 + magic) >> shift."""

    extent: int
    magic: int
    shift: int


class Lanes(NamedTuple):
    """The lanes are a box of `total` items. `places[axis]` is the digit that holds an axis, or -1 if it is always 0."""

    total: int
    digits: tuple[Digit, ...]
    places: tuple[tl.constexpr, ...]

    @property
    def blocks(self) -> int:
        """So many thread blocks give each item a thread."""
        return ceil_div(self.total, THREADS.value)


_MAGIC_BIAS = tl.constexpr(2**31 + 2**30)  # centres the multiplier's range, 2^31 to 2^32, on a small signed integer


def _digit(extent: int) -> Digit:
    shift = 31 + (extent - 1).bit_length()
    return Digit(extent, ceil_div(1 << shift, extent) - _MAGIC_BIAS.value, shift)


def lanes_over(extents: Sequence[int], order: Sequence[int]) -> Lanes:
    """Returns lanes over the axes in `order`, the fastest first."""
    order = list(order) or [0]
    places = tuple(order.index(axis) if axis in order else -1 for axis in range(len(extents)))
    digits = tuple(_digit(extents[axis]) for axis in order)
    return Lanes(math.prod(extents[axis] for axis in order), digits, fixed(places))


@triton.jit
def _quotient(number: tl.tensor, by: Digit) -> tl.tensor:
    if number.dtype == tl.int64:
        quotient = number // by.extent
    else:
        multiplier = (tl.cast(by.magic, tl.uint32) + _MAGIC_BIAS).to(tl.uint64)
        quotient = (number.to(tl.uint32).to(tl.uint64) * multiplier >> tl.cast(by.shift, tl.uint64)).to(tl.int32)
    return quotient


@triton.jit
def unravel(number: tl.tensor, lanes: Lanes) -> tl.tuple:
    """Returns the coordinates of item `number`. Past the total, the slowest one runs out of range."""
    digits: tl.tuple = ()
    for place in tl.static_range(len(lanes.digits) - 1):
        rest = _quotient(number, lanes.digits[place])
        digits += (number - rest * lanes.digits[place].extent,)
        number = rest
    digits += (number, number * 0)
    return [digits[place] for place in lanes.places]


@triton.jit
def block_number(lanes: Lanes) -> tl.tensor:
    """Returns this thread block's number in 32 or 64 bits, like the launch's run-time integers."""
    return tl.program_id(0).to(lanes.total.dtype)  # type: ignore[attr-defined]


@triton.jit
def locate(lanes: Lanes, count: tl.constexpr) -> tl.tuple:
    """Returns the coordinates of this thread block's `count` items, as columns, and which of the items exist."""
    number = block_number(lanes) * count + tl.arange(0, count)[:, None]
    return unravel(number, lanes), number < lanes.total


@triton.jit
def dot(place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Returns the offset of the element with these coordinates."""
    offset = place[0] * strides[0]
    for axis in tl.static_range(1, len(strides)):
        offset += place[axis] * strides[axis]
    return offset


@triton.jit
def offset_at(position: tl.tuple, plane: tl.tuple, strides: tl.tuple, vector: tl.constexpr) -> tl.tensor:
    """Returns the offset of a `position` along the window axes, in a `plane` whose channel is counted in vectors."""
    offset = plane[3] * vector * strides[3]
    for axis in tl.static_range(len(strides)):
        if axis != 3:
            offset += (position[axis] if axis < 3 else plane[axis]) * strides[axis]
    return offset


@triton.jit
def inside(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Whether 0 <= position < length. This takes one comparison."""
    unsigned: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    return position.to(unsigned) < tl.cast(length, unsigned)


@triton.constexpr_function
def _log2(value: int) -> int:
    return value.bit_length() - 1


@triton.jit
def aligned(offset: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Returns an offset that is known to be a multiple of `width`, in a form that lets the compiler see that too."""
    return (offset >> _log2(width)) * width


@triton.jit
def vector_at(pointer: tl.tensor, offset: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Returns pointers to `width` neighbours from each of a column of aligned offsets."""
    return pointer + aligned(offset, width) + tl.arange(0, width)[None, :]


@triton.jit
def element_at(
    pointer: tl.tensor, position: tl.tuple, plane: tl.tuple, strides: tl.tuple, vector: tl.constexpr
) -> tl.tensor:
    """Returns pointers to a vector of channels, at a `position` along the window axes of the given `plane`."""
    return vector_at(pointer, offset_at(position, plane, strides, vector), vector)
