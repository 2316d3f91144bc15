"""`scatter` and `gather` both walk some values together with the places in a plane that their argmax names.

A *run* is a row of one plane, channels-first, and some channels of one pixel, channels-last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import ITEMSIZE, Array, DType, Loop, Shape, Window, ceil_div
from slidewin._core.loops import loops_of, merged
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import Builder, Int, Operand, Pointer, Scalar, Table, Value, access
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.values import BITS, UNSIGNED
from slidewin._cpu.loops.problem import by_stride

VALUES, PLANE_ARRAY, ARGMAX = range(3)
"""These are the arrays: the values, the planes that they index, and their argmax."""
GROUP = 8
"""So many values have their indices worked out and checked together, in vectors."""
_MOST_JOINED = 4096
"""A plane of up to so many windows is walked as one row. Each window then has an entry in a table."""
_FRACTION_BITS: dict[Scalar, int] = {"int32": 16, "int64": 32}
"""So many bits make a quotient in fixed point exact for an argmax of 8 and of 15 bits."""


class PlaneRows(NamedTuple, Generic[Int, Table]):
    """A plane is walked in logical order, by the offsets of its rows in some arrays and the strides along a row."""

    number: Int
    offsets: tuple[Table, ...]
    length: Int
    strides: tuple[Int, ...]


class Carry(NamedTuple, Generic[Int]):
    """An index moves by `step` for each row or slice of taps, whose number has this fixed-point reciprocal."""

    reciprocal: Int
    step: Int


class TapIndices(NamedTuple, Generic[Int, Table]):
    """A narrow argmax names the index `row_origins[row] + column_origins[column]`, plus its tap's offset.

    That is the argmax times `step`, plus a carry for each row and slice of the window that it has passed.
    """

    row_origins: Table
    column_origins: Table
    taps: Int
    """An argmax that is not below this number lies outside every plane."""
    step: Int
    carries: tuple[Carry[Int], ...]
    lowest: Int
    highest: Int
    """Counted from a row's origin, its indices lie from `lowest` to `highest`."""


class RunSchedule(NamedTuple):
    planar: bool
    spacings: tuple[access.Spacing, ...]
    """The values and their argmax have these spacings along a run."""
    backwards: bool


class RunArguments(NamedTuple, Generic[Int, Table]):
    rows: PlaneRows[Int, Table]
    channel_strides: tuple[Int, ...]
    taps: TapIndices[Int, Table] | None


class Indexed(NamedTuple):
    value: Pointer
    index_in_plane: Value
    channel: Operand


Visitor = Callable[[Indexed], None]


@dataclass(frozen=True)
class IndexedRun:
    k: Builder
    schedule: RunSchedule
    length: Operand
    values: Pointer
    step: Operand
    indices: Callable[[Value, int], Value]
    """This gives so many indices, from a place in the run on."""

    def each_value(
        self, limit: Callable[[], Value], usual: Visitor, unusual: Visitor, prefetch: Callable[[], None]
    ) -> None:
        """Visits the values in order, prefetching before each group. A usual index is from 0 and below the limit."""
        k, backwards = self.k, self.schedule.backwards

        def indexed(place: Value, index: Value) -> Indexed:
            return Indexed(self.values + place * self.step, index, 0 if self.schedule.planar else place)

        with k.loop(self.length, step=GROUP) as (done,):
            prefetch()
            count = k.minimum(self.length - done, GROUP)
            first = self.length - done - count if backwards else done
            left = k.variable(count)
            with k.when(count.equals(GROUP)):
                indices = self.indices(first, GROUP)
                with k.when(~k.any(~_is_below(indices, limit()))):
                    for lane in range(GROUP)[:: -1 if backwards else 1]:
                        usual(indexed(first + lane, indices.lane(lane).to("int64")))
                    left.value = 0
            with k.loop(left.value) as (visited,):
                place = first + (count - 1 - visited if backwards else visited)
                item = indexed(place, self.indices(place, 1).to("int64"))
                with k.either(_is_below(item.index_in_plane, limit()), likely=True) as (inside, outside):
                    with inside:
                        usual(item)
                    with outside:
                        unusual(item)


@contextmanager
def each_run(
    k: Builder,
    schedule: RunSchedule,
    args: RunArguments[Value, Pointer],
    starts: Sequence[Pointer],
    channels: Operand,
    stretch: tuple[Value, Value] | None,
) -> Iterator[IndexedRun]:
    """Loops over the runs of a tile, whose values and argmax are at `starts`.

    A `stretch` is a first pixel and a count. Indices then count from there, and rows that cannot name one are left out.
    """
    rows, taps = args.rows, args.taps
    strides = rows.strides if schedule.planar else args.channel_strides
    steps = [
        access.step_of(spacing, stride.held(), start.itemsize)
        for spacing, stride, start in zip(schedule.spacings, strides, starts, strict=True)
    ]
    with k.loop(rows.number) as (row,), ExitStack() as inside:
        origin = k.value(0) if stretch is None else -stretch[0]
        if taps is not None:
            origin += taps.row_origins[row]
            if stretch is not None:
                inside.enter_context(k.when((origin + taps.highest >= 0) & (origin + taps.lowest < stretch[1])))
        row_starts = [start + offsets[row] for start, offsets in zip(starts, rows.offsets, strict=True)]
        with k.nest(row_starts, (1 if schedule.planar else rows.length, rows.strides)) as ((column,), (values, argmax)):

            def indices(first: Value, lanes: int) -> Value:
                numbers = access.load(k, argmax + first * steps[1], lanes, step=steps[1])
                if taps is None:
                    return numbers + origin
                origins = taps.column_origins
                columns = k.load(origins.at(first), lanes) if schedule.planar else origins[column]
                return _index_of_tap(taps, numbers, columns + origin.to(origins.dtype))

            yield IndexedRun(k, schedule, rows.length if schedule.planar else channels, values, steps[0], indices)


def _index_of_tap(taps: TapIndices[Value, Pointer], argmax: Value, origin: Value) -> Value:
    dtype = origin.dtype
    number = argmax.to(dtype)
    index = number * taps.step.to(dtype) + origin
    for reciprocal, step in taps.carries:
        index += (number * reciprocal.to(dtype) >> _FRACTION_BITS[dtype]) * step.to(dtype)
    return argmax.k.select(_is_below(number, taps.taps), index, -(2 ** (BITS[dtype] - 2)))


def _is_below(index: Value, limit: Value) -> Value:
    """Returns whether the index is below the limit and not negative."""
    unsigned = UNSIGNED[BITS[index.dtype]]
    return index.to(unsigned) < limit.to(unsigned)


class Runs:
    """This plans the loops over the values. Their `dims` make up a plane, and a narrow argmax names a window's taps."""

    def __init__(self, arrays: Sequence[Array], dims: Shape, window: Window | None, backwards: bool = False) -> None:
        values, planes, argmax = arrays
        shape, sizes = values.shape, [planes.shape[dim] for dim in dims]
        self.values_per_plane = math.prod([shape[dim] for dim in dims])
        self.pixels_per_plane = math.prod(sizes)
        unit = Loop(1, (0, 0, 0))
        outer = merged(sorted(loops_of(shape, dims, arrays).values(), key=by_stride))
        strides = [abs(planes.strides[dim]) for dim, size in zip(dims, sizes, strict=True) if size > 1]
        planar = not outer or abs(outer[-1].strides[PLANE_ARRAY]) >= min(strides, default=math.inf)
        self.inner = unit if planar else outer.pop()
        self.outer = [unit] * (2 - len(outer)) + outer
        self.plane_loops = merged([Loop(size, (planes.strides[dim],)) for dim, size in zip(dims, sizes, strict=True)])

        loops = [Loop(shape[dim], (values.strides[dim], argmax.strides[dim])) for dim in dims]
        taps = None
        joins_rows = True
        if window is not None and argmax.dtype != "int64":
            joins_rows = planar and len(merged(loops)) == 1 and self.values_per_plane <= _MOST_JOINED
            taps = _taps(window, argmax, joins_rows)
        rows = plane_rows(merged(loops) if joins_rows else loops, 2)
        channel_strides = self.inner.strides[VALUES], self.inner.strides[ARGMAX]
        self.arguments = RunArguments(_reversed(rows, planar) if backwards else rows, channel_strides, taps)
        itemsizes = ITEMSIZE[values.dtype], ITEMSIZE[argmax.dtype]
        spacings = map(access.spacing_of, rows.strides if planar else channel_strides, itemsizes)
        self.schedule = RunSchedule(planar, tuple(spacings), backwards)


def plane_rows(loops: Sequence[Loop], arrays: int) -> PlaneRows[int, Numbers]:
    *above, last = loops or [Loop(1, (0,) * arrays)]
    offsets = tuple(
        _sum_grid([counting(loop.extent) * loop.strides[array] for loop in above]) for array in range(arrays)
    )
    return PlaneRows(len(offsets[0]), offsets, last.extent, last.strides)


def _reversed(rows: PlaneRows[int, Numbers], planar: bool) -> PlaneRows[int, Numbers]:
    """Returns the same plane from its end. Where a row is a run, the kernel reverses that itself."""
    if planar:
        return rows._replace(offsets=tuple([offsets[::-1] for offsets in rows.offsets]))
    offsets = [
        np.add(offsets[::-1], (rows.length - 1) * stride)
        for offsets, stride in zip(rows.offsets, rows.strides, strict=True)
    ]
    return rows._replace(offsets=tuple(offsets), strides=tuple([-stride for stride in rows.strides]))


def _sum_grid(parts: Sequence[Integers]) -> Integers:
    total = np.zeros(1, np.int64)
    for part in parts:
        total = np.add.outer(total, part).ravel()
    return total


def _taps(window: Window, argmax: Array, is_one_row: bool) -> TapIndices[int, Numbers]:
    steps = [math.prod(later.length for later in window.axes[number + 1 :]) for number in range(len(window.axes))]
    origins = [axis.starts(counting(axis.outputs)) * step for axis, step in zip(window.axes, steps, strict=True)]
    if is_one_row:
        origins = [_sum_grid(origins)]
    sizes = [axis.size for axis in window.axes]
    tap_steps = [axis.dilation * step for axis, step in zip(window.axes, steps, strict=True)]
    last_offset = sum([(size - 1) * step for size, step in zip(sizes, tap_steps, strict=True)])
    farthest = last_offset + sum([int(abs(each).max()) for each in origins]) + steps[0] * window.axes[0].length
    dtype: DType = "int32" if argmax.dtype == "uint8" and farthest < 2**29 else "int64"
    carries = [
        Carry(
            ceil_div(1 << _FRACTION_BITS[dtype], math.prod(sizes[axis:])),
            tap_steps[axis - 1] - sizes[axis] * tap_steps[axis],
        )
        for axis in range(1, len(sizes))
    ]
    return TapIndices(
        row_origins=_sum_grid(origins[:-1]),
        column_origins=origins[-1].astype(dtype),
        taps=window.taps,
        step=tap_steps[-1],
        carries=tuple(carries),
        lowest=int(origins[-1].min()),
        highest=int(origins[-1].max()) + last_offset,
    )
