"""An array as the filters walk it: rows of pixels, under any number of outer dimensions."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Array, Axis, Loop, Shape, Window
from slidewin._core.borders import Mode

SOURCE, DESTINATION, COUNTS = range(3)

_LEAST_RANK = 3
"""Unit dimensions bring every array up to this rank, so that more shapes share a kernel."""
_MOST_CHANNELS = 64
_MOST_STRIDED_CHANNELS = 15
"""An innermost dimension without a window joins the pixels up to these sizes. A longer one makes rows of its own."""
_MOST_SHUFFLED_CHANNELS = 4
_MOST_SHUFFLED_STEP = 8


class Dimension(NamedTuple):
    axis: Axis
    mode: Mode
    strides: Shape
    dim: int | None = None
    """This is its number in the array, or None if no window slides along it."""


class PixelLayout(NamedTuple):
    """Vectors can be shuffled out of a source with such pixels, as in `rgba[..., :3]`. The steps count elements."""

    channels: int
    step: int
    channel_step: int


class FilterGeometry(NamedTuple):
    dimensions: tuple[Dimension, ...]
    """They go from the outermost to the one along a row."""
    channels: Loop

    def is_dense(self, array: int, itemsize: int) -> bool:
        """Whether a row is one run of elements."""
        row, (channels, strides) = self.dimensions[-1], self.channels
        pixels = row.axis.outputs if array == DESTINATION else row.axis.length
        has_dense_pixels = channels == 1 or strides[array] == itemsize
        return has_dense_pixels and (pixels == 1 or row.strides[array] == channels * itemsize)

    def pixel(self, itemsize: int) -> PixelLayout | None:
        channels, (channel_stride, *_) = self.channels
        strides = self.dimensions[-1].strides[SOURCE], channel_stride
        if self.is_dense(SOURCE, itemsize):
            strides = channels * itemsize, itemsize
        is_near = all([stride % itemsize == 0 and abs(stride) <= _MOST_SHUFFLED_STEP * itemsize for stride in strides])
        if channels > _MOST_SHUFFLED_CHANNELS or not is_near:
            return None
        return PixelLayout(channels, strides[0] // itemsize, strides[1] // itemsize)


def geometry_of(
    window: Window, modes: Mapping[int, Mode], arrays: Sequence[Array], order: Shape, kept: Collection[int] = ()
) -> FilterGeometry:
    """Neighbouring dimensions without a window are merged, unless they are `kept`."""
    x, nowhere = arrays[SOURCE], (0,) * len(arrays)
    axes = {dim: axis for dim, axis in zip(window.dims, window.axes, strict=True) if not axis.is_identity}
    dimensions: list[Dimension] = []
    for dim in order:
        size, strides = x.shape[dim], tuple([array.strides[dim] for array in arrays])
        if dim in axes or dim in kept:
            dimensions.append(Dimension(axes.get(dim, Axis(size, size)), modes.get(dim, "edge"), strides, dim))
        elif size > 1:
            if dimensions and _continues(dimensions[-1], size, strides):
                size *= dimensions.pop().axis.length
            dimensions.append(Dimension(Axis(size, size), "edge", strides))
    channels = Loop(1, nowhere)
    if len(dimensions) > 1 and _holds_channels(dimensions[-1], ITEMSIZE[x.dtype]):
        last = dimensions.pop()
        channels = Loop(last.axis.length, last.strides)
    units = [Dimension(Axis(1, 1), "edge", nowhere)] * (_LEAST_RANK - len(dimensions))
    return FilterGeometry((*units, *dimensions), channels)


def _continues(outer: Dimension, size: int, strides: Shape) -> bool:
    return outer.dim is None and outer.strides == tuple([stride * size for stride in strides])


def _holds_channels(last: Dimension, itemsize: int) -> bool:
    most = _MOST_CHANNELS if last.strides[SOURCE] == itemsize else _MOST_STRIDED_CHANNELS
    return last.dim is None and last.axis.length <= most
