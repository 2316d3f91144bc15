"""Every pool and convolution becomes one canonical problem, over the axes (depth, height, width, channel, *batch).

Missing window axes have one element. "Channels last" means that the channel axis lies inside the width in memory;
then a thread takes a vector of channels, and otherwise a run of columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from slidewin._core import ITEMSIZE, Axis, Buffer, Shape, Window, with_sizes
from slidewin._core.memory import reach
from slidewin._cuda.lanes import Lanes, lanes_over
from slidewin._cuda.launch import ACCESS_BYTES, Integer, element_strides, fixed, fixed_if
from slidewin._ops.conv import Conv

DEPTH, HEIGHT, WIDTH, CHANNEL, MULTIPLIER = range(5)
UNIT = Axis(1, 1)

Operands = tuple[Buffer | None, ...]


@dataclass(frozen=True)
class WindowGeometry:
    """It holds a window and its operands, viewed along the canonical axes."""

    axes: tuple[Axis, ...]
    others: Shape
    """These are the extents from the channel on."""
    pitches: Shape
    """These are the window axes' steps in a flat index."""
    inputs: Operands
    """They have the input's shape, as `outputs` have the output's. The first of each is always present."""
    outputs: Operands

    @property
    def in_shape(self) -> Shape:
        return (*(axis.length for axis in self.axes), *self.others)

    @property
    def out_shape(self) -> Shape:
        return (*(axis.outputs for axis in self.axes), *self.others)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[present(self.inputs)[0].dtype]

    @cached_property
    def order(self) -> Shape:
        """Returns the axes that have more than one element, the fastest in the input's memory first."""
        ins, outs = element_strides(present(self.inputs)[0]), element_strides(present(self.outputs)[0])
        moving = [axis for axis, sizes in enumerate(zip(self.in_shape, self.out_shape, strict=True)) if max(sizes) > 1]
        return tuple(sorted(moving, key=lambda axis: (ins[axis] or outs[axis] or math.inf, outs[axis])))

    @property
    def channels_last(self) -> bool:
        inner = [axis for axis in self.order if axis <= CHANNEL]
        return inner[:1] == [CHANNEL] and len(inner) > 1

    @property
    def reach(self) -> int:
        """Returns a bound on every offset, flat index and position. Tiles overhang by fewer than 64 outputs."""
        offsets = [reach(each.shape, element_strides(each))[1] - 1 for each in present(self.inputs + self.outputs)]
        positions = [
            (axis.length + 1) * (axis.outputs + 1)
            if axis.adaptive
            else axis.length + axis.before + axis.after + axis.extent + 64 * axis.stride
            for axis in self.axes
        ]
        items = math.prod(map(max, self.in_shape, self.out_shape))
        return max(*offsets, *positions, items, math.prod(axis.size for axis in self.axes))

    def access_width(self, axis: int, operands: Operands) -> int:
        """Returns how many neighbours along `axis` every one of `operands` can move in one aligned access."""
        width = ACCESS_BYTES // self.itemsize
        for operand in present(operands):
            strides = list(element_strides(operand))
            if strides.pop(axis) != 1:
                return 1
            width = math.gcd(width, operand.shape[axis], operand.alignment // ITEMSIZE[operand.dtype], *strides)
        return width

    def channel_width(self) -> int:
        """Returns how many channels a vector may hold."""
        return self.access_width(CHANNEL, self.inputs + self.outputs) if self.channels_last else 1

    def lanes(self, counts: Sequence[int], vector: int) -> Lanes:
        """Returns lanes over `counts` items along the window axes, and over vectors of channels."""
        return lanes_over((*counts, self.others[0] // vector, *self.others[1:]), self.order)

    def strides(self, operand: Buffer | None) -> tuple[Integer, ...] | None:
        """Returns an operand's strides for a kernel, with the one between a thread's neighbours compiled in."""
        if operand is None:
            return None
        fast = CHANNEL if self.channels_last else WIDTH
        return tuple(
            fixed_if(stride == 1 and axis == fast, stride) if axis in self.order else fixed(0)
            for axis, stride in enumerate(element_strides(operand))
        )

    def viewed_along(self, dims: Sequence[int | None]) -> WindowGeometry:
        """Returns the geometry whose operands take their axis i from their present axis `dims[i]`, if that is given."""

        def viewed(operand: Buffer, shape: Shape) -> Buffer:
            strides = [0 if dim is None or operand.shape[dim] == 1 else operand.strides[dim] for dim in dims]
            return operand._replace(shape=shape, strides=tuple(strides))

        inputs = tuple(each and viewed(each, self.in_shape) for each in self.inputs)
        outputs = tuple(each and viewed(each, self.out_shape) for each in self.outputs)
        return replace(self, inputs=inputs, outputs=outputs)

    def with_batch_as_rows(self) -> WindowGeometry:
        """Lends a 1-D problem its last batch axis as a height, so that a thread has several rows in flight."""
        last = len(self.in_shape) - 1
        if self.channels_last or self.axes[HEIGHT] != UNIT or last == CHANNEL:
            return self
        rows = Axis(self.others[-1], self.others[-1])
        axes = self.axes[DEPTH], rows, self.axes[WIDTH]
        pitches = self.pitches[DEPTH], 0, self.pitches[WIDTH]
        lent = replace(self, axes=axes, others=(*self.others[:-1], 1), pitches=pitches)
        return lent.viewed_along((DEPTH, last, *range(WIDTH, last), None))

    def with_whole_axes_joined(self) -> WindowGeometry:
        """Joins height to width while the window covers both entirely, as in global pooling."""
        depth, height, width = self.axes
        whole = all(axis.size == axis.length and axis.outputs == axis.dilation == 1 for axis in (height, width))
        dense = all(item.strides[HEIGHT] == item.strides[WIDTH] * width.length for item in present(self.inputs))
        if not (whole and dense) or height.length == 1 or height.before or height.after or width.before or width.after:
            return self
        length = height.length * width.length
        axes = UNIT, depth, Axis(length, outputs=1, size=length)
        joined = replace(self, axes=axes, pitches=(0, self.pitches[DEPTH], self.pitches[WIDTH]))
        return joined.viewed_along((None, DEPTH, *range(WIDTH, len(self.in_shape)))).with_whole_axes_joined()


def present(operands: Operands) -> list[Buffer]:
    return [operand for operand in operands if operand is not None]


def _geometry(
    window: Window, others: Sequence[tuple[int | None, int]], inputs: Operands, outputs: Operands
) -> WindowGeometry:
    """`others` has the dimension, or None, and the extent of each axis from the channel on."""
    missing = 3 - len(window.axes)
    axes = (*[UNIT] * missing, *window.axes)
    dims = (*[None] * missing, *window.dims, *(dim for dim, _ in others))
    pitches = (axes[HEIGHT].length * axes[WIDTH].length, axes[WIDTH].length, 1)
    extents = tuple(extent for _, extent in others)
    return WindowGeometry(axes, extents, pitches, inputs, outputs).viewed_along(dims)


def pool_geometry(window: Window, inputs: Operands, outputs: Operands) -> WindowGeometry:
    """Axes outside the window merge wherever every operand allows."""
    operands = present(inputs + outputs)
    leading = operands[0].strides
    free = [dim for dim, size in enumerate(window.shape) if dim not in window.dims and size > 1]
    others: list[tuple[int | None, int]] = []
    for dim in sorted(free, key=lambda dim: leading[dim] or math.inf):
        inner, extent = others[-1] if others else (None, 1)
        if inner is not None and all(each.strides[dim] == each.strides[inner] * extent for each in operands):
            others[-1] = (inner, extent * window.shape[dim])
        else:
            others.append((dim, window.shape[dim]))
    slowest = max((leading[dim] for dim in window.dims if window.shape[dim] > 1), default=0)
    if not any(0 < leading[dim] < slowest for dim in free):
        others.insert(0, (None, 1))
    return _geometry(window, others, inputs, outputs)


def conv_geometry(op: Conv, inputs: Operands, outputs: Operands) -> WindowGeometry:
    """The output's channels become two axes, the input's channel and the multiplier; the batch comes last."""
    shape, channel = op.window.shape, op.channel_dim

    def split(operand: Buffer, copies: int) -> Buffer:
        """Returns the operand with each channel's copies along a new last axis."""
        step = operand.strides[channel]
        strides = with_sizes(operand.strides, (channel,), [step * copies])
        return operand._replace(shape=(*operand.shape, copies), strides=(*strides, step))

    batch = [(dim, size) for dim, size in enumerate(shape) if dim != channel and dim not in op.window.dims]
    others = [(channel, shape[channel]), (len(shape), op.filters), batch[0] if batch else (None, 1)]
    inputs = tuple(each and split(each, 1) for each in inputs)
    outputs = tuple(each and split(each, op.filters) for each in outputs)
    return _geometry(op.window, others, inputs, outputs).with_batch_as_rows()
