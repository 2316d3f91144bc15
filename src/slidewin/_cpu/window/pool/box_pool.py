"""Pools boxes straight from the input, which it must read once.

Channels-last, lanes hold channels. Channels-first, they run along the box's rows and are combined at the
end, for a few planes at a time. Long sums move from their lanes to float64 totals in blocks.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import FLOATS, ITEMSIZE, Axis, DType, ceil_div, maximum, opaque
from slidewin._core.window import counting
from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Operand, Pointer, Table, Target, Value, access
from slidewin._cpu.jit.builder import Fold, Item
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import Divisor, narrow
from slidewin._cpu.jit.values import BITS, Scalar, same_width_integer
from slidewin._cpu.loops.grid import INNER, PLANES, Grid
from slidewin._cpu.loops.problem import Problem, Slide, fitted_lanes
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.window.pool.boxes import (
    CellBox,
    box_grid,
    divisor_factors,
    each_box,
    factors_along,
    is_whole,
    join_whole_axes,
    window_strides,
)
from slidewin._cpu.window.pool.epilogue import FIRST_OPERAND, PoolEpilogue
from slidewin._ops.pool import Pool, TapCounting

START, COUNT, FIRST_TAP, DIVISOR = range(4)
"""These are the columns of an axis's table, which has a row for each output."""

_SHORT_SUM = 128
"""With up to so many taps in a lane, a sum needs no float64 total."""
_LONG_ROW = 1024
"""For longer rows, more than two chains would only make fewer tasks."""
_SMALL_PLANE_BYTES = 16 << 10
_BYTES_AHEAD = 2048
_PIXELS_AHEAD = 8
_PLANE_CHAINS, _CHANNEL_CHAINS = (1, 2, 4, 8), (1, 2, 3, 4, 6, 8)
_TERMS_PER_FLUSH = {"float32": 16, "float64": 1024}


class BoxSchedule(NamedTuple):
    reducer: Reducer
    dtypes: tuple[DType, ...]
    spacings: tuple[access.Spacing, ...]
    planar: bool
    lanes: int
    chains: int
    """So many planes, or vectors of channels, are reduced side by side."""
    ragged: bool
    """Whether the channels do not fill the last run's vectors."""
    blocked: bool
    """Whether sums move to float64 totals every few terms."""
    argmax_type: Scalar | None
    ascends: bool
    """Whether an argmax meets its taps in ascending order, so that a tie needs no comparing of their numbers."""
    epilogue: PoolEpilogue | None


class BoxArguments(NamedTuple, Generic[Int, Float, Table]):
    grid: Grid[Int]
    tables: tuple[Table, ...]
    tap_strides: tuple[Int, ...]
    argmax_steps: tuple[Int, ...]
    prefetch_distance: Int | None
    parameter: Float


def box_pool(k: Builder, frame: Frame, schedule: BoxSchedule, args: BoxArguments[Value, Value, Pointer]) -> None:
    planar, lanes, reducer = schedule.planar, schedule.lanes, schedule.reducer
    strides = args.grid.dims[PLANES if planar else INNER].strides
    with each_box(k, frame, args.grid, args.tables, planar, schedule.chains * (1 if planar else lanes)) as box:
        items = _reduce_box(k, frame.pointer(0, schedule.dtypes[0]), schedule, args, box)
        if planar:
            items = [k.reduce_each(reducer.merge, items)]
        divisor = box.cells[0][DIVISOR] * box.cells[1][DIVISOR] * box.cells[2][DIVISOR]

        def locate(array: int, chain: int, width: int) -> tuple[Pointer, Value | None, Operand]:
            """Returns where a chain's results lie in an array, how many are real, and the step between them."""
            place = frame.pointer(array, schedule.dtypes[array]) + box.offsets[array]
            for index, stride in zip(box.indices, window_strides(args.grid, array), strict=True):
                place += index * stride
            step = access.step_of(schedule.spacings[array], strides[array], place.itemsize)
            count = k.clamp(box.left - chain * lanes, 0, width) if planar or schedule.ragged else None
            return place + step * (chain * lanes), count, step

        def with_epilogue(epilogue: PoolEpilogue, pooled: Value, chain: int) -> list[Value]:
            width = pooled.lanes
            places = [locate(array, chain, width) for array in range(FIRST_OPERAND, len(schedule.dtypes))]
            operands = [[access.load(k, place, width, count, step)] for place, count, step in places]
            return epilogue.apply([pooled], operands, lambda _: k.clamp(box.left - chain * lanes, 0, width))

        for chain, (total, *argmax) in enumerate(items):
            by = Divisor(divisor.to(total.dtype if schedule.blocked else reducer.divisor_type))
            results = [reducer.finalize(total, by, args.parameter)]
            if schedule.epilogue is not None:
                results = with_epilogue(schedule.epilogue, results[0], chain)
            results += [value.to(same_width_integer(value.dtype)) for value in argmax]
            for array, result in enumerate(results, 1):
                place, count, step = locate(array, chain, result.lanes)
                access.store(k, place, narrow(result, place.dtype), count, step)


def _reduce_box(
    k: Builder, source: Pointer, schedule: BoxSchedule, args: BoxArguments[Value, Value, Pointer], box: CellBox
) -> list[Item]:
    reducer, lanes, chains = schedule.reducer, schedule.lanes, range(schedule.chains)
    nothing = [k.value(reducer.identity, reducer.compute, lanes)]
    first_tap = box.cells[0][FIRST_TAP] + box.cells[1][FIRST_TAP] + box.cells[2][FIRST_TAP]
    if schedule.argmax_type:  # a box that holds only the identity reports its first tap, and an empty one -1
        is_empty = reduce(k.minimum, [cell[COUNT] for cell in box.cells]) < 1
        nothing.append(k.value(k.select(is_empty, -1, first_tap), schedule.argmax_type, lanes))
    running = Fold(k, partial(reducer.merge, ordered=schedule.ascends), [tuple(nothing) for _ in chains])
    totals = [k.variable(0, "float64", lanes) for _ in chains]
    added = k.variable(0)
    source += box.offsets[0]
    for cell, stride in zip(box.cells, window_strides(args.grid, 0), strict=True):
        source += cell[START] * stride
    lane_stride = args.tap_strides[2] if schedule.planar else args.grid.dims[INNER].strides[0]
    step = access.step_of(schedule.spacings[0], lane_stride, source.itemsize)
    offsets: list[Operand]
    if schedule.planar:  # past the last plane, chains repeat it
        offsets = [k.minimum(box.left - 1, chain) * args.grid.dims[PLANES].strides[0] for chain in chains]
    else:
        offsets = [step * (chain * lanes) for chain in chains]
    counts = [k.clamp(box.left - chain * lanes, 0, lanes) if schedule.ragged else None for chain in chains]

    def flush() -> None:
        for total, (part,) in zip(totals, running.items, strict=True):
            total.value += part.to("float64")
        running.restart([tuple(nothing) for _ in chains])

    def take(place: Pointer, tap: Value, tail: Value | None = None) -> None:
        argmax, items = [], []
        if schedule.argmax_type:
            taps_per_lane = args.argmax_steps[2] if schedule.planar else 0
            argmax = [k.iota(lanes, schedule.argmax_type) * taps_per_lane + tap]
        for offset, count in zip(offsets, counts, strict=True):
            if args.prefetch_distance is not None:
                k.prefetch(place + offset + args.prefetch_distance)
            element = access.load(k, place + offset, lanes, count if tail is None else tail, step)
            item = [reducer.map(element, args.parameter), *argmax]
            if tail is not None:
                real = k.first_lanes(tail, lanes, reducer.compute)
                item = [k.select(real, value, empty) for value, empty in zip(item, nothing, strict=True)]
            items.append(tuple(item))
        running.add(items)
        if schedule.blocked:
            added.value += 1
            with k.when((added.value & (_TERMS_PER_FLUSH[reducer.compute] - 1)).equals(0)):
                flush()

    levels = [
        (cell[COUNT], (stride, tap_step))
        for cell, stride, tap_step in zip(box.cells, args.tap_strides, args.argmax_steps, strict=True)
    ]
    with k.nest([source, first_tap], *levels[: 2 if schedule.planar else 3]) as (_, (place, tap)):
        if schedule.planar:
            width = levels[2][0]
            whole = width & -lanes
            cursors = (place, step * lanes), (tap, args.argmax_steps[2] * lanes)
            with k.loop(whole, *cursors, step=lanes) as (_, vector, vector_tap):
                take(vector, vector_tap)
            with k.when(whole < width):
                take(place + whole * step, tap + whole * args.argmax_steps[2], width - whole)
        else:
            take(place, tap)
    if schedule.blocked:
        flush()
        return [(total.value,) for total in totals]
    return running.items


def plan_box_pool(
    target: Target, problem: Problem, op: Pool, reducer: Reducer, epilogue: PoolEpilogue | None = None
) -> KernelPlan:
    problem = join_whole_axes(problem)
    slides, planar, with_argmax = problem.three_slides(), problem.planar, op.argmax is not None
    wants_indices = problem.dtypes[-1] == "int64"
    argmax_steps = tuple(slide.argmax_step(problem.dtypes[-1]) for slide in slides)
    tables = [_table(slide, factor, wants_indices) for slide, factor in zip(slides, divisor_factors(op), strict=True)]

    channels = problem.inner.extent
    lanes = fitted_lanes(target.vector_bytes, BITS[reducer.compute] // 8, slides[2].axis.size if planar else channels)
    sums_floats = op.dtype in FLOATS and not reducer.overlap
    blocked = sums_floats and op.window.taps > _SHORT_SUM * (lanes // 2 if planar else 1)
    elements = problem.planes * math.prod([slide.axis.length for slide in slides])
    prefetch_from = access.IN_PLACE_PREFETCH_FROM
    if not all([is_whole(slide.axis) for slide in slides]):  # the hardware follows a global pool with any vectors
        prefetch_from = access.prefetch_limit(target.vector_bytes, prefetch_from)
    is_cached = elements * ITEMSIZE[problem.dtypes[0]] < prefetch_from
    most_chains = target.registers // (8 if blocked else 4)
    if is_cached and (not planar or (slides[2].axis.outputs == 1 and not with_argmax)):
        most_chains = target.registers // 2  # from memory, a prefetch of the next run would then come too early
    chains = _chains(problem, lanes, most_chains)
    run = chains * (1 if planar else lanes)
    grid, cycles = box_grid(problem, [slide.axis.outputs for slide in slides], run, target.threads)

    strides = grid.dims[PLANES if planar else INNER].strides
    tap_strides = tuple(slide.strides[0] * slide.axis.dilation for slide in slides)
    lane_strides = (tap_strides[2] if planar else strides[0], *strides[1:])
    spacings = tuple(map(access.spacing_of, lane_strides, [ITEMSIZE[dtype] for dtype in problem.dtypes]))
    argmax_type: Scalar | None = None
    if with_argmax:
        plane = reduce(maximum, [slide.index_step * slide.axis.length for slide in slides])
        argmax_type = "uint32" if plane < 2**31 else "uint64"
    ragged = not planar and channels % run > 0
    dims = [slide.dim for slide in problem.slides]
    ascends = with_argmax and dims == sorted(dims)
    schedule = BoxSchedule(
        reducer, problem.dtypes, spacings, planar, lanes, chains, ragged, blocked, argmax_type, ascends, epilogue
    )
    prefetch_distance = None if is_cached else _prefetch_distance(problem, run, strides[0])
    arguments = BoxArguments(grid, tuple(tables), tap_strides, argmax_steps, prefetch_distance, op.p)
    return KernelPlan(target, box_pool, schedule, arguments, scratch=0, tasks=grid.tasks, cycles=cycles)


def _table(slide: Slide, factor: TapCounting | int, wants_indices: bool) -> Numbers:
    if is_whole(slide.axis):
        return [0, slide.axis.length, 0, slide.axis.length if isinstance(factor, TapCounting) else factor]
    return _table_of_cells(slide.axis, factor, wants_indices, slide.index_step if wants_indices else slide.tap_step)


@opaque
def _table_of_cells(axis: Axis, factor: TapCounting | int, wants_indices: bool, step: int) -> Numbers:
    outputs = counting(axis.outputs)
    first, count = axis.real_taps(outputs)
    start = axis.starts(outputs) + first * axis.dilation
    return np.array([start, count, (start if wants_indices else first) * step, factors_along(axis, factor)], np.int64).T


def _chains(problem: Problem, lanes: int, most: int) -> int:
    """Returns how many planes or vectors go side by side. The last run's idle vectors may add a quarter to the work."""
    if problem.planar:
        planes = problem.outer[-1].extent if problem.outer else 1
        has_long_rows = problem.three_slides()[2].axis.size > _LONG_ROW
        return max([count for count in _PLANE_CHAINS if count <= min(2 if has_long_rows else most, lanes, planes)])
    vectors = ceil_div(problem.inner.extent, lanes)
    return max([count for count in _CHANNEL_CHAINS if count <= min(most, vectors) and -vectors % count <= vectors // 4])


def _prefetch_distance(problem: Problem, run: int, stride: int) -> int:
    """Returns the bytes from an element to the one that takes its place in the next run, row of boxes or page."""
    rows, columns = problem.three_slides()[1:]
    if problem.planar:
        if abs(stride) <= _SMALL_PLANE_BYTES and stride:
            return run * stride
        return rows.axis.size * rows.strides[0] or _BYTES_AHEAD
    return run * stride if run < problem.inner.extent else _PIXELS_AHEAD * columns.strides[0]
