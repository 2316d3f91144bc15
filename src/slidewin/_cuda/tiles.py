"""These functions move a register tile. A tile is a tuple of rows, a row is a tuple of columns, and a column is a
tensor of (threads, channels): every thread keeps its own neighbours in its own registers.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._cuda.lanes import aligned, inside, offset_at
from slidewin._cuda.tiling import AxisTiling, Patch, RegisterTiling
from slidewin._cuda.values import masked_load, narrow


class Cursor(NamedTuple):
    """A cursor places a patch in a tensor. Neighbouring columns are then constant offsets, and cost no instruction."""

    origin: tl.tensor
    steps: tl.tuple
    corner: tl.tuple
    live: tl.tensor
    runs_inside: tl.tuple


@triton.jit
def _source_position(tile: tl.tensor, round_number: tl.tensor, along: AxisTiling) -> tl.tensor:
    position = tile * along.step + (along.origin + round_number * along.jump)
    if along.divisor > 1:
        position = tl.where(position % along.divisor == 0, position // along.divisor, -1)
    return position


@triton.jit
def source_corner(tile: tl.tuple, rounds: tl.tuple, tiling: RegisterTiling) -> tl.tuple:
    """Returns where the sources of a tile lie, in the given round of each axis."""
    return [_source_position(tile[axis], rounds[axis], tiling.axes[axis]) for axis in (0, 1, 2)]


@triton.jit
def target_corner(tile: tl.tuple, tiling: RegisterTiling) -> tl.tuple:
    return [tile[axis] * tiling.axes[axis].tile for axis in (0, 1, 2)]


@triton.jit
def filled(value: tl.tensor, rows: tl.constexpr, columns: tl.constexpr) -> tl.tuple:
    return ((value,) * columns,) * rows


@triton.jit
def _unzip(run: tl.tensor) -> tl.tuple:
    """Returns the columns of a (threads, count) tensor. Each thread holds a whole run, so no data moves."""
    parts: tl.tuple = (run,)
    for _ in tl.static_range(4):
        if parts[0].shape[1] > 1:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for index in tl.static_range(len(parts)):
                even, odd = tl.split(tl.reshape(parts[index], (run.shape[0], parts[index].shape[1] // 2, 2)))
                evens += (even,)
                odds += (odd,)
            parts = evens + odds
    return parts


@triton.jit
def zip_columns(columns: tl.tuple) -> tl.tensor:
    """Returns a power of two of columns as one tensor. This is the inverse of `_unzip`."""
    for _ in tl.static_range(6):
        if len(columns) > 1:
            joined: tl.tuple = ()
            for index in tl.static_range(len(columns) // 2):
                pairs = tl.join(columns[index], columns[index + len(columns) // 2])
                joined += (tl.reshape(pairs, (pairs.shape[0], 2 * pairs.shape[1])),)
            columns = joined
    return columns[0]


@triton.jit
def cursor_at(
    pointer: tl.tensor, strides: tl.tuple, tile: tl.tuple, corner: tl.tuple, live: tl.tensor, patch: Patch
) -> Cursor:
    """Returns what all the rows of a patch share, at `corner` in the plane of `tile`."""
    alignment: tl.constexpr = patch.alignment * patch.vector
    origin = pointer + aligned(offset_at(corner, tile, strides, patch.vector), alignment)
    steps = (aligned(strides[0], alignment), aligned(strides[1], alignment), aligned(strides[2], patch.vector))
    # An aligned block of columns lies in the tensor wholly or not at all.
    runs = [inside(corner[2] + run[0] // patch.alignment * patch.alignment, patch.lengths[2]) for run in patch.runs]
    return Cursor(origin, steps, corner, live, runs)


@triton.jit
def row_inside(cursor: Cursor, row: tl.tuple, patch: Patch) -> tl.tensor:
    in_depth = inside(cursor.corner[0] + row[0], patch.lengths[0])
    return cursor.live & in_depth & inside(cursor.corner[1] + row[1], patch.lengths[1])


@triton.jit
def columns_inside(cursor: Cursor, patch: Patch) -> tl.tuple:
    columns: tl.tuple = ()
    for run in tl.static_range(len(patch.runs)):
        columns += (cursor.runs_inside[run],) * patch.runs[run][1]
    return columns


@triton.jit
def load_row(cursor: Cursor, row: tl.tuple, patch: Patch, padding: tl.constexpr) -> tl.tuple:
    """Returns the columns of one row of a patch, widened for arithmetic, with `padding` outside the tensor."""
    start = cursor.origin + (row[0] * cursor.steps[0] + row[1] * cursor.steps[1])
    live = row_inside(cursor, row, patch)
    columns: tl.tuple = ()
    for run in tl.static_range(len(patch.runs)):
        offsets = patch.runs[run][0] * cursor.steps[2] + tl.arange(0, patch.runs[run][1] * patch.vector)[None, :]
        values = masked_load(start + offsets, live & cursor.runs_inside[run], padding)
        columns += (values,) if patch.runs[run][1] == 1 else _unzip(values)
    return columns


@triton.jit
def store_row(cursor: Cursor, row: tl.tuple, patch: Patch, columns: tl.tuple) -> None:
    """Rounds one row of targets to the tensor's type, and writes it."""
    start = cursor.origin + (row[0] * cursor.steps[0] + row[1] * cursor.steps[1])
    live = row_inside(cursor, row, patch)
    if patch.is_contiguous:
        # As one run: where the rows are not aligned, Triton then exchanges values to keep the stores coalesced.
        offsets = tl.arange(0, len(columns))[None, :]
        mask = live & inside(cursor.corner[2] + offsets // patch.alignment * patch.alignment, patch.lengths[2])
        tl.store(start + offsets, narrow(zip_columns(columns), start.dtype.element_ty), mask)
    else:
        real = columns_inside(cursor, patch)
        for column in tl.static_range(len(columns)):
            offsets = column * cursor.steps[2] + tl.arange(0, patch.vector)[None, :]
            tl.store(start + offsets, narrow(columns[column], start.dtype.element_ty), live & real[column])
