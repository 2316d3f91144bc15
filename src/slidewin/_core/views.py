"""Views of arrays, which cost nothing: all here is arithmetic on shapes, strides and offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.loops import Array, loops_of, merged
from slidewin._core.memory import axis_order
from slidewin._core.program import Buffer
from slidewin._core.window import Shape


def _view(array: Buffer, shape: Shape, strides: Shape) -> Buffer:
    return Buffer(array.number, array.dtype, shape, strides, array.alignment, array.offset)


def permuted(array: Buffer, dims: Sequence[int]) -> Buffer:
    shape, strides = (tuple([each[dim] for dim in dims]) for each in (array.shape, array.strides))
    return _view(array, shape, strides)


def transposed(array: Buffer) -> Buffer:
    """Exchanges the last two axes."""
    return permuted(array, (*range(len(array.shape) - 2), -1, -2))


def _moving_strides(array: Buffer) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]


def broadcast(array: Buffer, shape: Shape) -> Buffer:
    """Returns the array in this shape, with stride 0 along every axis on which it has one element."""
    strides = _moving_strides(array)
    return _view(array, shape, (*[0] * (len(shape) - len(strides)), *strides))


def canonical(array: Buffer) -> Buffer:
    """For comparing views: the stride of an axis of one element means nothing, and becomes 0."""
    return broadcast(array, array.shape)


def without_repeats(array: Buffer) -> Buffer:
    """Returns the array with one element along every axis on which it has stride 0."""
    shape = [size if stride else 1 for size, stride in zip(array.shape, array.strides, strict=True)]
    return _view(array, tuple(shape), array.strides)


def distinct_elements(array: Buffer) -> int:
    return math.prod([size for size, stride in zip(array.shape, array.strides, strict=True) if stride])


def lane_dim(array: Buffer) -> int | None:
    """Returns the axis along which its elements are neighbours."""
    itemsize = ITEMSIZE[array.dtype]
    for dim, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        if size > 1 and stride == itemsize:
            return dim
    return None


def is_contiguous_along(array: Array, dim: int) -> bool:
    return array.shape[dim] == 1 or array.strides[dim] == ITEMSIZE[array.dtype]


def order_with_innermost(array: Array, dim: int) -> Shape:
    """Returns the order of the array's axes, with this one moved to the end."""
    return *[each for each in order_of(array) if each != dim], dim


def order_of(array: Array) -> Shape:
    """Returns the axes from outermost to innermost."""
    return axis_order(array.shape, array.strides)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of each shape that have equally many elements. Axes of one element are left out."""
    old_dims, new_dims = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (old, new))
    groups = []
    while old_dims:
        joined, split = [old_dims.pop(0)], [new_dims.pop(0)]
        while difference := math.prod([old[dim] for dim in joined]) - math.prod([new[dim] for dim in split]):
            if difference < 0:
                joined.append(old_dims.pop(0))
            else:
                split.append(new_dims.pop(0))
        groups.append((joined, split))
    return groups


def reshaped(array: Buffer, shape: Shape) -> Buffer | None:
    """Returns the array in another shape, or None if no strides can do that."""
    strides = [0] * len(shape)
    moving = [(size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    if [size for size, _ in moving] == [size for size in shape if size > 1]:  # only axes of one element come or go
        return _view(array, shape, tuple([moving.pop(0)[1] if size > 1 else 0 for size in shape]))
    loops = loops_of(array.shape, (), [array])
    for joined, split in reshape_groups(array.shape, shape):
        run, *others = merged([loops[dim] for dim in joined])
        if others:
            return None
        (stride,) = run.strides
        for dim in reversed(split):
            strides[dim], stride = stride, stride * shape[dim]
    return _view(array, shape, tuple(strides))


class Correspondence:
    """A correspondence pairs each element of `source` with the one at the same index in `destination`."""

    def __init__(self, source: Buffer, destination: Buffer) -> None:
        self._source, self._destination = source, destination
        loops = loops_of(source.shape, (), [source, destination]).values()
        self._loops = merged(sorted(loops, key=lambda loop: -loop.strides[0]))

    def of(self, view: Buffer) -> Buffer | None:
        """Returns the partners of a view, or None unless it lies in the source and strides reach them.

        An offset in the source is a number with a digit for each loop. Partners are evenly spaced if no digit carries.
        """
        distances = [view.offset - self._source.offset, *_moving_strides(view)]
        repeats, moved = [1, *[size - 1 for size in view.shape]], [0] * len(distances)
        if distances[0] < 0:
            return None
        for extent, (source_stride, destination_stride) in self._loops:
            if not source_stride:
                return None
            highest = 0
            for number, distance in enumerate(distances):
                digit, distances[number] = divmod(distance, source_stride)
                moved[number] += digit * destination_stride
                highest += digit * repeats[number]
            if highest >= extent:
                return None
        if any(distances):
            return None
        offset = self._destination.offset + moved[0]
        return self._destination._replace(shape=view.shape, strides=tuple(moved[1:]), offset=offset)


def covers(view: Buffer, dense: Buffer) -> bool:
    """Whether a view of a dense array's storage holds each of its elements once."""
    if (view.shape, view.strides) == (dense.shape, dense.strides):
        return True
    if math.prod(view.shape) != math.prod(dense.shape):
        return False
    runs = merged(sorted(loops_of(view.shape, (), [view]).values(), key=lambda loop: -loop.strides[0]))
    return not runs or (len(runs) == 1 and runs[0].strides == (ITEMSIZE[view.dtype],))
