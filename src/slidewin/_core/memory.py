"""How arrays lie in memory: the order of their axes, and whether they overlap."""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._core.dtypes import ITEMSIZE, DType
from slidewin._core.window import Shape

WIDEST_ALIGNMENT = 16
"""No kernel is planned for more."""

_HEADER = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


class Layout(NamedTuple):
    """A layout is all that a program may know of an array. The strides are in bytes."""

    dtype: DType
    shape: Shape
    strides: Shape
    alignment: int = WIDEST_ALIGNMENT
    """The first element's address is a multiple of this. Only CUDA kernels depend on it."""

    @property
    def bounds(self) -> tuple[int, int]:
        """Returns the lowest byte that it touches and the one past its highest, counted from its first element."""
        return (0, 0) if 0 in self.shape else reach(self.shape, self.strides, ITEMSIZE[self.dtype])


class Form(NamedTuple):
    """A form is an array that is expected or has yet to be made. `order` lists its axes, outermost in memory first."""

    dtype: DType
    shape: Shape
    order: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, dense_strides(self.shape, self.order, ITEMSIZE[self.dtype]))


def contiguous(dtype: DType, shape: Shape) -> Form:
    return Form(dtype, shape, tuple(range(len(shape))))


def address_of(array: NDArray[np.generic]) -> int:
    """Returns `array.ctypes.data` at a fifth of the cost: in NumPy's stable ABI it follows the object's header."""
    return _word_at(id(array) + _HEADER).value


def axis_order(shape: Shape, strides: Shape) -> Shape:
    """Returns the axes from outermost to innermost. A broadcast axis keeps its logical place."""
    movable = [dim for dim, stride in enumerate(strides) if stride != 0]
    ordered = sorted(movable, key=lambda dim: (-abs(strides[dim]), shape[dim] == 1))
    if len(movable) == len(shape):
        return tuple(ordered)
    return tuple(ordered.pop(0) if dim in movable else dim for dim in range(len(shape)))


def dense_strides(shape: Shape, order: Shape, itemsize: int = 1) -> Shape:
    """Returns the strides of an array without gaps whose axes lie in `order`."""
    strides = [0] * len(shape)
    step = itemsize
    for dim in reversed(order):
        strides[dim] = step
        step *= max(1, shape[dim])
    return tuple(strides)


def reach(shape: Shape, strides: Shape, itemsize: int = 1) -> tuple[int, int]:
    """Returns the lowest offset that a non-empty array touches and the one past its highest, from its first element."""
    lowest, end = 0, itemsize
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            lowest += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return lowest, end


def may_overlap_itself(shape: Shape, strides: Shape, itemsize: int = 1) -> bool:
    """Whether two elements could share memory, as they do in a broadcast array."""
    covered = itemsize
    for stride, size in sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1):
        if stride < covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False
