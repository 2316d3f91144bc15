"""Any call as one canonical problem: outer loops, three window axes (D, H, W) and an inner loop.

Lanes run along the inner loop (channels-last), or along W when the inner loop has one element
(channels-first). 1-D and 2-D windows get unit axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Array, Axis, DType, Loop, Shape, Window
from slidewin._core.loops import loops_of, merged

_UNIT_AXIS = Axis(1, 1)


class Slide(NamedTuple):
    """A slide is a window axis, with its stride in each array."""

    axis: Axis
    strides: Shape
    dim: int = -1
    index_step: int = 0
    """One step along it adds this to the row-major index of an element in its plane."""
    tap_step: int = 0
    """One step along it adds this to the row-major number of a tap in the window."""

    def argmax_step(self, argmax_type: DType) -> int:
        """Returns the difference between the argmaxes of neighbouring taps."""
        return self.index_step * self.axis.dilation if argmax_type == "int64" else self.tap_step

    @property
    def is_identity(self) -> bool:
        return self.axis.is_identity


class Problem(NamedTuple):
    """Array 0 is the first that is read and array 1 the first that is written."""

    dtypes: tuple[DType, ...]
    outer: tuple[Loop, ...]
    slides: tuple[Slide, ...]
    """The slides go from the largest stride to the smallest."""
    inner: Loop
    backward: bool
    """Whether array 0 has the shape of the window's outputs, and array 1 that of its input."""

    @property
    def planar(self) -> bool:
        """Whether the lanes run along W."""
        return self.inner.extent == 1

    @property
    def planes(self) -> int:
        return math.prod(loop.extent for loop in self.outer) * self.inner.extent

    def unit_loop(self) -> Loop:
        return Loop(1, (0,) * len(self.dtypes))

    def three_slides(self) -> tuple[Slide, ...]:
        return (unit_slide(len(self.dtypes)),) * (3 - len(self.slides)) + self.slides


@cache
def unit_slide(arrays: int) -> Slide:
    return Slide(_UNIT_AXIS, (0,) * arrays)


def axes_of(window: Window, arrays: Sequence[Array]) -> tuple[dict[int, Loop], list[Slide]]:
    """Returns a loop for each dimension outside the window, and a slide for each inside."""
    loops, slides, index_step, tap_step = loops_of(window.shape, (), arrays), [], 1, 1
    for dim, axis in zip(window.dims[::-1], window.axes[::-1], strict=True):
        slides.append(Slide(axis, loops.pop(dim).strides, dim, index_step, tap_step))
        index_step *= axis.length
        tap_step *= axis.size
    return loops, slides[::-1]


def by_stride(item: Loop | Slide) -> tuple[int, int]:
    return -abs(item.strides[1]), -abs(item.strides[0])


def canonical(
    loops: Iterable[Loop],
    slides: Sequence[Slide],
    arrays: Sequence[Array],
    *,
    backward: bool = False,
    follow_source: bool = False,
    inner: Loop | None = None,
) -> Problem:
    """Orders the axes by stride, and gives the lanes to the one that is contiguous, unless `inner` names it."""
    dtypes = tuple([array.dtype for array in arrays])
    outer = merged(sorted(loops, key=by_stride))
    kept = [slide for slide in slides if slide.axis != _UNIT_AXIS]
    kept.sort(key=lambda slide: (-abs(slide.strides[int(backward)]), slide.dim))
    if inner is None:
        lane = _lane_axis([*outer, *kept], ITEMSIZE[dtypes[1]], backward, follow_source)
        inner = Loop(1, (0,) * len(arrays))
        if isinstance(lane, Loop):
            outer = [loop for loop in outer if loop is not lane]
            inner = lane
        elif lane is not None:
            kept.sort(key=lambda slide: slide is lane)
    return Problem(dtypes, tuple(outer), tuple(kept), inner, backward)


def _lane_axis(axes: Sequence[Loop | Slide], itemsize: int, backward: bool, follow_source: bool) -> Loop | Slide | None:
    """Returns the source's closest axis, unless the destination is contiguous along another.

    In that case the kernel must gather or scatter, and gathering is faster.
    """
    source: Loop | Slide | None = None
    destination: Loop | Slide | None = None
    source_moves_in_both = False
    for item in axes:
        read_stride, written_stride = abs(item.strides[0]), abs(item.strides[1])
        if isinstance(item, Loop):
            read = written = item.extent
        else:
            read, written = item.axis.length, item.axis.outputs
            if backward:
                read, written = written, read
        if read > 1 and read_stride and (source is None or read_stride < abs(source.strides[0])):
            source, source_moves_in_both = item, written != 1
        if written > 1 and written_stride and (destination is None or written_stride < abs(destination.strides[1])):
            destination = item
    if source is None or destination is None:
        return source or destination
    if follow_source or not source_moves_in_both or destination.strides[1] != itemsize:
        return source
    return destination


def fitted_lanes(widest: int, itemsize: int, count: int) -> int:
    """Returns the lanes of the narrowest vector of 16 bytes or more that holds `count` elements, or of the widest."""
    lanes = max(2, widest // itemsize)
    while lanes // 2 >= count and lanes * itemsize > 16 and lanes > 2:
        lanes //= 2
    return lanes
