"""The gradient of small fixed windows, as a gather: dx[i] = the sum, over the windows o that hold i, of
dy[o] / divisor[o] for an average, or of dy[o] where the argmax of o names i.

Bytes: dy, the argmax and dx, once each. Every element of dx has one writer, so there are no atomics and no zero fill.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from slidewin._core import Buffer, Program
from slidewin._cuda.axes import (
    DeviceAxis,
    DivisorRule,
    argmax_term,
    device_window,
    divisor_for,
    reciprocal_of,
    row_argmax_term,
)
from slidewin._cuda.geometry import Geometry
from slidewin._cuda.lanes import Lanes, locate
from slidewin._cuda.launch import KernelCall
from slidewin._cuda.tiles import cursor_at, filled, load_row, source_corner, store_row, target_corner
from slidewin._cuda.tiling import Budget, Patch, RegisterTiling, choose_tiles
from slidewin._cuda.values import sum_type
from slidewin._ops.pool import Pool


@triton.jit
def _columns(first: tl.tensor, patch: Patch) -> tl.tuple:
    """The position of each column of a row."""
    positions: tl.tuple = ()
    for run in tl.static_range(len(patch.runs)):
        for index in tl.static_range(patch.runs[run][1]):
            positions += (first + (patch.runs[run][0] + index),)
    return positions


@triton.jit
def _gather_row(
    sums: tl.tuple,
    dy_row: tl.tuple,
    argmax_row: tl.tuple,
    row_index: tl.tensor,
    outputs: tl.tuple,
    column_sources: tl.tuple,
    axis: DeviceAxis,
) -> tl.tuple:
    updated: tl.tuple = ()
    for column in tl.static_range(len(sums)):
        total = sums[column]
        for tap in tl.static_range(len(column_sources[column])):
            if column_sources[column][tap] >= 0:
                more = total + dy_row[column_sources[column][tap]]
                if argmax_row is None:
                    total = more
                else:
                    index = row_index + argmax_term(outputs[column_sources[column][tap]], tap, axis)
                    total = tl.where(argmax_row[column_sources[column][tap]] == index, more, total)
        updated += (total,)
    return updated


@triton.jit
def pool_tiled_backward_kernel(
    dy: tl.tensor,
    argmax: tl.tensor,
    dx: tl.tensor,
    dy_strides: tl.tuple,
    argmax_strides: tl.tuple,
    dx_strides: tl.tuple,
    lanes: Lanes,
    tiling: RegisterTiling,
    window: tl.tuple,
    divisor: DivisorRule,
    total_type: tl.constexpr,
    threads: tl.constexpr,
) -> None:
    vector: tl.constexpr = tiling.target.vector
    tile, live = locate(lanes, threads)
    corner, around = target_corner(tile, tiling), source_corner(tile, (0, 0, 0), tiling)
    reader = cursor_at(dy, dy_strides, tile, around, live, tiling.source)
    if argmax is not None:
        argmax_reader = cursor_at(argmax, argmax_strides, tile, around, live, tiling.source)
    outputs = _columns(around[2], tiling.source)
    zero = tl.full((threads, vector), 0, total_type)
    sums = filled(zero, len(tiling.target.rows), tiling.axes[2].tile)

    for row in tl.static_range(len(tiling.source.rows)):
        depth, height = around[0] + tiling.source.rows[row][0], around[1] + tiling.source.rows[row][1]
        dy_row = load_row(reader, tiling.source.rows[row], tiling.source, 0)
        if argmax is None:
            shares: tl.tuple = ()
            for column in tl.static_range(len(dy_row)):
                shares += (
                    dy_row[column] * reciprocal_of((depth, height, outputs[column]), window, divisor, zero.dtype),
                )
        else:
            argmax_row = load_row(argmax_reader, tiling.source.rows[row], tiling.source, 0)

        updated: tl.tuple = ()
        for target_row in tl.static_range(len(sums)):
            if tiling.row_taps[row][target_row] < 0:
                updated += (sums[target_row],)
            elif argmax is None:
                updated += (_gather_row(sums[target_row], shares, None, 0, outputs, tiling.column_sources, window[2]),)
            else:
                row_index = row_argmax_term(depth, height, tiling.row_taps[row][target_row], window)
                updated += (
                    _gather_row(
                        sums[target_row], dy_row, argmax_row, row_index, outputs, tiling.column_sources, window[2]
                    ),
                )
        sums = updated

    writer = cursor_at(dx, dx_strides, tile, corner, live, tiling.target)
    for target_row in tl.static_range(len(sums)):
        store_row(writer, tiling.target.rows[target_row], tiling.target, sums[target_row])


def lower(program: Program[KernelCall], op: Pool, geometry: Geometry, operands: Sequence[Buffer | None]) -> None:
    """`operands` are dy, the argmax or None, and dx."""
    geometry = geometry.with_batch_as_rows()
    argmax = geometry.outputs[1]
    tiles = choose_tiles(geometry, Budget(targets=32 if op.window.taps <= 9 else 16), backward=True)
    arguments = (
        *map(geometry.strides, (*geometry.outputs, *geometry.inputs)),
        tiles.lanes,
        tiles.tiling,
        device_window(geometry, argmax, unrolled=True),
        divisor_for(op),
        sum_type(op.dtype),
    )
    tiles.launch(program, pool_tiled_backward_kernel, operands, arguments)
