"""The tiled pool takes small fixed windows: y[o] = max, min or mean over t of x[o s - before + t d].

Bytes: x and y, once each, and the argmax if asked for. The reduction is separable: each source row is reduced along
the width once, then merged into every row of the tile that it reaches. That order is row-major, which keeps ties right.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from slidewin._cuda.accumulators import SUM_UNIT, Accumulator, accumulator_for, finish, merge, partial_dtypes
from slidewin._cuda.axes import DeviceAxis, argmax_term, device_window, first_argmax, row_argmax_term
from slidewin._cuda.geometry import WindowGeometry
from slidewin._cuda.lanes import Lanes, locate
from slidewin._cuda.launch import THREADS, CudaProgram, KernelCall
from slidewin._cuda.tiles import cursor_at, load_row, source_corner, store_row, target_corner
from slidewin._cuda.tiling import RegisterTiling, choose_tiles
from slidewin._ops.pool import Pool


@triton.jit
def _reduce_taps(sources: tl.tuple, columns: tl.tuple, axis: DeviceAxis, accumulator: Accumulator) -> tl.tuple:
    """Returns the partial result of these columns of one source row. Its argmax counts from the first of them."""
    elements: tl.tuple = ()
    for tap in tl.static_range(len(columns)):
        value = sources[columns[tap]]
        elements += ((value, value * (1 / SUM_UNIT) if accumulator.combine == "mean" else tap * axis.argmax_per_tap),)
    partial = elements[0]
    for tap in tl.static_range(1, len(elements)):
        partial = merge(partial, elements[tap], accumulator, may_be_empty=False)
    return partial


@triton.jit
def _merge_row(
    results: tl.tuple,
    partials: tl.tuple,
    row_index: tl.tensor,
    first_column: tl.tensor,
    axis: DeviceAxis,
    accumulator: Accumulator,
) -> tl.tuple:
    merged: tl.tuple = ()
    for column in tl.static_range(len(results)):
        partial = partials[column]
        if accumulator.with_argmax:
            partial = (partial[0], row_index + argmax_term(first_column + column, 0, axis) + partial[1])
        merged += (merge(results[column], partial, accumulator, may_be_empty=False),)
    return merged


@triton.jit
def pool_tiled_kernel(
    x: tl.tensor,
    y: tl.tensor,
    argmax: tl.tensor,
    x_strides: tl.tuple,
    y_strides: tl.tuple,
    argmax_strides: tl.tuple,
    lanes: Lanes,
    tiling: RegisterTiling,
    window: tl.tuple,
    accumulator: Accumulator,
) -> None:
    vector: tl.constexpr = tiling.target.vector
    tile, live = locate(lanes, THREADS)
    corner, around = target_corner(tile, tiling), source_corner(tile, (0, 0, 0), tiling)
    reader = cursor_at(x, x_strides, tile, around, live, tiling.source)
    writer = cursor_at(y, y_strides, tile, corner, live, tiling.target)
    if argmax is not None:
        argmax_writer = cursor_at(argmax, argmax_strides, tile, corner, live, tiling.target)
    rows = [load_row(reader, at, tiling.source, accumulator.identity) for at in tiling.source.rows]
    partials = [[_reduce_taps(row, taps, window[2], accumulator) for taps in tiling.column_sources] for row in rows]

    # Padding never beats anything, so a window of nothing better keeps the argmax that it starts with.
    nothing = tl.full((THREADS, vector), accumulator.identity, rows[0][0].dtype)
    for target_row in tl.static_range(len(tiling.target.rows)):
        depth, height = corner[0] + tiling.target.rows[target_row][0], corner[1] + tiling.target.rows[target_row][1]
        results: tl.tuple = ()
        for column in tl.static_range(tiling.axes[2].tile):
            second = nothing if argmax is None else first_argmax((depth, height, corner[2] + column), window)
            results += ((nothing, second),)
        for row in tl.static_range(len(partials)):
            if tiling.row_taps[row][target_row] >= 0:
                row_index = row_argmax_term(depth, height, tiling.row_taps[row][target_row], window)
                results = _merge_row(results, partials[row], row_index, corner[2], window[2], accumulator)

        values: tl.tuple = ()
        for column in tl.static_range(len(results)):
            values += (finish(results[column], (depth, height, corner[2] + column), window, accumulator),)
        store_row(writer, tiling.target.rows[target_row], tiling.target, values)
        if argmax is not None:
            store_row(argmax_writer, tiling.target.rows[target_row], tiling.target, [result[1] for result in results])


def lower(program: CudaProgram, op: Pool, geometry: WindowGeometry) -> None:
    geometry = geometry.with_batch_as_rows()
    (x,), (y, argmax) = geometry.inputs, geometry.outputs
    accumulator = accumulator_for(op, partial_dtypes(op))
    sources_per_target = math.prod(
        axis.size if axis.dilation > 1 else min(axis.size, axis.stride) for axis in geometry.axes
    )
    # A thread has 32 registers for its partial results, and 64 for the sources under them.
    has_pairs = accumulator.with_argmax or accumulator.combine == "mean"
    targets = min(16 if has_pairs else 32, 64 // (sources_per_target * geometry.axes[0].size))
    tiles = choose_tiles(geometry, targets, program.schedule, backward=False)
    operands = (x, y, argmax)
    window = device_window(geometry, argmax, unrolled=True)
    arguments = (*map(geometry.strides, operands), tiles.lanes, tiles.tiling, window, accumulator)
    program.add(KernelCall(pool_tiled_kernel, operands, arguments, tiles.lanes.blocks, tiles.reach))
