"""Computes the gradient of an average over boxes.

    dx[i] = Σ dy[o] / divisor[o] over the windows o that hold i

Along each axis, a cell is a stretch of inputs that the same windows hold, so a box of cells has one value.
It is computed once and written all over the box. dx must be written once.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import ITEMSIZE, Axis, DType, arithmetic_type, maximum, opaque, select
from slidewin._core.window import counting
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Table, Target, Value, access
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.loops.grid import COLUMNS, INNER, PLANES, Grid
from slidewin._cpu.loops.problem import Problem, fitted_lanes
from slidewin._cpu.window.pool.boxes import (
    box_grid,
    divisor_factors,
    each_box,
    factors_along,
    join_whole_axes,
    window_strides,
)
from slidewin._ops.pool import Pool

START, COUNT, FIRST_WINDOW, WINDOWS = range(4)
"""These are the columns of an axis's table, which has a row for each cell."""

DY, DX = range(2)
_MOST_CELL_ELEMENTS = 1 << 13


class BoxBackwardSchedule(NamedTuple):
    dtype: DType
    spacings: tuple[access.Spacing, ...]
    planar: bool
    lanes: int
    chains: int
    """So many vectors of channels are summed side by side."""
    ragged: bool
    """Whether the channels do not fill the last run's vectors."""


class BoxBackwardArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    tables: tuple[Table, ...]
    divisors: tuple[Table, ...]


def box_backward(
    k: Builder, frame: Frame, schedule: BoxBackwardSchedule, args: BoxBackwardArguments[Value, Pointer]
) -> None:
    dtype, spacings, planar, lanes, chains, ragged = schedule
    compute = arithmetic_type(dtype)
    lane_strides = _lane_strides(args.grid, planar)
    steps = [access.step_of(spacings[array], lane_strides[array], ITEMSIZE[dtype]) for array in (DY, DX)]
    with each_box(k, frame, args.grid, args.tables, planar, chains * lanes) as box:

        def walk(array: int, first: int, count: int) -> tuple[list[Pointer], list[tuple[Value, tuple[Value]]]]:
            """Returns the start and the loops over an array's part of the box, which these columns describe."""
            axes = list(zip(box.cells, window_strides(args.grid, array), strict=True))
            start = sum((cell[first] * stride for cell, stride in axes), box.offsets[array])
            return [frame.pointer(array, dtype) + start], [(cell[count], (stride,)) for cell, stride in axes]

        real = [k.clamp(box.left - chain * lanes, 0, lanes) for chain in range(chains)]
        counts = [count if planar or ragged else None for count in real]
        sums = [k.variable(0, compute, lanes) for _ in counts]
        starts, levels = walk(DY, FIRST_WINDOW, WINDOWS)
        with k.nest(starts, *levels) as (indices, (place,)):
            axes = zip(args.divisors, box.cells, indices, strict=True)
            depth, rows, columns = (table[cell[FIRST_WINDOW] + index] for table, cell, index in axes)
            for chain, (total, count) in enumerate(zip(sums, counts, strict=True)):
                gradient = access.load(k, place + steps[DY] * (chain * lanes), lanes, count, steps[DY])
                total.value += widen(gradient, compute) / (depth * rows * columns).to(compute)
        values = [narrow(total.value, dtype) for total in sums]
        starts, levels = walk(DX, START, COUNT)
        if planar:
            planes = (real[0], (args.grid.dims[PLANES].strides[DX],))
            spilled, width = k.spill(values), levels[2][0]
            with k.nest(starts, planes, *levels[:2]) as ((plane, *_), (place,)):
                value = k.value(spilled[plane], dtype, lanes)
                with k.either(width >= lanes) as (long, short):
                    with long, k.loop(width, step=lanes) as (done,):  # the last vector moves back to end on the edge
                        access.store(k, place + steps[DX] * k.minimum(done, width - lanes), value, step=steps[DX])
                    with short:
                        access.store(k, place, value, width, steps[DX])
        else:
            with k.nest(starts, *levels) as (_, (place,)):
                for chain, (value, count) in enumerate(zip(values, counts, strict=True)):
                    k.prefetch(place + steps[DX] * ((chain + chains) * lanes))
                    access.store(k, place + steps[DX] * (chain * lanes), value, count, steps[DX])


def _lane_strides(grid: Grid[Int], planar: bool) -> tuple[Int, Int]:
    """Channels-first, dy's lanes run across planes and dx's along a row."""
    return grid.dims[PLANES if planar else INNER].strides[DY], grid.dims[COLUMNS if planar else INNER].strides[DX]


def _longest_cells(problem: Problem) -> list[int]:
    """Returns a limit for D, H and W. Threads can share a box that is cut up, and write its memory in order."""
    room = max(1, _MOST_CELL_ELEMENTS // problem.inner.extent)
    longest = []
    for slide in reversed(problem.three_slides()):
        longest.append(select(room < slide.axis.size, room, slide.axis.length))
        room = maximum(1, room // slide.axis.size)
    return longest[::-1]


@opaque
def _cells_of(axis: Axis, longest: int) -> tuple[Numbers, int]:
    """Returns the table of an axis's cells, and their number."""
    outputs = counting(axis.outputs)
    first, count = axis.real_taps(outputs)
    starts = np.clip(axis.starts(outputs) + first, 0, axis.length)
    edges = np.unique(np.concatenate([starts, starts + count, counting(0, axis.length, longest), [axis.length]]))
    first_window = np.searchsorted(starts + count, edges[:-1], side="right")
    windows = np.searchsorted(starts, edges[:-1], side="right") - first_window
    return np.stack([edges[:-1], np.diff(edges), first_window, windows], axis=1), len(windows)


def plan_box_backward(target: Target, problem: Problem, op: Pool) -> KernelPlan:
    """The windows must not be dilated."""
    problem = join_whole_axes(problem)
    slides, planar = problem.three_slides(), problem.planar
    tables, cells = zip(*map(_cells_of, [slide.axis for slide in slides], _longest_cells(problem)), strict=True)
    channels = problem.inner.extent
    row = slides[2].axis.size if planar else channels
    lanes = fitted_lanes(target.vector_bytes, ITEMSIZE[arithmetic_type(op.dtype)], row)
    chains = next((count for count in (8, 4) if channels >= count * lanes), 1)
    grid, cycles = box_grid(problem, cells, chains * lanes, target.threads)
    spacings = tuple(access.spacing_of(stride, ITEMSIZE[op.dtype]) for stride in _lane_strides(grid, planar))
    schedule = BoxBackwardSchedule(op.dtype, spacings, planar, lanes, chains, ragged=channels % (chains * lanes) > 0)
    factors = map(opaque(factors_along), [slide.axis for slide in slides], divisor_factors(op))
    arguments = BoxBackwardArguments(grid, tuple(tables), tuple(factors))
    return KernelPlan(target, box_backward, schedule, arguments, scratch=0, tasks=grid.tasks, cycles=cycles)
