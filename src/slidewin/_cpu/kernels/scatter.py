"""Values sent to the places that their argmax names: unpooling, and the gradient of max or min over large windows.

    y[index[o]] = x[o]    or    dx[index[o]] += dy[o]

It must read the values and their argmax, and write the result, once. A plane is zeroed just ahead of the highest
index met so far, so that a line is still in the cache when its value arrives. The same comparison catches
every index outside the plane. One thread owns a plane, or a stretch of one, and goes through the values in
logical order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from slidewin._core.dtypes import ITEMSIZE, arithmetic_type
from slidewin._core.window import Integers, Shape, Window, ceil_div, counting, round_up
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import LINE, Frame
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Operand, Pointer, Value
from slidewin._cpu.loops.grid import INNER, Dim, Grid, each_tile
from slidewin._cpu.loops.problem import Array, Loop, by_stride, loops_of, merged

SOURCE, TARGET, ARGMAX = range(3)
PIXELS = -2
"""The dimension of the grid that cuts a plane."""
_ZEROED_AHEAD = 16384
_SENT = 8
"""Values in a vector."""
_LEAST_SHARES, _MOST_SHARES = 4, 32
_CYCLES_PER_SHARE = 2_000_000
"""A few planes are cut into shares for the threads. Each costs some locality, so only much work gets many."""


class ScatterSchedule(NamedTuple):
    dtype: str
    argmax_type: str
    adds: bool
    planar: bool
    direct: bool
    """Values go straight to the result. Otherwise a plane is built in scratch, and then written out."""
    packed: bool
    """The tile's channels of neighbouring pixels are neighbours too."""
    spacing: access.Spacing
    in_vectors: bool
    """Values and indices lie in runs, in which no two add to one place."""


class PlaneRows(NamedTuple):
    """A plane in logical order: the offsets of its rows in some arrays, and the strides along a row."""

    number: Any
    offsets: tuple[Any, ...]
    length: Any
    strides: tuple[Any, ...]


class TapIndices(NamedTuple):
    """A narrow argmax names the index `row_origins[row] + column_origins[column] + offsets[argmax]`."""

    row_origins: Any
    column_origins: Any
    offsets: Any
    count: Any
    """Of taps. Any other argmax takes the offset after theirs, which lies outside every plane."""
    lowest: Any
    highest: Any
    """Of a row's indices, from its origin."""


class ScatterArguments(NamedTuple):
    grid: Grid
    sources: PlaneRows
    targets: PlaneRows
    pixel_pitch: Any
    ahead: Any
    taps: TapIndices | None


def scatter(k: Builder, frame: Frame, schedule: ScatterSchedule, args: ScatterArguments) -> None:
    compute = arithmetic_type(schedule.dtype) if schedule.adds else schedule.dtype
    size, lanes = ITEMSIZE[compute], k.target.vector_bytes // ITEMSIZE[compute]
    channel_strides = args.grid.dims[INNER].strides
    with each_tile(k, frame, args.grid) as tile:
        source, result, argmax = (
            frame.pointer(array, dtype) + tile.offset(array)
            for array, dtype in enumerate((schedule.dtype, schedule.dtype, schedule.argmax_type))
        )
        first, pixels = tile.origin(PIXELS), tile.size(PIXELS)
        plane = result if schedule.direct else frame.scratch.of(compute)
        channels = 1 if schedule.planar else tile.size(INNER)
        pitch = size if schedule.planar else args.pixel_pitch.held()
        zeroed, ahead = k.variable(0), k.variable(0)

        def zero_up_to(end: Value) -> None:
            fresh = end - zeroed.value
            runs, run = (1, fresh * pitch // size) if schedule.packed else (fresh, channels)
            with k.nest([plane + zeroed.value * pitch], (runs, (pitch,))) as (_, (place,)):
                access.zero(k, place, run)
            zeroed.value, ahead.value = end, 0

        def send(value: Pointer, index: Value, channel: Operand) -> None:
            """`index` counts from the tile's first pixel."""

            def put() -> None:
                place = (plane + index * pitch).at(channel)
                k.store(place, k.load(place) + widen(k.load(value), compute) if schedule.adds else k.load(value))

            with k.either(index.to("uint64") < zeroed.value, likely=True) as (usual, beyond):
                with usual:
                    put()
                with beyond, k.either(index.to("uint64") < pixels) as (inside, outside):
                    with inside:
                        zero_up_to(k.minimum(index + args.ahead, pixels))
                        put()
                    with outside, k.when((index + first + 1).to("uint64") > args.grid.dims[PIXELS].extent):
                        frame.fail()

        def send_run(values: Pointer, indices: Pointer, length: Operand) -> None:
            """A vector at a time wherever all its places are zeroed already, and else one by one."""
            with k.loop(length, step=_SENT) as (done,):
                left = k.variable(k.minimum(length - done, _SENT))
                k.prefetch(plane + zeroed.value * pitch + ahead.value)
                k.prefetch(plane + zeroed.value * pitch + ahead.value + LINE)
                ahead.value += 2 * LINE
                with k.when(left.value.equals(_SENT)):
                    index = k.load(indices.at(done), _SENT) - first
                    with k.when(~k.any(index.to("uint64") >= zeroed.value)):
                        places = index * pitch + (0 if schedule.planar else (k.iota(_SENT, "int64") + done) * size)
                        sent = k.load(values.at(done), _SENT)
                        access.scatter(
                            k,
                            plane,
                            places,
                            access.gather(k, plane, places) + widen(sent, compute) if schedule.adds else sent,
                        )
                        left.value = 0
                with k.loop(left.value) as (lane,):
                    send(values.at(done + lane), indices[done + lane] - first, 0 if schedule.planar else done + lane)

        rows = args.sources
        with k.loop(rows.number) as (row,), ExitStack() as inside:
            origin = -first
            if args.taps is not None:
                origin += args.taps.row_origins[row]
                inside.enter_context(k.when((origin + args.taps.highest >= 0) & (origin + args.taps.lowest < pixels)))
            starts = [source + rows.offsets[0][row], argmax + rows.offsets[1][row]]
            over_columns = rows.length, [stride.held() for stride in rows.strides]
            over_channels = channels, [channel_strides[SOURCE].held(), channel_strides[ARGMAX].held()]
            if schedule.in_vectors:
                with k.nest(starts, (1, ()) if schedule.planar else over_columns) as (_, (values, indices)):
                    send_run(values, indices, rows.length if schedule.planar else channels)
            else:
                with k.nest(starts, over_columns) as ((column,), pixel):
                    base = origin if args.taps is None else origin + args.taps.column_origins[column]
                    with k.nest(pixel, over_channels) as ((channel,), (value, place)):
                        index = k.load(place).to("int64")
                        if args.taps is not None:
                            index = args.taps.offsets[k.minimum(index.to("uint64"), args.taps.count)]
                        send(value, index + base, channel)
        zero_up_to(pixels)
        if not schedule.direct:
            _write_out(k, schedule, args, plane, result, channels, lanes)


def _write_out(
    k: Builder,
    schedule: ScatterSchedule,
    args: ScatterArguments,
    plane: Pointer,
    result: Pointer,
    channels: Operand,
    lanes: int,
) -> None:
    rows = args.targets
    runs, run = (1, rows.length) if schedule.planar else (rows.length, channels)
    step = access.step_of(
        schedule.spacing, rows.strides[0] if schedule.planar else args.grid.dims[INNER].strides[TARGET], result.itemsize
    )
    with k.loop(rows.number, (plane, rows.length * args.pixel_pitch)) as (row, built):
        with k.nest([built, result + rows.offsets[0][row]], (runs, (args.pixel_pitch, rows.strides[0]))) as (
            _,
            (source, target),
        ):

            def move(first: Value, count: Operand) -> None:
                access.store(
                    k, target + first * step, narrow(k.load(source.at(first), lanes), schedule.dtype), count, step
                )

            access.each_vector(k, run, lanes, move)


def _sum_grid(parts: Sequence[Integers]) -> Integers:
    total = np.zeros(1, np.int64)
    for part in parts:
        total = np.add.outer(total, part).ravel()
    return total


def _rows(loops: Sequence[Loop], arrays: int) -> PlaneRows:
    *above, last = loops or [Loop(1, (0,) * arrays)]
    offsets = tuple(
        _sum_grid([counting(loop.extent) * loop.strides[array] for loop in above]) for array in range(arrays)
    )
    return PlaneRows(len(offsets[0]), offsets, last.extent, last.strides)


def _taps(window: Window) -> TapIndices:
    steps = [math.prod(later.length for later in window.axes[number + 1 :]) for number in range(len(window.axes))]
    origins = [axis.starts(counting(axis.outputs)) * step for axis, step in zip(window.axes, steps, strict=True)]
    offsets = _sum_grid(
        [counting(axis.size) * axis.dilation * step for axis, step in zip(window.axes, steps, strict=True)]
    )
    lowest, highest = int(origins[-1][0]), int(origins[-1][-1] + offsets.max())
    return TapIndices(_sum_grid(origins[:-1]), origins[-1], np.append(offsets, -(2**62)), window.taps, lowest, highest)


def scatter_cycles(values: int, places: int, dtype: str) -> float:
    return 8 * values + places * (0.2 if dtype == arithmetic_type(dtype) else 0.45)


def plan_scatter(
    target: Target, shape: Shape, dims: Shape, sizes: Shape, arrays: Sequence[Array], window: Window | None
) -> KernelPlan:
    """`shape` is the values', and the result's `dims` have `sizes`. With a `window` they add up, as its gradient."""
    adds, dtype, strides = window is not None, arrays[TARGET].dtype, arrays[TARGET].strides
    compute = arithmetic_type(dtype) if adds else f"uint{8 * ITEMSIZE[dtype]}"
    size, plane = ITEMSIZE[compute], math.prod(sizes)
    sources = [Loop(shape[dim], (arrays[SOURCE].strides[dim], arrays[ARGMAX].strides[dim])) for dim in dims]
    taps = _taps(window) if window is not None and arrays[ARGMAX].dtype != "int64" else None
    targets = _rows(merged([Loop(extent, (strides[dim],)) for dim, extent in zip(dims, sizes, strict=True)]), 1)

    unit = Loop(1, (0, 0, 0))
    outer = merged(sorted(loops_of(shape, dims, arrays), key=by_stride))
    closest = min((abs(strides[dim]) for dim, extent in zip(dims, sizes, strict=True) if extent > 1), default=math.inf)
    inner = outer.pop() if outer and abs(outer[-1].strides[TARGET]) < closest else unit
    planar, planes = inner is unit, math.prod(loop.extent for loop in outer)
    lane_stride = targets.strides[0] if planar else inner.strides[TARGET]
    direct = ITEMSIZE[dtype] == size and targets.number == 1 and lane_stride == size
    # Results do not depend on how a plane is shared out. Its stretches suit only values that are few, or whose
    # rows are known to land nearby, since each stretch goes through the rest in vain.
    values = math.prod(shape[dim] for dim in dims)
    cycles = planes * inner.extent * (scatter_cycles(values, plane, dtype) + plane * size / 12)
    wanted = ceil_div(min(_MOST_SHARES, max(_LEAST_SHARES, int(cycles / _CYCLES_PER_SHARE))), planes)
    is_local = taps is not None and len(dims) > 1
    stretches = (
        min(wanted, ceil_div(plane * inner.extent, 1 << 14)) if direct and (is_local or 16 * values <= plane) else 1
    )
    shares = ceil_div(wanted, stretches) if direct else ceil_div(plane * inner.extent * size, 1 << 18)
    channels = min(inner.extent, round_up(ceil_div(inner.extent, shares), LINE // size))
    pitch = targets.strides[0] if direct else channels * size

    cuts = Dim.cut(Loop(plane, (0, pitch, 0)), ceil_div(plane, stretches)), Dim.cut(inner, channels)
    grid = Grid.of([*map(Dim.cut, [unit] * (2 - len(outer)) + outer), *cuts], cycles)
    packed = not direct or (pitch == channels * size and channels == inner.extent)
    spacing = "unit" if direct else access.spacing_of(lane_stride, ITEMSIZE[dtype])
    rows = _rows(merged(sources) if taps is None else sources, 2)
    steps = rows.strides if planar else (inner.strides[SOURCE], inner.strides[ARGMAX])
    in_vectors = taps is None and steps == (ITEMSIZE[dtype], 8) and not (adds and planar)
    schedule = ScatterSchedule(
        dtype if adds else compute, arrays[ARGMAX].dtype, adds, planar, direct, packed, spacing, in_vectors
    )
    arguments = ScatterArguments(grid, rows, targets, pitch, ceil_div(_ZEROED_AHEAD, channels * size), taps)
    return KernelPlan(
        target,
        scatter,
        schedule,
        arguments,
        scratch=0 if direct else plane * pitch + LINE,
        tasks=grid.tasks,
        cycles=cycles,
    )
