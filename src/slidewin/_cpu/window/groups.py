"""Groups of planes that are worth transposing, so that a kernel's lanes run across them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from slidewin._core import ITEMSIZE, Array, Layout, Loop, Shape, Window, ceil_div, maximum, minimum, opaque, round_up
from slidewin._core.loops import loops_of, merged
from slidewin._core.memory import dense_strides
from slidewin._cpu.jit import Target
from slidewin._cpu.jit.transpose import MOST_SIDE
from slidewin._cpu.loops.problem import by_stride

_GROUP_BYTES = 40 << 10
"""A group aims at this size, so that it stays near the first-level cache."""
_MOST_GROUP_BYTES = 512 << 10
_MOST_RELAID_BYTES = 2 << 20
"""Even the smallest group must fit these limits: the first for short rows, the second for a change of layout."""
BUSY_LANES = 0.65
"""A row that fills at most this share of its vectors' lanes gains from being transposed."""


def grouped(target: Target, window: Window, arrays: Sequence[Array], run: int, busy: float) -> Groups | None:
    """Returns the call's groups, if they pay: where rows of `run` elements would idle many lanes, or layouts differ.

    `arrays` are in the order of the kernel's pointers. A parameter has no shape, and a stride only along the channels.
    """
    lanes = target.vector_bytes // max(4, ITEMSIZE[arrays[0].dtype])
    is_short = run <= busy * round_up(run, lanes)
    inner_dim, *others = {_contiguous_dim(array) for array in arrays if array.shape}
    if inner_dim is not None and not others and not (inner_dim in window.dims and is_short):
        return None
    loops = merged(sorted(loops_of(window.shape, window.dims, arrays).values(), key=by_stride))
    if not loops or loops[-1].extent < MOST_SIDE:
        return None
    strides = loops[-1].strides
    planes = {
        number: tuple([array.shape[dim] for dim in window.dims]) for number, array in enumerate(arrays) if array.shape
    }
    copied = [number for number in planes if strides[number] != ITEMSIZE[arrays[number].dtype]]
    changes_layout = any(math.prod(plane) > 1 for number, plane in planes.items() if number not in copied)
    if not copied or not (changes_layout or is_short):
        return None
    plane_bytes = sum(math.prod(plane) * ITEMSIZE[arrays[number].dtype] for number, plane in planes.items())
    if plane_bytes * MOST_SIDE > (_MOST_RELAID_BYTES if changes_layout else _MOST_GROUP_BYTES):
        return None
    if not all(_is_dense(arrays[number], window.dims, planes[number]) for number in copied):
        return None
    parameters = [number for number in range(len(arrays)) if number not in planes]
    if any(any(arrays[number].strides) and not strides[number] for number in parameters):  # lanes must be channels
        return None
    squares = maximum(1, _GROUP_BYTES // (plane_bytes * MOST_SIDE))
    copied_planes = {number: planes[number] for number in copied}
    return Groups(target, window, arrays, loops, copied_planes, squares, has_weights=bool(parameters))


def _contiguous_dim(array: Array) -> int | None:
    itemsize = ITEMSIZE[array.dtype]
    dim = array.strides.index(itemsize) if itemsize in array.strides else None
    return dim if dim is not None and array.shape[dim] > 1 else None


class Groups:
    """A call's planes fall into groups of samples and channels. `window` and `arrays` describe one, channels-last."""

    def __init__(
        self,
        target: Target,
        window: Window,
        arrays: Sequence[Array],
        loops: Sequence[Loop],
        copied: Mapping[int, Shape],
        squares: int,
        has_weights: bool,
    ) -> None:
        """A group has the planes of so many transposed `squares`. Samples share their weights, so they come first."""
        unit = Loop(1, (0,) * len(arrays))
        *self.outer, self.samples, self.channels = [unit] * (3 - len(loops)) + list(loops)
        self.target, self.copied = target, copied
        samples = _largest_factor(self.samples.extent, squares) if has_weights and self.samples.extent > 1 else 1
        count = ceil_div(self.channels.extent, squares // samples * MOST_SIDE)
        channels = minimum(self.channels.extent, round_up(ceil_div(self.channels.extent, count), MOST_SIDE))
        self.count = math.prod([loop.extent for loop in loops]) // (samples * channels)
        dims = tuple(range(2, 2 + len(window.dims)))
        self.window = Window((samples, channels, *(axis.length for axis in window.axes)), dims, window.axes)

        def seen_by_kernel(number: int, array: Array) -> Layout:
            shape = array.shape and (samples, channels, *[array.shape[dim] for dim in window.dims])
            if number in copied:
                return Layout(array.dtype, shape, dense_strides(shape, (0, *dims, 1), ITEMSIZE[array.dtype]))
            within_plane = [array.strides[dim] for dim in window.dims]
            return Layout(
                array.dtype, shape, (self.samples.strides[number], self.channels.strides[number], *within_plane)
            )

        self.arrays: list[Array] = [seen_by_kernel(number, array) for number, array in enumerate(arrays)]

    @property
    def origins(self) -> list[int]:
        """These are the first channels of the groups."""
        extent, size = self.channels.extent, self.window.shape[1]
        return [min(origin, extent - size) for origin in range(0, extent, size)]


@opaque
def _largest_factor(number: int, most: int) -> int:
    return max([factor for factor in range(1, most + 1) if number % factor == 0])


def _is_dense(array: Array, dims: Shape, plane: Shape) -> bool:
    strides = dense_strides(plane, tuple(range(len(plane))), ITEMSIZE[array.dtype])
    return all(
        size == 1 or array.strides[dim] == stride for dim, size, stride in zip(dims, plane, strides, strict=True)
    )
