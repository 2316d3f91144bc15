"""A convolution's weights: how they are laid out for the kernels, read, and applied to a register tile."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from slidewin._core.operations import Conv
from slidewin._cuda.frame import Frame
from slidewin._cuda.lanes import aligned, vector_at
from slidewin._cuda.launch import ACCESS_BYTES, fixed, fixed_if
from slidewin._cuda.tiling import Tiling
from slidewin._cuda.values import multiply_add, widen


class Filters(NamedTuple):
    """Tap t, row-major over `sizes`, of output channel k is at k * channel_stride + t * tap_stride."""

    sizes: Any
    multiplier: Any
    channel_stride: Any
    tap_stride: Any


def filters_for(op: Conv, frame: Frame, tiling: Tiling) -> Filters:
    """The layout that `packed` gives."""
    unrolled = [sweep.taps.value == axis.size for sweep, axis in zip(tiling.sweeps, frame.axes, strict=True)]
    sizes = tuple(fixed_if(known, axis.size) for known, axis in zip(unrolled, frame.axes, strict=True))
    multiplier = fixed_if(op.multiplier == 1, op.multiplier)
    if frame.channels_last:
        return Filters(sizes, multiplier, fixed(1), op.out_shape[op.channel_dim])
    return Filters(sizes, multiplier, math.prod(axis.size for axis in frame.axes), fixed(1))


def packed(parameter: torch.Tensor, channels_last: bool = False) -> torch.Tensor:
    """A weight or bias, dense and aligned. Where a warp spans channels it needs them innermost, to coalesce."""
    if channels_last:
        parameter = parameter.movedim(0, -1)
    if parameter.is_contiguous() and parameter.data_ptr() % ACCESS_BYTES == 0:
        return parameter
    return parameter.clone(memory_format=torch.contiguous_format)


@triton.jit
def tap_number(turns: tl.tuple, row: tl.tensor, column: tl.tensor, tiling: Tiling, filters: Filters) -> tl.tensor:
    """The place in the whole window of an unrolled tap, in the given rounds."""
    depth = turns[0] * tiling.sweeps[0].taps + row // tiling.sweeps[1].taps
    height = turns[1] * tiling.sweeps[1].taps + row % tiling.sweeps[1].taps
    return (depth * filters.sizes[1] + height) * filters.sizes[2] + turns[2] * tiling.sweeps[2].taps + column


@triton.jit
def load_weights(weight: tl.tensor, channel: tl.tensor, turns: tl.tuple, tiling: Tiling, filters: Filters) -> tl.tuple:
    """One round's weights, by row and column. `channel` is a scalar if the whole program shares it."""
    vector: tl.constexpr = tiling.target.vector
    offset = channel * filters.channel_stride
    first = weight + offset if len(offset.shape) == 0 and vector == 1 else vector_at(weight, offset, vector)
    tap_stride = aligned(filters.tap_stride, vector)
    rows: tl.tuple = ()
    for row in tl.static_range(tiling.sweeps[0].taps * tiling.sweeps[1].taps):
        start = first + tap_number(turns, row, 0, tiling, filters) * tap_stride
        columns: tl.tuple = ()
        for column in tl.static_range(tiling.sweeps[2].taps):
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
    """Add one source row's share to every row of the tile that it reaches."""
    updated: tl.tuple = ()
    for row in tl.static_range(len(sums)):
        if row_taps[row] >= 0:
            updated += (_correlate_row(sums[row], sources, weights[row_taps[row]], column_sources),)
        else:
            updated += (sums[row],)
    return updated
