"""Any kernel, with its lanes across planes.

Channels-first, lanes run along a row, and short rows leave most of them idle. So a group of planes is transposed
into scratch, a channels-last kernel runs there, and its results are transposed back. An array that is channels-last
already is used where it lies, which also serves a change of layout.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, DType, round_up
from slidewin._cpu.jit import LINE, Builder, Frame, Int, KernelPlan, Value
from slidewin._cpu.jit.frame import Arguments
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.jit.transpose import square_side, transpose
from slidewin._cpu.jit.values import UNSIGNED
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.window.groups import Groups

SAMPLES, CHANNELS = -2, -1
_CYCLES_PER_ELEMENT = 0.3


class TransposedArray(NamedTuple):
    """The kernel meets this array in scratch. It is transposed in squares of this `side`."""

    array: int
    dtype: DType
    side: int
    is_written: bool


class TransposedSchedule(NamedTuple):
    generator: Generator
    inner: Hashable
    copies: tuple[TransposedArray, ...]
    order: tuple[int, ...]


class TransposedArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    places: tuple[tuple[Int, Int], ...]
    """Each copy has its start in scratch here, and the number of elements in its planes."""
    slot_bytes: Int | None
    inner_scratch: Int
    inner_tasks: Int
    inner: Arguments


def transposed(k: Builder, frame: Frame, schedule: TransposedSchedule, args: TransposedArguments[Value]) -> None:
    dims = args.grid.dims
    samples, channels = dims[SAMPLES], dims[CHANNELS]
    with each_tile(k, frame, args.grid, schedule.order) as tile:
        # A last group moves back to end on the edge, and writes again the values that it shares.
        origins = [k.minimum(tile.origin(number), dim.extent - dim.size) for number, dim in enumerate(dims)]
        starts = [frame.pointer(array, "uint8") for array in range(len(channels.strides))]
        for array in range(len(starts)):
            for origin, dim in zip(origins, dims, strict=True):
                starts[array] += origin * dim.strides[array]
        if args.slot_bytes is not None:
            starts[-1] = frame.pointer(len(starts) - 1, "uint8") + tile.task * args.slot_bytes

        def move(writes: bool) -> None:
            for (array, dtype, side, is_written), (place, pixels) in zip(schedule.copies, args.places, strict=True):
                if is_written != writes:
                    continue
                pitch, stride = channels.size * ITEMSIZE[dtype], channels.strides[array]
                cursors = (
                    (starts[array].of(dtype), samples.strides[array]),
                    (frame.scratch.of(dtype) + place, pixels * pitch),
                )
                with k.loop(samples.size, *cursors) as (_, planes, copy):
                    upcoming = planes + channels.size * stride
                    if writes:
                        transpose(k, (copy, pitch), (planes, stride), (pixels, channels.size), side, upcoming)
                    else:
                        transpose(k, (planes, stride), (copy, pitch), (channels.size, pixels), side, upcoming)

        move(writes=False)
        pointers = dict(enumerate(starts))
        pointers |= {
            copy.array: frame.scratch + place for copy, (place, _) in zip(schedule.copies, args.places, strict=True)
        }
        schedule.generator(k, frame.nested(pointers, args.inner_scratch, args.inner_tasks), schedule.inner, args.inner)
        move(writes=True)


def plan_transposed(
    groups: Groups, inner: KernelPlan, written: Collection[int], slots: int = 0, slot_bytes: int | None = None
) -> KernelPlan:
    """Returns the kernel that runs `inner`, compiled inline, for every group.

    With `slots`, each group of channels has so many tasks, and each task its own `slot_bytes` of the last array.
    """
    samples, channels = groups.window.shape[:2]
    copies, places, size, cycles = [], [], 0, inner.cycles
    for number, plane in groups.copied.items():
        itemsize, pixels = ITEMSIZE[groups.arrays[number].dtype], math.prod(plane)
        side = square_side(groups.target, itemsize, pixels)
        copies.append(TransposedArray(number, UNSIGNED[8 * itemsize], side, is_written=number in written))
        places.append((size, pixels))
        size += round_up(samples * channels * pixels * itemsize, LINE)
        cycles += samples * channels * pixels * _CYCLES_PER_ELEMENT
    dims = [*map(Dim.cut, groups.outer), Dim.cut(groups.samples, samples), Dim.cut(groups.channels, channels)]
    cycles *= math.prod(dim.tiles for dim in dims)
    grid, order = Grid.of(dims, cycles, groups.target.threads), list(range(len(dims)))
    if slots:
        grid = grid._replace(tasks=slots * dims[CHANNELS].tiles)
        order.insert(0, order.pop(CHANNELS))
    schedule = TransposedSchedule(inner.generator, inner.schedule, tuple(copies), tuple(order))
    arguments = TransposedArguments(grid, tuple(places), slot_bytes, size, inner.tasks, inner.arguments)
    return KernelPlan(
        groups.target, transposed, schedule, arguments, scratch=size + inner.scratch, tasks=grid.tasks, cycles=cycles
    )
