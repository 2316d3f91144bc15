"""These functions lay out a convolution's weights for the kernels, read them, and apply them to a register tile."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._core import Buffer, Form
from slidewin._cuda.elementwise import lower_copy
from slidewin._cuda.geometry import WindowGeometry
from slidewin._cuda.lanes import aligned, vector_at
from slidewin._cuda.launch import ACCESS_BYTES, CudaProgram, Integer, fixed, fixed_if
from slidewin._cuda.tiling import RegisterTiling
from slidewin._cuda.values import multiply_add, widen
from slidewin._ops.conv import Conv


class WeightLayout(NamedTuple):
    """Tap t, row-major over `sizes`, of output channel k is at k * channel_stride + t * tap_stride."""

    sizes: tuple[Integer, ...]
    multiplier: Integer
    channel_stride: Integer
    tap_stride: Integer


def weight_layout(op: Conv, geometry: WindowGeometry, tiling: RegisterTiling) -> WeightLayout:
    """Returns the layout that `packed` gives."""
    unrolled = [along.taps.value == axis.size for along, axis in zip(tiling.axes, geometry.axes, strict=True)]
    sizes = tuple(fixed_if(known, axis.size) for known, axis in zip(unrolled, geometry.axes, strict=True))
    multiplier = fixed_if(op.filters == 1, op.filters)
    if geometry.channels_last:
        return WeightLayout(sizes, multiplier, fixed(1), op.out_channels)
    return WeightLayout(sizes, multiplier, math.prod(axis.size for axis in geometry.axes), fixed(1))


def packed(program: CudaProgram, parameter: Buffer, channels_last: bool = False) -> Buffer:
    """Returns a weight or bias that is dense and aligned, by a copy if need be. Warps read along its innermost axis."""
    dims = tuple(range(len(parameter.shape)))
    form = Form(parameter.dtype, parameter.shape, (*dims[1:], 0) if channels_last else dims)
    axes = zip(parameter.shape, parameter.strides, form.layout().strides, strict=True)
    if parameter.alignment == ACCESS_BYTES and all(size == 1 or stride == dense for size, stride, dense in axes):
        return parameter
    copy = program.temporary(form)
    lower_copy(program, parameter, copy)
    return copy


@triton.jit
def tap_number(
    rounds: tl.tuple, row: tl.tensor, column: tl.tensor, tiling: RegisterTiling, layout: WeightLayout
) -> tl.tensor:
    """Returns the place in the whole window of an unrolled tap, in the given rounds."""
    depth = rounds[0] * tiling.axes[0].taps + row // tiling.axes[1].taps
    height = rounds[1] * tiling.axes[1].taps + row % tiling.axes[1].taps
    return (depth * layout.sizes[1] + height) * layout.sizes[2] + rounds[2] * tiling.axes[2].taps + column


@triton.jit
def load_weights(
    weight: tl.tensor, channel: tl.tensor, rounds: tl.tuple, tiling: RegisterTiling, layout: WeightLayout
) -> tl.tuple:
    """Returns one round's weights, by row and column. `channel` is a scalar if the whole thread block shares it."""
    vector: tl.constexpr = tiling.target.vector
    offset = channel * layout.channel_stride
    first = weight + offset if len(offset.shape) == 0 and vector == 1 else vector_at(weight, offset, vector)
    tap_stride = aligned(layout.tap_stride, vector)
    rows: tl.tuple = ()
    for row in tl.static_range(tiling.axes[0].taps * tiling.axes[1].taps):
        start = first + tap_number(rounds, row, 0, tiling, layout) * tap_stride
        columns: tl.tuple = ()
        for column in tl.static_range(tiling.axes[2].taps):
            columns += (widen(tl.load(start + column * tap_stride)),)
        rows += (columns,)
    return rows


@triton.jit
def _correlate_row(sums: tl.tuple, sources: tl.tuple, weights: tl.tuple, column_sources: tl.tuple) -> tl.tuple:
    updated: tl.tuple = ()
    for column in tl.static_range(len(sums)):
        total = sums[column]
        for tap in tl.static_range(len(weights)):
            if column_sources[column][tap] >= 0:
                total = multiply_add(sources[column_sources[column][tap]], weights[tap], total)
        updated += (total,)
    return updated


@triton.jit
def correlate(
    sums: tl.tuple, sources: tl.tuple, weights: tl.tuple, row_taps: tl.tuple, column_sources: tl.tuple
) -> tl.tuple:
    """Adds one source row's share to every row of the tile that it reaches."""
    updated: tl.tuple = ()
    for row in tl.static_range(len(sums)):
        if row_taps[row] >= 0:
            updated += (_correlate_row(sums[row], sources, weights[row_taps[row]], column_sources),)
        else:
            updated += (sums[row],)
    return updated
