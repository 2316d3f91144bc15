"""Sends values to the places that their argmax names, for unpooling and the gradient of max over large windows.

    y[index[o]] = x[o]    or    dx[index[o]] += dy[o]

It must read the values and their argmax, and write the result, once. A plane is zeroed just ahead of the highest
index met so far, so that a line is still in the cache when its value arrives. The same comparison catches
every index outside the plane. One thread owns a plane, or a stretch of one, and goes through the values in
logical order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import (
    ITEMSIZE,
    Array,
    DType,
    Loop,
    Shape,
    Window,
    arithmetic_type,
    ceil_div,
    maximum,
    minimum,
    round_up,
)
from slidewin._cpu.jit import LINE, Builder, Frame, Int, KernelPlan, Operand, Pointer, Table, Target, Value, access
from slidewin._cpu.jit.frame import fail
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.values import UNSIGNED
from slidewin._cpu.loops.grid import INNER, Dim, Grid, each_tile
from slidewin._cpu.window.pool import indexed
from slidewin._cpu.window.pool.indexed import ARGMAX, PLANE_ARRAY, Indexed, PlaneRows, RunArguments, Runs, RunSchedule

PIXELS = -2
"""This dimension of the grid cuts a plane."""
_BYTES_ZEROED_AHEAD = 16384
_LEAST_SHARES, _MOST_SHARES = 4, 32
_CYCLES_PER_SHARE = 2_000_000
"""A few planes are cut into shares for the threads. Each costs some locality, so only much work gets many."""
_LEAST_STRETCH_ELEMENTS = 1 << 14
_SPARSE_FROM = 16
"""With so many places for each value, every stretch of a plane can afford to go through all the values."""
_SCRATCH_SHARE = 1 / 4
"""A tile that is built in scratch aims at this share of the cache."""

_CYCLES_PER_ADDED_VALUE, _CYCLES_PER_COPIED_VALUE = 7, 5
_CYCLES_PER_PLACE = 0.2
_CYCLES_PER_CONVERTED_PLACE = 0.45
_BYTES_PER_CYCLE = 12


class ScatterSchedule(NamedTuple):
    dtype: DType
    argmax_type: DType
    adds: bool
    runs: RunSchedule
    direct: bool
    """Whether values go straight to the result. Otherwise a plane is built in scratch, and then written out.

    Direct sums of a 16-bit type still keep their unrounded totals in scratch.
    """
    packed: bool
    """Whether the tile's channels of neighbouring pixels are neighbours too."""
    spacing: access.Spacing


class ScatterArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    runs: RunArguments[Int, Table]
    destinations: PlaneRows[Int, Table]
    pixel_pitch: Int
    pixels_ahead: Int


def scatter(k: Builder, frame: Frame, schedule: ScatterSchedule, args: ScatterArguments[Value, Pointer]) -> None:
    compute = arithmetic_type(schedule.dtype) if schedule.adds else schedule.dtype
    with each_tile(k, frame, args.grid) as tile:
        source, result, argmax = (
            frame.pointer(array, dtype) + tile.offset(array)
            for array, dtype in enumerate((schedule.dtype, schedule.dtype, schedule.argmax_type))
        )
        first, pixels = tile.origin(PIXELS), tile.size(PIXELS)
        plane = result if schedule.direct else frame.scratch.of(compute)
        size = plane.itemsize
        channels = 1 if schedule.runs.planar else tile.size(INNER)
        pitch = size if schedule.runs.planar else args.pixel_pitch.held()
        zeroed, ahead = k.variable(0), k.variable(0)

        def zero_up_to(end: Value) -> None:
            fresh = end - zeroed.value
            runs, run = (1, fresh * pitch // size) if schedule.packed else (fresh, channels)
            with k.nest([plane + zeroed.value * pitch], (runs, (pitch,))) as (_, (place,)):
                access.zero(k, place, run)
            zeroed.value, ahead.value = end, 0

        def prefetch() -> None:
            for _ in range(2):
                k.prefetch(plane + zeroed.value * pitch + ahead.value)
                ahead.value += LINE

        def put(item: Indexed) -> None:
            place, value = (plane + item.index_in_plane * pitch).at(item.channel), k.load(item.value)
            if not schedule.adds:
                k.store(place, value)
            elif plane.dtype == compute:
                k.store(place, k.load(place) + widen(value, compute))
            else:
                total = frame.scratch.of(compute).at(item.index_in_plane * channels + item.channel)
                _add_and_round(k, place, total, value)

        def zero_and_put(item: Indexed) -> None:
            index = item.index_in_plane
            with k.either(index.to("uint64") < pixels) as (inside, outside):
                with inside:
                    zero_up_to(k.minimum(index + args.pixels_ahead, pixels))
                    put(item)
                with outside, k.when((index + first + 1).to("uint64") > args.grid.dims[PIXELS].extent):
                    fail(k)

        with indexed.each_run(k, schedule.runs, args.runs, (source, argmax), channels, (first, pixels)) as run:
            run.each_value(lambda: zeroed.value, put, zero_and_put, prefetch)
        zero_up_to(pixels)
        if not schedule.direct:
            _write_out(k, schedule, args, plane, result, channels)


def _add_and_round(k: Builder, place: Pointer, total: Pointer, value: Value) -> None:
    """Adds a value to a 16-bit place, by way of its float32 `total` in scratch, so that the sum is rounded once.

    Scratch is never cleared. A place that holds +0 is new, or its values have cancelled, so its total starts afresh.
    """
    with k.either(k.load(place.of("uint16")).equals(0), likely=True) as (first, later):
        with first:
            k.store(total, widen(value, total.dtype))
            k.store(place, value)
        with later:
            summed = k.load(total) + widen(value, total.dtype)
            k.store(total, summed)
            k.store(place, narrow(summed, place.dtype))


def _write_out(
    k: Builder,
    schedule: ScatterSchedule,
    args: ScatterArguments[Value, Pointer],
    plane: Pointer,
    result: Pointer,
    channels: Operand,
) -> None:
    """Rounds a plane that was built in scratch, and stores it in the result."""
    rows, lanes = args.destinations, k.target.vector_bytes // plane.itemsize
    runs, run = (1, rows.length) if schedule.runs.planar else (rows.length, channels)
    stride = rows.strides[0] if schedule.runs.planar else args.grid.dims[INNER].strides[PLANE_ARRAY]
    step = access.step_of(schedule.spacing, stride, result.itemsize)
    with k.loop(rows.number, (plane, rows.length * args.pixel_pitch)) as (row, built):
        starts = [built, result + rows.offsets[0][row]]
        with k.nest(starts, (runs, (args.pixel_pitch, rows.strides[0]))) as (_, (source, destination)):

            def move(first: Value, count: Value | None) -> None:
                place = destination + first * step
                access.store(k, place, narrow(k.load(source.at(first), lanes), schedule.dtype), count, step)

            access.each_vector(k, run, lanes, move)


def scatter_cycles(values: int, places: int, dtype: DType, adds: bool) -> float:
    is_converted = adds and dtype != arithmetic_type(dtype)
    per_value = _CYCLES_PER_ADDED_VALUE if adds else _CYCLES_PER_COPIED_VALUE
    return per_value * values + places * (_CYCLES_PER_CONVERTED_PLACE if is_converted else _CYCLES_PER_PLACE)


def plan_scatter(target: Target, arrays: Sequence[Array], dims: Shape, window: Window | None, adds: bool) -> KernelPlan:
    """The arrays are the values, the result and the argmax. A narrow argmax names the taps of the `window`."""
    dtype = arrays[PLANE_ARRAY].dtype
    compute = arithmetic_type(dtype) if adds else UNSIGNED[8 * ITEMSIZE[dtype]]
    runs = Runs(arrays, dims, window)
    size, values, plane = ITEMSIZE[compute], runs.values_per_plane, runs.pixels_per_plane
    destinations, inner = indexed.plane_rows(runs.plane_loops, 1), runs.inner
    planes = math.prod(loop.extent for loop in runs.outer)
    lane_stride = destinations.strides[0] if runs.schedule.planar else inner.strides[PLANE_ARRAY]
    itemsize, is_sparse = ITEMSIZE[dtype], _SPARSE_FROM * values <= plane
    direct = (itemsize == size or is_sparse) and destinations.number == 1 and lane_stride == itemsize
    uses_scratch = not direct or itemsize < size
    # Results do not depend on how a plane is shared out. Its stretches suit only values that are few, or whose
    # rows are known to land nearby, since each stretch goes through the rest in vain.
    cycles = planes * inner.extent * (scatter_cycles(values, plane, dtype, adds) + plane * size / _BYTES_PER_CYCLE)
    wanted = ceil_div(minimum(_MOST_SHARES, maximum(_LEAST_SHARES, math.trunc(cycles / _CYCLES_PER_SHARE))), planes)
    is_local = runs.arguments.taps is not None and runs.arguments.rows.number > 1
    stretches = 1
    if direct and (is_local or is_sparse):
        stretches = minimum(wanted, ceil_div(plane * inner.extent, _LEAST_STRETCH_ELEMENTS))
    shares = ceil_div(wanted, stretches) if direct else 1
    if uses_scratch:
        most_bytes = int(_SCRATCH_SHARE * target.cache_budget)
        shares = maximum(shares, ceil_div(ceil_div(plane, stretches) * inner.extent * size, most_bytes))
    plane_itemsize = itemsize if direct else size
    channels = minimum(inner.extent, round_up(ceil_div(inner.extent, shares), LINE // plane_itemsize))
    pitch = destinations.strides[0] if direct else channels * size

    cuts = Dim.cut(Loop(plane, (0, pitch, 0)), ceil_div(plane, stretches)), Dim.cut(inner, channels)
    grid = Grid.of([*map(Dim.cut, runs.outer), *cuts], cycles, target.threads)
    packed = not direct or (pitch == channels * itemsize and channels == inner.extent)
    spacing = "unit" if direct else access.spacing_of(lane_stride, ITEMSIZE[dtype])
    stored = dtype if adds else compute
    schedule = ScatterSchedule(stored, arrays[ARGMAX].dtype, adds, runs.schedule, direct, packed, spacing)
    pixels_ahead = ceil_div(_BYTES_ZEROED_AHEAD, channels * plane_itemsize)
    arguments = ScatterArguments(grid, runs.arguments, destinations, pitch, pixels_ahead)
    scratch = ceil_div(plane, stretches) * channels * size + LINE if uses_scratch else 0
    return KernelPlan(target, scatter, schedule, arguments, scratch, grid.tasks, cycles)
