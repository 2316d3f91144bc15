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
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core.dtypes import ITEMSIZE, DType, arithmetic_type
from slidewin._core.window import Integers, Shape, Window, ceil_div, counting, round_up
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import LINE, Frame, Int, Numbers, Table
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import UNSIGNED, Operand, Pointer, Value
from slidewin._cpu.loops.grid import INNER, Dim, Grid, each_tile
from slidewin._cpu.loops.problem import Array, Loop, by_stride, loops_of, merged

SOURCE, DESTINATION, ARGMAX = range(3)
PIXELS = -2
"""The dimension of the grid that cuts a plane."""
_ZEROED_AHEAD = 16384
_SENT = 8
"""Values in a vector."""
_LEAST_SHARES, _MOST_SHARES = 4, 32
_CYCLES_PER_SHARE = 2_000_000
"""A few planes are cut into shares for the threads. Each costs some locality, so only much work gets many."""
_LEAST_STRETCH = 1 << 14
_SPARSE_FROM = 16
"""Places per value."""
_SCRATCH_BYTES = 256 << 10
"""What a tile that is built in scratch aims at."""

_CYCLES_PER_VALUE = 8
_CYCLES_PER_PLACE = 0.2
_CYCLES_PER_CONVERTED_PLACE = 0.45
_BYTES_PER_CYCLE = 12


class ScatterSchedule(NamedTuple):
    dtype: DType
    argmax_type: DType
    adds: bool
    planar: bool
    direct: bool
    """Values go straight to the result. Otherwise a plane is built in scratch, and then written out."""
    packed: bool
    """The tile's channels of neighbouring pixels are neighbours too."""
    spacing: access.Spacing
    in_vectors: bool
    """Values and indices lie in runs, in which no two add to one place."""


class PlaneRows(NamedTuple, Generic[Int, Table]):
    """A plane in logical order: the offsets of its rows in some arrays, and the strides along a row."""

    number: Int
    offsets: tuple[Table, ...]
    length: Int
    strides: tuple[Int, ...]


class TapIndices(NamedTuple, Generic[Int, Table]):
    """A narrow argmax names the index `row_origins[row] + column_origins[column] + offsets[argmax]`."""

    row_origins: Table
    column_origins: Table
    offsets: Table
    number: Int
    """Of taps. Any other argmax takes the offset after theirs, which lies outside every plane."""
    lowest: Int
    highest: Int
    """Of a row's indices, from its origin."""


class ScatterArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    sources: PlaneRows[Int, Table]
    destinations: PlaneRows[Int, Table]
    pixel_pitch: Int
    ahead: Int
    taps: TapIndices[Int, Table] | None


def scatter(k: Builder, frame: Frame, schedule: ScatterSchedule, args: ScatterArguments[Value, Pointer]) -> None:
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
                        if schedule.adds:
                            sent = access.gather(k, plane, places) + widen(sent, compute)
                        access.scatter(k, plane, places, sent)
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
                            index = args.taps.offsets[k.minimum(index.to("uint64"), args.taps.number)]
                        send(value, index + base, channel)
        zero_up_to(pixels)
        if not schedule.direct:
            _write_out(k, schedule, args, plane, result, channels, lanes)


def _write_out(
    k: Builder,
    schedule: ScatterSchedule,
    args: ScatterArguments[Value, Pointer],
    plane: Pointer,
    result: Pointer,
    channels: Operand,
    lanes: int,
) -> None:
    rows = args.destinations
    runs, run = (1, rows.length) if schedule.planar else (rows.length, channels)
    step = access.step_of(
        schedule.spacing,
        rows.strides[0] if schedule.planar else args.grid.dims[INNER].strides[DESTINATION],
        result.itemsize,
    )
    with k.loop(rows.number, (plane, rows.length * args.pixel_pitch)) as (row, built):
        starts = [built, result + rows.offsets[0][row]]
        with k.nest(starts, (runs, (args.pixel_pitch, rows.strides[0]))) as (_, (source, destination)):

            def move(first: Value, count: Value | None) -> None:
                access.store(
                    k, destination + first * step, narrow(k.load(source.at(first), lanes), schedule.dtype), count, step
                )

            access.each_vector(k, run, lanes, move)


def _sum_grid(parts: Sequence[Integers]) -> Integers:
    total = np.zeros(1, np.int64)
    for part in parts:
        total = np.add.outer(total, part).ravel()
    return total


def _rows(loops: Sequence[Loop], arrays: int) -> PlaneRows[int, Numbers]:
    *above, last = loops or [Loop(1, (0,) * arrays)]
    offsets = tuple(
        _sum_grid([counting(loop.extent) * loop.strides[array] for loop in above]) for array in range(arrays)
    )
    return PlaneRows(len(offsets[0]), offsets, last.extent, last.strides)


def _taps(window: Window) -> TapIndices[int, Numbers]:
    steps = [math.prod(later.length for later in window.axes[number + 1 :]) for number in range(len(window.axes))]
    origins = [axis.starts(counting(axis.outputs)) * step for axis, step in zip(window.axes, steps, strict=True)]
    offsets = _sum_grid(
        [counting(axis.size) * axis.dilation * step for axis, step in zip(window.axes, steps, strict=True)]
    )
    lowest, highest = int(origins[-1][0]), int(origins[-1][-1] + offsets.max())
    return TapIndices(
        row_origins=_sum_grid(origins[:-1]),
        column_origins=origins[-1],
        offsets=np.append(offsets, -(2**62)),
        number=window.taps,
        lowest=lowest,
        highest=highest,
    )


def scatter_cycles(values: int, places: int, dtype: DType) -> float:
    per_place = _CYCLES_PER_PLACE if dtype == arithmetic_type(dtype) else _CYCLES_PER_CONVERTED_PLACE
    return _CYCLES_PER_VALUE * values + places * per_place


def plan_scatter(
    target: Target, shape: Shape, dims: Shape, sizes: Shape, arrays: Sequence[Array], window: Window | None
) -> KernelPlan:
    """`shape` is the values', and the result's `dims` have `sizes`. With a `window` they add up, as its gradient."""
    adds, dtype, strides = window is not None, arrays[DESTINATION].dtype, arrays[DESTINATION].strides
    compute = arithmetic_type(dtype) if adds else UNSIGNED[8 * ITEMSIZE[dtype]]
    size, plane = ITEMSIZE[compute], math.prod(sizes)
    sources = [Loop(shape[dim], (arrays[SOURCE].strides[dim], arrays[ARGMAX].strides[dim])) for dim in dims]
    taps = _taps(window) if window is not None and arrays[ARGMAX].dtype != "int64" else None
    destinations = _rows(merged([Loop(extent, (strides[dim],)) for dim, extent in zip(dims, sizes, strict=True)]), 1)

    unit = Loop(1, (0, 0, 0))
    outer = merged(sorted(loops_of(shape, dims, arrays).values(), key=by_stride))
    closest = min((abs(strides[dim]) for dim, extent in zip(dims, sizes, strict=True) if extent > 1), default=math.inf)
    inner = outer.pop() if outer and abs(outer[-1].strides[DESTINATION]) < closest else unit
    planar, planes = inner is unit, math.prod(loop.extent for loop in outer)
    lane_stride = destinations.strides[0] if planar else inner.strides[DESTINATION]
    direct = ITEMSIZE[dtype] == size and destinations.number == 1 and lane_stride == size
    # Results do not depend on how a plane is shared out. Its stretches suit only values that are few, or whose
    # rows are known to land nearby, since each stretch goes through the rest in vain.
    values = math.prod(shape[dim] for dim in dims)
    cycles = planes * inner.extent * (scatter_cycles(values, plane, dtype) + plane * size / _BYTES_PER_CYCLE)
    wanted = ceil_div(min(_MOST_SHARES, max(_LEAST_SHARES, int(cycles / _CYCLES_PER_SHARE))), planes)
    is_local = taps is not None and len(dims) > 1
    stretches = 1
    if direct and (is_local or _SPARSE_FROM * values <= plane):
        stretches = min(wanted, ceil_div(plane * inner.extent, _LEAST_STRETCH))
    shares = ceil_div(wanted, stretches) if direct else ceil_div(plane * inner.extent * size, _SCRATCH_BYTES)
    channels = min(inner.extent, round_up(ceil_div(inner.extent, shares), LINE // size))
    pitch = destinations.strides[0] if direct else channels * size

    cuts = Dim.cut(Loop(plane, (0, pitch, 0)), ceil_div(plane, stretches)), Dim.cut(inner, channels)
    grid = Grid.of([*map(Dim.cut, [unit] * (2 - len(outer)) + outer), *cuts], cycles)
    packed = not direct or (pitch == channels * size and channels == inner.extent)
    spacing = "unit" if direct else access.spacing_of(lane_stride, ITEMSIZE[dtype])
    rows = _rows(merged(sources) if taps is None else sources, 2)
    steps = rows.strides if planar else (inner.strides[SOURCE], inner.strides[ARGMAX])
    in_vectors = taps is None and steps == (ITEMSIZE[dtype], 8) and not (adds and planar)
    schedule = ScatterSchedule(
        dtype=dtype if adds else compute,
        argmax_type=arrays[ARGMAX].dtype,
        adds=adds,
        planar=planar,
        direct=direct,
        packed=packed,
        spacing=spacing,
        in_vectors=in_vectors,
    )
    arguments = ScatterArguments(
        grid=grid,
        sources=rows,
        destinations=destinations,
        pixel_pitch=pitch,
        ahead=ceil_div(_ZEROED_AHEAD, channels * size),
        taps=taps,
    )
    return KernelPlan(
        target,
        scatter,
        schedule,
        arguments,
        scratch=0 if direct else plane * pitch + LINE,
        tasks=grid.tasks,
        cycles=cycles,
    )
