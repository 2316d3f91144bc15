"""The gradient of small fixed windows is a gather: dx[i] = the sum, over the windows o that hold i, of
dy[o] / divisor[o] for an average, or of dy[o] where the argmax of o names i.

Bytes: dy, the argmax and dx, once each. Every element of dx has one writer, so there are no atomics and no zero fill.
"""

from __future__ import annotations

import triton
import triton.language as tl

from slidewin._cuda.axes import (
    DeviceAxis,
    DivisorRule,
    argmax_term,
    device_window,
    divisor_for,
    reciprocal_of,
    row_argmax_term,
)
from slidewin._cuda.geometry import WindowGeometry
from slidewin._cuda.lanes import Lanes, locate
from slidewin._cuda.launch import THREADS, CudaProgram, KernelCall
from slidewin._cuda.tiles import cursor_at, filled, load_row, source_corner, store_row, target_corner
from slidewin._cuda.tiling import Patch, RegisterTiling, choose_tiles
from slidewin._cuda.values import sum_type
from slidewin._ops.pool import Pool


@triton.jit
def _columns(first: tl.tensor, patch: Patch) -> tl.tuple:
    """Returns the position of each column of a row."""
    positions: tl.tuple = ()
    for run in tl.static_range(len(patch.runs)):
        for index in tl.static_range(patch.runs[run][1]):
            positions += (first + (patch.runs[run][0] + index),)
    return positions


@triton.jit
def _gather_row(
    sums: tl.tuple,
    dy_row: tl.tuple,
    winners: tl.tuple,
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
                if winners is None:
                    total = more
                else:
                    index = row_index + argmax_term(outputs[column_sources[column][tap]], tap, axis)
                    total = tl.where(winners[column_sources[column][tap]] == index, more, total)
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
) -> None:
    vector: tl.constexpr = tiling.target.vector
    tile, live = locate(lanes, THREADS)
    corner, around = target_corner(tile, tiling), source_corner(tile, (0, 0, 0), tiling)
    reader = cursor_at(dy, dy_strides, tile, around, live, tiling.source)
    if argmax is not None:
        argmax_reader = cursor_at(argmax, argmax_strides, tile, around, live, tiling.source)
    outputs = _columns(around[2], tiling.source)
    zero = tl.full((THREADS, vector), 0, total_type)
    sums = filled(zero, len(tiling.target.rows), tiling.axes[2].tile)

    for row in tl.static_range(len(tiling.source.rows)):
        depth, height = around[0] + tiling.source.rows[row][0], around[1] + tiling.source.rows[row][1]
        dy_row = load_row(reader, tiling.source.rows[row], tiling.source, 0)
        if argmax is None:
            shares: tl.tuple = ()
            for column in tl.static_range(len(dy_row)):
                output = (depth, height, outputs[column])
                shares += (dy_row[column] * reciprocal_of(output, window, divisor, total_type),)
            dy_row = shares
        winners = None if argmax is None else load_row(argmax_reader, tiling.source.rows[row], tiling.source, 0)

        updated: tl.tuple = ()
        for target_row in tl.static_range(len(sums)):
            totals = sums[target_row]
            if tiling.row_taps[row][target_row] >= 0:
                row_index = row_argmax_term(depth, height, tiling.row_taps[row][target_row], window)
                totals = _gather_row(totals, dy_row, winners, row_index, outputs, tiling.column_sources, window[2])
            updated += (totals,)
        sums = updated

    writer = cursor_at(dx, dx_strides, tile, corner, live, tiling.target)
    for target_row in tl.static_range(len(sums)):
        store_row(writer, tiling.target.rows[target_row], tiling.target, sums[target_row])


def lower(program: CudaProgram, op: Pool, geometry: WindowGeometry) -> None:
    geometry = geometry.with_batch_as_rows()
    (dx,), (dy, argmax) = geometry.inputs, geometry.outputs
    tiles = choose_tiles(geometry, 32 if op.window.taps <= 9 else 16, program.schedule, backward=True)
    operands = (dy, argmax, dx)
    strides = map(geometry.strides, operands)
    window = device_window(geometry, argmax, unrolled=True)
    arguments = (*strides, tiles.lanes, tiles.tiling, window, divisor_for(op), sum_type(op.dtype))
    program.add(KernelCall(pool_tiled_backward_kernel, operands, arguments, tiles.lanes.blocks, tiles.reach))
