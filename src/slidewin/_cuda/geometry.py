"""A pool or a convolution as one canonical problem, over the axes (depth, height, width, channel, *batch).

Missing window axes have one element. "Channels last" means that the channel axis lies inside the width in memory;
then a thread takes a vector of channels, and otherwise a run of columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Axis, Buffer, DType, Shape, Window
from slidewin._core.window import fixed_axis
from slidewin._cuda.lanes import Lanes, lanes_over
from slidewin._cuda.launch import ACCESS_BYTES, Integer, element_strides, fixed, fixed_if
from slidewin._ops.conv import Conv

DEPTH, HEIGHT, WIDTH, CHANNEL, MULTIPLIER = range(5)
UNIT = Axis(1, 1)


class View(NamedTuple):
    """An operand along the canonical axes. Its strides count elements."""

    dtype: DType
    strides: Shape
    alignment: int


@dataclass(frozen=True)
class Geometry:
    """`inputs` have the input's shape and `outputs` the output's; the first of each is always present.

    `others` are the extents from the channel on, and `pitches` are the window axes' steps in a flat index.
    """

    axes: tuple[Axis, ...]
    others: Shape
    pitches: Shape
    inputs: tuple[View | None, ...]
    outputs: tuple[View | None, ...]

    @property
    def in_shape(self) -> Shape:
        return (*(axis.length for axis in self.axes), *self.others)

    @property
    def out_shape(self) -> Shape:
        return (*(axis.outputs for axis in self.axes), *self.others)

    @property
    def dtype(self) -> DType:
        return present(self.inputs)[0].dtype

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @cached_property
    def order(self) -> Shape:
        """The axes that have more than one element, the fastest in the input's memory first."""
        ins, outs = present(self.inputs)[0].strides, present(self.outputs)[0].strides
        moving = [axis for axis, sizes in enumerate(zip(self.in_shape, self.out_shape, strict=True)) if max(sizes) > 1]
        return tuple(sorted(moving, key=lambda axis: (ins[axis] or outs[axis] or math.inf, outs[axis])))

    @property
    def channels_last(self) -> bool:
        inner = [axis for axis in self.order if axis <= CHANNEL]
        return inner[:1] == [CHANNEL] and len(inner) > 1

    @property
    def reach(self) -> int:
        """A bound on every element's offset, flat index and position. Tiles overhang by fewer than 64 outputs."""
        offsets = [
            sum((size - 1) * stride for size, stride in zip(shape, operand.strides, strict=True))
            for shape, operands in ((self.in_shape, self.inputs), (self.out_shape, self.outputs))
            for operand in present(operands)
        ]
        positions = [
            (axis.length + 1) * (axis.outputs + 1)
            if axis.adaptive
            else axis.length + axis.before + axis.after + axis.extent + 64 * axis.stride
            for axis in self.axes
        ]
        items = math.prod(map(max, self.in_shape, self.out_shape))
        return max(*offsets, *positions, items, math.prod(axis.size for axis in self.axes))

    def access_width(self, axis: int, operands: Sequence[View | None], shape: Shape) -> int:
        """How many neighbours along `axis` every one of `operands` can move in one aligned access."""
        width = math.gcd(shape[axis], ACCESS_BYTES // self.itemsize)
        for operand in present(operands):
            if operand.strides[axis] != 1:
                return 1
            rest = [stride for other, stride in enumerate(operand.strides) if other != axis]
            width = math.gcd(width, operand.alignment // ITEMSIZE[operand.dtype], *rest)
        return width

    def channel_width(self) -> int:
        """The widest vector of channels."""
        if not self.channels_last:
            return 1
        return self.access_width(CHANNEL, self.inputs + self.outputs, self.in_shape)

    def lanes(self, counts: Sequence[int], vector: int) -> Lanes:
        """Lanes over `counts` items along the window axes, and vectors of channels."""
        return lanes_over((*counts, self.others[0] // vector, *self.others[1:]), self.order)

    def strides(self, operand: View | None) -> tuple[Integer, ...] | None:
        """An operand's strides as a kernel's argument, with the one between a thread's neighbours compiled in."""
        if operand is None:
            return None
        fast = CHANNEL if self.channels_last else WIDTH
        return tuple(
            fixed_if(stride == 1 and axis == fast, stride) if axis in self.order else fixed(0)
            for axis, stride in enumerate(operand.strides)
        )

    def regrouped(
        self, sources: Sequence[int | None], axes: tuple[Axis, ...], others: Shape, pitches: Shape
    ) -> Geometry:
        """A geometry whose axis i has the strides of this one's axis `sources[i]`, or 0."""
        return Geometry(axes, others, pitches, _select(self.inputs, sources), _select(self.outputs, sources))

    def with_batch_as_rows(self) -> Geometry:
        """Lend a 1-D problem its last batch axis as a height, so that a thread has several rows in flight."""
        last = len(self.in_shape) - 1
        if self.channels_last or self.axes[HEIGHT] != UNIT or last == CHANNEL:
            return self
        rows = Axis(self.others[-1], self.others[-1])
        return self.regrouped(
            (DEPTH, last, *range(WIDTH, last), None),
            axes=(self.axes[DEPTH], rows, self.axes[WIDTH]),
            others=(*self.others[:-1], 1),
            pitches=(self.pitches[DEPTH], 0, self.pitches[WIDTH]),
        )

    def with_whole_axes_joined(self) -> Geometry:
        """Join height to width while the window covers both entirely, as in global pooling."""
        depth, height, width = self.axes
        whole = all(axis.size == axis.length and axis.outputs == axis.dilation == 1 for axis in (height, width))
        dense = all(item.strides[HEIGHT] == item.strides[WIDTH] * width.length for item in present(self.inputs))
        if not (whole and dense) or height.length == 1 or height.before or height.after or width.before or width.after:
            return self
        length = height.length * width.length
        return self.regrouped(
            (None, DEPTH, *range(WIDTH, len(self.in_shape))),
            axes=(UNIT, depth, fixed_axis(length, length, 1, 1, 0, 0, False)),
            others=self.others,
            pitches=(0, self.pitches[DEPTH], self.pitches[WIDTH]),
        ).with_whole_axes_joined()


def present(operands: Sequence[View | None]) -> list[View]:
    return [operand for operand in operands if operand is not None]


def _views(buffers: Sequence[Buffer | None]) -> list[View | None]:
    return [buffer and View(buffer.dtype, element_strides(buffer), buffer.alignment) for buffer in buffers]


def _select(
    operands: Sequence[View | None], dims: Sequence[int | None], shape: Shape | None = None
) -> tuple[View | None, ...]:
    """Each operand with the strides of `dims`. One that is never stepped along is 0."""

    def stride(operand: View, dim: int | None) -> int:
        return 0 if dim is None or (shape is not None and shape[dim] == 1) else operand.strides[dim]

    return tuple(item and item._replace(strides=tuple(stride(item, dim) for dim in dims)) for item in operands)


def _geometry(
    window: Window,
    out_shape: Shape,
    others: Sequence[tuple[int | None, int]],
    inputs: Sequence[View | None],
    outputs: Sequence[View | None],
) -> Geometry:
    """`others` has the dimension, or None, and the extent of each axis from the channel on."""
    missing = 3 - len(window.axes)
    axes = (*[UNIT] * missing, *window.axes)
    dims = (*[None] * missing, *window.dims, *(dim for dim, _ in others))
    pitches = (axes[HEIGHT].length * axes[WIDTH].length, axes[WIDTH].length, 1)
    extents = tuple(extent for _, extent in others)
    return Geometry(axes, extents, pitches, _select(inputs, dims, window.shape), _select(outputs, dims, out_shape))


def pool_geometry(window: Window, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer | None]) -> Geometry:
    """Axes outside the window merge wherever every operand allows."""
    operands = present(_views([*inputs, *outputs]))
    leading = operands[0].strides
    free = [dim for dim, size in enumerate(window.shape) if dim not in window.dims and size > 1]
    others: list[tuple[int | None, int]] = []
    for dim in sorted(free, key=lambda dim: leading[dim] or math.inf):
        inner, extent = others[-1] if others else (None, 1)
        if inner is not None and all(item.strides[dim] == item.strides[inner] * extent for item in operands):
            others[-1] = (inner, extent * window.shape[dim])
        else:
            others.append((dim, window.shape[dim]))
    slowest = max((leading[dim] for dim in window.dims if window.shape[dim] > 1), default=0)
    if not any(0 < leading[dim] < slowest for dim in free):
        others.insert(0, (None, 1))
    return _geometry(window, window.out_shape, others, _views(inputs), _views(outputs))


def conv_geometry(op: Conv, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer | None]) -> Geometry:
    """The output's channels become two axes, the input's channel and the multiplier; the batch comes last."""
    shape, channel = op.window.shape, op.channel_dim
    batch: list[tuple[int | None, int]] = [
        (dim, size) for dim, size in enumerate(shape) if dim != channel and dim not in op.window.dims
    ]
    others = [(channel, shape[channel]), (channel, op.filters), batch[0] if batch else (None, 1)]
    geometry = _geometry(op.window, op.out_shape, others, _views(inputs), _views(outputs))

    def scaled(operand: View | None, per_channel: int, per_copy: int) -> View | None:
        if operand is None:
            return None
        *window, step, _, batch_step = operand.strides
        return operand._replace(strides=(*window, step * per_channel, step * per_copy, batch_step))

    return replace(
        geometry,
        inputs=tuple(scaled(operand, 1, 0) for operand in geometry.inputs),
        outputs=tuple(scaled(operand, op.filters, int(op.filters > 1)) for operand in geometry.outputs),
    ).with_batch_as_rows()
