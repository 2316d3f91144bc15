"""The geometry of a window, for every operation, rank and device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._core.recording import gcd, maximum, opaque

Shape = tuple[int, ...]
Integers = NDArray[np.int64]


def ceil_div(a: int, b: int) -> int:
    """The divisor is positive. In this form, a recording can tell that the quotient of a positive number is too."""
    return (a - 1) // b + 1


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def with_sizes(shape: Shape, dims: Shape, sizes: Sequence[int]) -> Shape:
    """Returns `shape`, with each of `dims` resized."""
    resized = list(shape)
    for dim, size in zip(dims, sizes, strict=True):
        resized[dim] = size
    return tuple(resized)


def counting(start: int, stop: int | None = None, step: int = 1) -> Integers:
    """Returns `numpy.arange` in 64 bits. NumPy's default integer has only 32 on Windows before version 2."""
    return np.arange(start, stop, step, dtype=np.int64)


@opaque
def integers(values: Sequence[int] | Sequence[Sequence[int]]) -> Integers:
    return np.array(values, dtype=np.int64)


@opaque
def offsets_of(indices: Integers, strides: Sequence[int]) -> Integers:
    """Returns the offset of each row of indices."""
    return indices.dot(strides)


class Axis(NamedTuple):
    """An axis is a window sliding along one axis: tap t of output o reads input `start(o) + t * dilation`.

    A fixed window starts at `o * stride - before`. An adaptive one spans floor(o L / O) to
    ceil((o + 1) L / O), and its `size` is that of its longest span.

    Under a border, `before` and `after` may be negative: the input then holds elements that only the padding repeats.
    """

    length: int
    outputs: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    adaptive: bool = False

    @property
    def extent(self) -> int:
        """Returns the distance from the first tap to the last, inclusive."""
        return (self.size - 1) * self.dilation + 1

    @property
    def span(self) -> int:
        """Returns the distance from the first window's first tap to the last window's last, inclusive."""
        return (self.outputs - 1) * self.stride + self.extent

    @property
    def overhang(self) -> int:
        """Returns how far the last window reaches past the input's end: padding, and what `ceil_mode` adds."""
        if self.adaptive:
            return 0
        return maximum(0, self.span - self.before - self.length)

    @property
    def passes_padding(self) -> bool:
        """Whether `ceil_mode` takes the last window beyond the padding."""
        return self.overhang > max(self.after, 0)

    @property
    def is_identity(self) -> bool:
        return self.size == 1 and self == Axis(self.length, self.length)

    def starts(self, outputs: Integers) -> Integers:
        """Where tap 0 of each of these outputs lies."""
        if self.adaptive:
            return outputs * self.length // self.outputs
        return outputs * self.stride - self.before

    def real_taps(self, outputs: Integers) -> tuple[Integers, Integers]:
        """For each of these outputs, the first tap inside the input and how many are inside."""
        starts = self.starts(outputs)
        if self.adaptive:
            return np.zeros_like(starts), -(-(outputs + 1) * self.length // self.outputs) - starts
        first = self._taps_before(0, starts)
        return first, self._taps_before(self.length, starts) - first

    def _taps_before(self, limit: int, starts: Integers) -> Integers:
        return np.minimum(np.maximum(-((starts - limit) // self.dilation), 0), self.size)

    def counted_taps(self, outputs: Integers, count_padding: bool) -> Integers:
        """This axis's factor of an average's divisor. The ceil-mode overhang never counts."""
        if self.adaptive or not count_padding:
            return self.real_taps(outputs)[1]
        return self._taps_before(self.length + self.after, self.starts(outputs))


def fixed_axis(
    length: int,
    size: int,
    stride: int,
    dilation: int,
    before: int,
    after: int,
    ceil_mode: bool,
    is_bordered: bool = False,
) -> Axis:
    """Returns the axis of a fixed window. It has fewer than one output if the window does not fit.

    If it `is_bordered`, its padding counts as input, where a window may start.
    """
    last_start = length + before + after - (size - 1) * dilation - 1
    outputs = (ceil_div(last_start, stride) if ceil_mode else last_start // stride) + 1
    if ceil_mode and (outputs - 1) * stride >= length + before + after * is_bordered:
        outputs -= 1
    # A step that is never taken may be of any size; 1 keeps all later arithmetic small.
    return Axis(length, outputs, size, stride if outputs > 1 else 1, dilation if size > 1 else 1, before, after)


def adaptive_axis(length: int, outputs: int) -> Axis:
    """Returns the axis of an adaptive window, which is a fixed one when the outputs divide the length."""
    if not isinstance(length + outputs, int):  # symbolic, in a graph that must serve every size
        return Axis(length, outputs, length // outputs + 2, adaptive=True)
    if length % outputs == 0:
        return fixed_axis(length, length // outputs, length // outputs, 1, 0, 0, False)
    longest = ceil_div(length + outputs - gcd(length, outputs), outputs)
    return Axis(length, outputs, longest, adaptive=True)


class Window(NamedTuple):
    """A window is some axes of an array of `shape`: `axes[i]` slides along `dims[i]`, and `dims` ascend."""

    shape: Shape
    dims: Shape
    axes: tuple[Axis, ...]

    @property
    def out_shape(self) -> Shape:
        return with_sizes(self.shape, self.dims, [axis.outputs for axis in self.axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def adaptive(self) -> bool:
        return any([axis.adaptive for axis in self.axes])

    def along(self, dims: Sequence[int]) -> Window:
        """Returns the window with only the axes that slide along these dimensions."""
        kept = [number for number, dim in enumerate(self.dims) if dim in dims]
        return Window(self.shape, tuple([self.dims[at] for at in kept]), tuple([self.axes[at] for at in kept]))

    def without_identities(self) -> Window:
        """Returns the window without the axes that only copy their input. If all do that, the last stays."""
        moving = [dim for dim, axis in zip(self.dims, self.axes, strict=True) if not axis.is_identity]
        return self.along(moving or self.dims[-1:])

    def axis_along(self, dim: int) -> Axis:
        """Along a dimension outside the window, each output reads the input at its own index."""
        return self.axes[self.dims.index(dim)] if dim in self.dims else Axis(self.shape[dim], self.shape[dim])

    def resized(self, dim: int, axis: Axis) -> Window:
        """Returns the window with this axis along a dimension, which need not be one of its own."""
        axes = [axis if each == dim else old for each, old in zip(self.dims, self.axes, strict=True)]
        return Window(with_sizes(self.shape, (dim,), (axis.length,)), self.dims, tuple(axes))

    def with_padding(self, before: Shape, after: Shape) -> Window | None:
        """Returns the same windows over an array that lacks these borders, or None if any lies off the window."""
        if any([before[dim] or after[dim] for dim in range(len(self.shape)) if dim not in self.dims]):
            return None
        return self.with_axes(
            [
                axis._replace(
                    length=axis.length - before[dim] - after[dim],
                    before=axis.before + before[dim],
                    after=axis.after + after[dim],
                )
                for dim, axis in zip(self.dims, self.axes, strict=True)
            ]
        )

    def with_axes(self, axes: Sequence[Axis]) -> Window:
        return Window(with_sizes(self.shape, self.dims, [axis.length for axis in axes]), self.dims, tuple(axes))
