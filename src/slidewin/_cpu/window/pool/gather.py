"""Fetches values from the places that their argmax names. This is the adjoint of `scatter`, and so its gradient.

    y[o] = x[index[o]], or 0 for an index outside the plane

It must read the argmax and x, and write y, once. In an unpooling only the last of duplicates counted. So for its
gradient a plane's indices are met backwards, and a byte for each place says whether it has been fetched.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Buffer, DType, Form, Shape, Window, ceil_div, round_up
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Table, Value, access
from slidewin._cpu.jit.values import UNSIGNED
from slidewin._cpu.loops.grid import INNER, Dim, Grid, each_tile
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.window.pool.indexed import GROUP, PLANE_ARRAY, Indexed, RunArguments, Runs, RunSchedule, each_run

_CYCLES_PER_VALUE = 5
_BYTES_AHEAD = 16 << 10
_LEAST_TILES = 4
"""Fewer planes are cut by channels, for the threads."""
_LEAST_CHANNEL_BYTES = 256
"""Shorter runs are several times as slow to read."""


class GatherSchedule(NamedTuple):
    dtypes: tuple[DType, ...]
    runs: RunSchedule
    fetches_once: bool


class GatherArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    runs: RunArguments[Int, Table]
    pixels: Int
    pixel_stride: Int
    prefetch_from: Int
    prefetch_step: Int


def gather(k: Builder, frame: Frame, schedule: GatherSchedule, args: GatherArguments[Value, Pointer]) -> None:
    pixels, pixel_stride = args.pixels.held(), args.pixel_stride.held()
    channel_stride, is_fetched = args.grid.dims[INNER].strides[PLANE_ARRAY].held(), frame.scratch
    with each_tile(k, frame, args.grid) as tile:
        result, plane, argmax = (
            frame.pointer(array, dtype) + tile.offset(array) for array, dtype in enumerate(schedule.dtypes)
        )
        channels = 1 if schedule.runs.planar else tile.size(INNER)
        if schedule.fetches_once:
            access.zero(k, is_fetched, pixels * channels)

        ahead = k.variable(plane.address + args.prefetch_from)

        def prefetch() -> None:
            """The plane is swept at the pace of the values, as pooling's indices move through it."""
            for _ in range(2):
                k.prefetch(Pointer(ahead.value, "uint8"))
                ahead.value += args.prefetch_step

        def fetch(item: Indexed) -> None:
            value = k.load(plane + item.index_in_plane * pixel_stride + channel_stride * item.channel)
            if schedule.fetches_once:
                flag = item.index_in_plane * channels + item.channel
                value &= is_fetched[flag].to(value.dtype) - 1
                is_fetched[flag] = 1
            k.store(item.value, value)

        def give_zero(item: Indexed) -> None:
            item.value[0] = 0

        with each_run(k, schedule.runs, args.runs, (result, argmax), channels, stretch=None) as run:
            run.each_value(lambda: pixels, fetch, give_zero, prefetch)


def lower_gather(program: CpuProgram, x: Buffer, argmax: Buffer, y: Buffer, dims: Shape, window: Window | None) -> None:
    """Without a `window`, this is an unpooling's gradient. x is copied unless one stride leads through each plane."""
    fetches_once = window is None
    runs = Runs((y, x, argmax), dims, window, backwards=fetches_once)
    if len(runs.plane_loops) > 1:
        order = *[dim for dim in range(len(x.shape)) if dim not in dims], *dims
        in_planes = program.temporary(Form(x.dtype, x.shape, order))
        lower_copy(program, x, in_planes)
        lower_gather(program, in_planes, argmax, y, dims, window)
        return
    itemsize, pixels, inner = ITEMSIZE[x.dtype], runs.pixels_per_plane, runs.inner
    shares = ceil_div(_LEAST_TILES, math.prod(loop.extent for loop in runs.outer))
    channels = min(inner.extent, round_up(ceil_div(inner.extent, shares), _LEAST_CHANNEL_BYTES // itemsize))
    cycles = math.prod(y.shape) * _CYCLES_PER_VALUE
    grid = Grid.of([*map(Dim.cut, runs.outer), Dim.cut(inner, channels)], cycles, program.target.threads)
    bits = UNSIGNED[8 * itemsize]
    schedule = GatherSchedule((bits, bits, argmax.dtype), runs.schedule, fetches_once)
    stride = runs.plane_loops[0].strides[0] if runs.plane_loops else 0
    step = pixels * stride * GROUP // (2 * max(1, runs.values_per_plane * channels))
    start, step = (pixels * stride - _BYTES_AHEAD, -step) if fetches_once else (_BYTES_AHEAD, step)
    arguments = GatherArguments(grid, runs.arguments, pixels, stride, prefetch_from=start, prefetch_step=step)
    scratch = pixels * channels if fetches_once else 0
    program.launch(KernelPlan(program.target, gather, schedule, arguments, scratch, grid.tasks, cycles), y, x, argmax)
