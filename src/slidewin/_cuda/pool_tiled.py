"""Small fixed windows: y[o] = max, min or mean over t of x[o s - before + t d].

Bytes: x and y, once each, and the argmax if asked for. The reduction is separable: each source row is reduced along
the width once, then merged into every row of the tile that it reaches. That order is row-major, which keeps ties right.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from slidewin._core import Buffer, Program
from slidewin._cuda.axes import (
    DeviceAxis,
    DivisorRule,
    argmax_term,
    average,
    average_in_range,
    device_window,
    divisor_for,
    first_argmax,
    row_argmax_term,
)
from slidewin._cuda.geometry import Geometry
from slidewin._cuda.lanes import Lanes, locate
from slidewin._cuda.launch import KernelCall, fixed
from slidewin._cuda.tiles import cursor_at, load_row, source_corner, store_row, target_corner
from slidewin._cuda.tiling import Budget, RegisterTiling, choose_tiles
from slidewin._cuda.values import SUM_UNIT, beats, combine_for, extreme, identity_of
from slidewin._ops.pool import Pool


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """Two partial results as one. Each is (value,), (value, argmax), or for a "mean" a sum in two units."""
    if combine == "sum":
        merged: tl.tuple = (earlier[0] + later[0],)
    elif combine == "mean":
        merged = (earlier[0] + later[0], earlier[1] + later[1])
    elif len(earlier) == 1:
        merged = (extreme(earlier[0], later[0], combine),)
    else:
        wins = beats(later[0], earlier[0], combine)
        merged = (tl.where(wins, later[0], earlier[0]), tl.where(wins, later[1], earlier[1]))
    return merged


@triton.jit
def _reduce_row(
    sources: tl.tuple, column_sources: tl.tuple, axis: DeviceAxis, combine: tl.constexpr, with_argmax: tl.constexpr
) -> tl.tuple:
    """Each target column's result over one source row. An argmax here is relative to the row's first tap."""
    partials: tl.tuple = ()
    for column in tl.static_range(len(column_sources)):
        elements: tl.tuple = ()
        for tap in tl.static_range(len(column_sources[column])):
            element: tl.tuple = (sources[column_sources[column][tap]],)
            if with_argmax:
                element += (tap * axis.argmax_per_tap,)
            elif combine == "mean":
                element += (element[0] * (1 / SUM_UNIT),)
            elements += (element,)
        partial = elements[0]
        for tap in tl.static_range(1, len(elements)):
            partial = _merge(partial, elements[tap], combine)
        partials += (partial,)
    return partials


@triton.jit
def _merge_row(
    results: tl.tuple,
    partials: tl.tuple,
    row_index: tl.tensor,
    first_column: tl.tensor,
    axis: DeviceAxis,
    combine: tl.constexpr,
) -> tl.tuple:
    merged: tl.tuple = ()
    for column in tl.static_range(len(results)):
        partial = partials[column]
        if len(partial) == 2 and combine != "mean":
            partial = (partial[0], row_index + argmax_term(first_column + column, 0, axis) + partial[1])
        merged += (_merge(results[column], partial, combine),)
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
    divisor: DivisorRule,
    combine: tl.constexpr,
    identity: tl.constexpr,
    threads: tl.constexpr,
) -> None:
    vector: tl.constexpr = tiling.target.vector
    tile, live = locate(lanes, threads)
    corner, around = target_corner(tile, tiling), source_corner(tile, (0, 0, 0), tiling)
    reader = cursor_at(x, x_strides, tile, around, live, tiling.source)
    writer = cursor_at(y, y_strides, tile, corner, live, tiling.target)
    if argmax is not None:
        argmax_writer = cursor_at(argmax, argmax_strides, tile, corner, live, tiling.target)
    rows = [load_row(reader, at, tiling.source, identity) for at in tiling.source.rows]
    partials = [_reduce_row(row, tiling.column_sources, window[2], combine, argmax is not None) for row in rows]

    # Padding never beats anything, so a window of nothing better keeps the argmax that it starts with.
    nothing = tl.full((threads, vector), identity, rows[0][0].dtype)
    for target_row in tl.static_range(len(tiling.target.rows)):
        depth, height = corner[0] + tiling.target.rows[target_row][0], corner[1] + tiling.target.rows[target_row][1]
        results: tl.tuple = ()
        for column in tl.static_range(tiling.axes[2].tile):
            if combine == "mean":
                results += ((nothing, nothing),)
            elif argmax is None:
                results += ((nothing,),)
            else:
                results += ((nothing, first_argmax((depth, height, corner[2] + column), window)),)
        for row in tl.static_range(len(partials)):
            if tiling.row_taps[row][target_row] >= 0:
                row_index = row_argmax_term(depth, height, tiling.row_taps[row][target_row], window)
                results = _merge_row(results, partials[row], row_index, corner[2], window[2], combine)

        values: tl.tuple = ()
        for column in tl.static_range(len(results)):
            if combine == "mean":
                values += (average_in_range(results[column], (depth, height, corner[2] + column), window, divisor),)
            elif divisor is not None:
                values += (average(results[column][0], (depth, height, corner[2] + column), window, divisor),)
            else:
                values += (results[column][0],)
        store_row(writer, tiling.target.rows[target_row], tiling.target, values)
        if argmax is not None:
            store_row(argmax_writer, tiling.target.rows[target_row], tiling.target, [result[1] for result in results])


def lower(program: Program[KernelCall], op: Pool, geometry: Geometry, operands: Sequence[Buffer | None]) -> None:
    """`operands` are x, y, and the argmax or None."""
    geometry = geometry.with_batch_as_rows()
    argmax = geometry.outputs[1]
    sources_per_target = math.prod(
        axis.size if axis.dilation > 1 else min(axis.size, axis.stride) for axis in geometry.axes
    )
    has_pairs = argmax is not None or combine_for(op) == "mean"
    targets = min(16 if has_pairs else 32, 64 // (sources_per_target * geometry.axes[0].size))
    tiles = choose_tiles(geometry, Budget(targets), backward=False)
    arguments = (
        *map(geometry.strides, (*geometry.inputs, *geometry.outputs)),
        tiles.lanes,
        tiles.tiling,
        device_window(geometry, argmax, unrolled=True),
        divisor_for(op),
        combine_for(op),
        fixed(identity_of(op.dtype, op.definition.combine)),
    )
    tiles.launch(program, pool_tiled_kernel, operands, arguments)
