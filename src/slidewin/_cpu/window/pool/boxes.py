"""Windows that barely overlap (adaptive, global and block pooling) are read as boxes with run-time bounds.

Nothing is staged, since no element is used often. Each axis is cut into cells, described by a table.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from slidewin._core import Axis, Loop, ceil_div, maximum, minimum, select
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import Builder, Frame, Pointer, Value
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Dim, Grid, each_tile
from slidewin._cpu.loops.problem import Problem, Slide
from slidewin._ops.pool import Pool, TapCounting

_CELL_WORDS = 4
_ELEMENTS_PER_TILE = 1 << 13
_FEW_TILES = 64
"""With fewer tiles, the channels are cut too, so that threads can share the work."""
_ELEMENTS_PER_CYCLE = 2
_CYCLES_PER_PLANAR_BOX = 20
_CYCLES_PER_CHANNEL_OF_A_BOX = 2


class CellBox(NamedTuple):
    """A box has one cell of each axis, for a run of planes (channels-first) or channels (channels-last)."""

    offsets: list[Value]
    """The run starts at these offsets in the arrays."""
    left: Value
    """So many planes or channels lie from the run's first to the tile's end."""
    indices: list[Value]
    cells: list[Pointer]


@contextmanager
def each_box(
    k: Builder, frame: Frame, grid: Grid[Value], tables: Sequence[Pointer], planar: bool, run: int
) -> Iterator[CellBox]:
    lane_dim = PLANES if planar else INNER
    strides = grid.dims[lane_dim].strides
    with each_tile(k, frame, grid) as tile:
        size = tile.size(lane_dim)
        cursors = [(tile.offset(array), stride * run) for array, stride in enumerate(strides)]
        with k.loop(size, *cursors, step=run) as (done, *offsets), k.loop(tile.size(COLUMNS)) as (column,):
            indices = [tile.indices[DEPTH], tile.indices[ROWS], tile.origin(COLUMNS) + column]
            left = size - done
            cells = [table.at(index * _CELL_WORDS) for table, index in zip(tables, indices, strict=True)]
            yield CellBox(offsets, left, indices, cells)


def window_strides(grid: Grid[Value], array: int) -> list[Value]:
    return [grid.dims[dim].strides[array] for dim in (DEPTH, ROWS, COLUMNS)]


def box_grid(problem: Problem, cells: Sequence[int], run: int, threads: int) -> tuple[Grid[int], float]:
    """Returns the grid over so many cells of each axis, and the cycles that it takes."""
    slides = problem.three_slides()
    outer = [problem.unit_loop()] * (2 - len(problem.outer)) + list(problem.outer)
    elements = math.prod(maximum(slide.axis.length, slide.axis.outputs * slide.axis.size) for slide in slides)
    per_cell = run * ceil_div(elements, math.prod(cells))
    columns = minimum(cells[2], ceil_div(_ELEMENTS_PER_TILE, per_cell))
    runs = run * ceil_div(_ELEMENTS_PER_TILE, per_cell * columns)
    dims = [Dim.cut(loop) for loop in outer[:-1]] + [Dim.cut(outer[-1], runs if problem.planar else 1)]
    for slide, count, size in zip(slides, cells, (1, 1, columns), strict=True):
        dims.append(Dim.cut(Loop(count, slide.strides), size)._replace(advances=(0,) * len(slide.strides)))
    cuts_channels = not problem.planar and math.prod(dim.tiles for dim in dims) < _FEW_TILES
    dims.append(Dim.cut(problem.inner, select(cuts_channels, runs, problem.inner.extent)))
    per_box = _CYCLES_PER_PLANAR_BOX if problem.planar else _CYCLES_PER_CHANNEL_OF_A_BOX
    cycles = problem.planes * (elements / _ELEMENTS_PER_CYCLE + math.prod(cells) * per_box)
    return Grid.of(dims, cycles, threads), cycles


def divisor_factors(op: Pool) -> list[TapCounting | int]:
    """Returns what gives the factor of the divisor along D, H and W. The first has all of a fixed divisor."""
    return [op.tap_counting] * 3 if op.divisor is None else [op.divisor, 1, 1]


def factors_along(axis: Axis, factor: TapCounting | int) -> Integers:
    """Returns an axis's factor of the divisor, at each output."""
    if isinstance(factor, TapCounting):
        return factor.counts(axis, counting(axis.outputs))
    return np.full(axis.outputs, factor, np.int64)


def join_whole_axes(problem: Problem) -> Problem:
    """Returns the problem with neighbouring axes that are pooled whole as one long axis."""
    pooled = int(problem.backward)  # the array that the windows lie on
    slides: list[Slide] = []
    for slide in problem.slides:
        if slides and is_whole(slides[-1].axis) and is_whole(slide.axis):
            above, length = slides[-1], slide.axis.length
            if (above.strides[pooled], above.index_step) == (slide.strides[pooled] * length, slide.index_step * length):
                length *= slides.pop().axis.length
                slide = slide._replace(axis=Axis(length, 1, length))
        slides.append(slide)
    return problem._replace(slides=tuple(slides))


def is_whole(axis: Axis) -> bool:
    return axis == Axis(axis.length, 1, axis.length)
