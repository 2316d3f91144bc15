"""One pass over some channels of arrays of one shape, with coefficients and sums for each channel.

Lanes run in one of two ways:

    along runs    a channel's long stretches. Its coefficients are broadcast.
    along rows    across the channels. Each place in a row has its own coefficients, in a table. A row is one pixel's
                  channels or one sample's tiny planes, and several such if they would not fill whole vectors.

Either way a few rows are taken together, so that coefficients are loaded, and sums are stored, once for many vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, NamedTuple

from slidewin._core.dtypes import ITEMSIZE, DType, arithmetic_type
from slidewin._core.window import ceil_div, round_up
from slidewin._cpu.jit import access
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.jit.builder import Builder, Variable, tree_reduce
from slidewin._cpu.jit.frame import Int, quotient
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Pointer, Value
from slidewin._cpu.loops.grid import Dim, Place
from slidewin._cpu.loops.problem import Loop, merged
from slidewin._cpu.loops.tables import Tables, TableSpace, table_lanes

ROWS, RUN = -2, -1
"""The last two dimensions of a sweep. Along rows, the run has one element."""
LONGEST_ROW = 1024
"""Elements, so that their tables stay in the first-level cache."""

_HEIGHT = 8
_SEGMENT = 32
"""Vectors that are summed before their sums are added to the tables."""
_PREFETCH_BYTES = 2048

Vectors = Sequence[Value]
Pointwise = Callable[[Vectors, Vectors], Value]
"""From a vector of each array that is read, and the coefficients."""
Accumulate = Callable[[Vectors, Vectors, Vectors], Vectors]
"""From the same and the sums so far, the new sums."""


class SweepSchedule(NamedTuple):
    dtype: DType
    along_rows: bool
    spacings: tuple[Spacing, ...]
    """Of the lanes, in each array."""


class SweepArguments(NamedTuple, Generic[Int]):
    parts: Int
    dims: tuple[Dim[Int], ...]
    """All axes but the channels, cut into parts."""
    channel_strides: tuple[Int, ...]
    lane_strides: tuple[Int, ...]
    ahead: tuple[Int, ...]
    """Bytes from a vector to the one that it prefetches."""
    height: Int
    plane: Int
    """The neighbouring entries of a table of sums that belong to one channel."""
    repeats: Int


def lanes_of(target: Target, dtype: DType) -> int:
    return target.vector_bytes // ITEMSIZE[arithmetic_type(dtype)]


class Sweep:
    """One part of `channels` channels, whose first elements are at `starts`."""

    def __init__(
        self,
        space: TableSpace,
        schedule: SweepSchedule,
        args: SweepArguments[Value],
        starts: Sequence[Pointer],
        channels: Value,
        part: Value,
    ) -> None:
        self.k, self._space, self._schedule, self._args, self._channels = space.k, space, schedule, args, channels
        self._lanes = lanes_of(self.k.target, schedule.dtype)
        indices: list[Value] = []
        for dim in reversed(args.dims):
            above = quotient(part, dim.tiles)
            indices.insert(0, part - above * dim.tiles)
            part = above
        place = Place(self.k, args.dims, indices)
        self._sizes = [place.size(dim) for dim in range(len(args.dims))]
        self._starts = [start + place.offset(array) for array, start in enumerate(starts)]

    @property
    def positions(self) -> Value:
        """The elements of one channel."""
        count = tree_reduce(Value.__mul__, self._sizes)
        return count * self._args.plane if self._schedule.along_rows else count

    def expanded(self, coefficients: Tables) -> Tables:
        """From an entry for each channel, the tables that `write` and `sums` take."""
        if not self._schedule.along_rows:
            return coefficients
        row = self._space.spread(coefficients, self._channels, self._args.plane)
        self._space.repeat(row, self._channels * self._args.plane, self._args.repeats)
        return row

    def write(self, read: Sequence[int], written: int, coefficients: Sequence[Tables], function: Pointwise) -> None:
        """An array may be both read and written."""

        def visit(pointers: Sequence[Pointer], count: Value | None, factors: Vectors, _: Sequence[Variable]) -> None:
            value = narrow(function(self._load(pointers, read, count), factors), self._schedule.dtype)
            self.k.prefetch(pointers[written] + self._args.ahead[written])
            access.store(self.k, pointers[written], value, count, self._step(written))

        self._run(coefficients, visit, None, "float64")

    def sums(
        self, read: Sequence[int], coefficients: Sequence[Tables], count: int, dtype: DType, add: Accumulate
    ) -> Tables:
        """`count` sums for each channel. A few vectors at a time are summed in `dtype`, and those sums in float64."""
        k, args, space = self.k, self._args, self._space

        def visit(pointers: Sequence[Pointer], lanes: Value | None, factors: Vectors, sums: Sequence[Variable]) -> None:
            before = [total.value for total in sums]
            after = add(self._load(pointers, read, lanes), factors, before)
            for total, old, new in zip(sums, before, after, strict=True):
                total.value = new if lanes is None else k.select(k.first_lanes(lanes, self._lanes, dtype), new, old)

        width = self._channels * args.plane
        totals = space.zeros(count, width * args.repeats + self._lanes)
        self._run(coefficients, visit, totals, dtype)
        if self._schedule.along_rows:
            totals = space.add_repeats(totals, width, args.repeats)
        return space.fold(totals, self._channels, args.plane)

    def _run(self, coefficients: Sequence[Tables], visit: _Visit, totals: Tables | None, dtype: DType) -> None:
        k, args, lanes = self.k, self._args, self._lanes

        @contextmanager
        def summing(entry: Value, entries: int) -> Iterator[list[Variable]]:
            sums = [k.variable(0, dtype, lanes) for _ in range(totals.count if totals else 0)]
            yield sums
            if totals is not None:
                totals.add(entry, [_folded(k, total.value.to("float64"), entries) for total in sums])

        def each_row(corners: Sequence[Pointer], rows: Value) -> AbstractContextManager[_Position]:
            return k.nest(corners, (rows, pitches))

        def along_rows(corners: Sequence[Pointer], rows: Value, width: Value) -> None:
            def column(first: Value, count: Value | None) -> None:
                factors = [vector for tables in coefficients for vector in tables.load(first, lanes)]
                with summing(first, lanes) as sums, each_row(self._moved(corners, first), rows) as (_, pointers):
                    visit(pointers, count, factors, sums)

            access.each_vector(k, width, lanes, column)

        def along_runs(corners: Sequence[Pointer], rows: Value) -> None:
            run, entries = self._sizes[RUN], table_lanes(k.target)
            with k.nest(corners, (self._channels, args.channel_strides)) as ((channel,), corners):
                scalars = [scalar for tables in coefficients for scalar in tables.load(channel, 1)]
                factors = [k.value(scalar, scalar.dtype, lanes) for scalar in scalars]
                with k.loop(run, step=run if totals is None else _SEGMENT * lanes) as (done,):
                    length = run if totals is None else k.minimum(run - done, _SEGMENT * lanes)
                    with summing(channel * entries, entries) as sums:
                        with each_row(self._moved(corners, done), rows) as (_, row):

                            def vector(first: Value, count: Value | None) -> None:
                                visit(self._moved(row, first), count, factors, sums)

                            access.each_vector(k, length, lanes, vector)

        pitches = [stride * args.repeats for stride in args.dims[ROWS].strides]
        outer = [(size, dim.strides) for size, dim in zip(self._sizes[:ROWS], args.dims, strict=False)]
        with k.nest(self._starts, *outer) as (_, starts):
            # The last row may have fewer repeats than the others, and is then taken alone.
            whole = quotient(self._sizes[ROWS], args.repeats)
            left_over = self._sizes[ROWS] - whole * args.repeats
            top = k.variable(0)
            with k.repeat_while(lambda: top.value * args.repeats < self._sizes[ROWS]):
                is_whole = top.value < whole
                rows = k.select(is_whole, k.minimum(whole - top.value, args.height), 1)
                corners = [start + top.value * pitch for start, pitch in zip(starts, pitches, strict=True)]
                if self._schedule.along_rows:
                    along_rows(corners, rows, k.select(is_whole, args.repeats, left_over) * self._channels * args.plane)
                else:
                    along_runs(corners, rows)
                top.value += rows

    def _step(self, array: int) -> Value | float:
        itemsize = ITEMSIZE[self._schedule.dtype]
        return access.step_of(self._schedule.spacings[array], self._args.lane_strides[array], itemsize)

    def _moved(self, pointers: Sequence[Pointer], lanes: Value) -> list[Pointer]:
        return [pointer + lanes * self._step(array) for array, pointer in enumerate(pointers)]

    def _load(self, pointers: Sequence[Pointer], arrays: Sequence[int], count: Value | None) -> list[Value]:
        vectors = []
        for array in arrays:
            self.k.prefetch(pointers[array] + self._args.ahead[array])
            stored = access.load(self.k, pointers[array], self._lanes, count, self._step(array))
            vectors.append(widen(stored, arithmetic_type(self._schedule.dtype)))
        return vectors


_Visit = Callable[[Sequence[Pointer], Value | None, Vectors, Sequence[Variable]], None]
_Position = tuple[list[Value], list[Pointer]]


def _folded(k: Builder, vector: Value, lanes: int) -> Value:
    """The sum of its pieces of so many lanes."""
    if vector.lanes == lanes:
        return vector
    pieces = [k.shuffle([vector], range(first, first + lanes)) for first in range(0, vector.lanes, lanes)]
    return tree_reduce(Value.__add__, pieces)


class SweepLoops(NamedTuple):
    """The axes of a sweep, before it is cut into parts."""

    channel: Loop
    others: list[Loop]
    """The outer ones, the rows and the run."""
    plane: Loop | None
    """Along rows: what lies between one channel and the next."""


def nearness(loop: Loop, array: int) -> float:
    return -abs(loop.strides[array]) or -math.inf


def arrange(channel: Loop, positions: Sequence[Loop], leader: int, lanes: int) -> SweepLoops:
    """Lanes follow the axis that is innermost in the array `leader`."""
    unit = Loop(1, (0,) * len(channel.strides))
    loops = merged(sorted(positions, key=lambda loop: nearness(loop, leader)))
    plane = None
    if not loops or (channel.extent > 1 and nearness(channel, leader) > nearness(loops[-1], leader)):
        plane = Loop(1, channel.strides)
    elif channel.extent > 1 and len(merged([channel, loops[-1]])) == 1:
        size, rows = loops[-1].extent, math.prod([loop.extent for loop in loops[:-1]])
        has_many_tails = size % lanes != 0 and size < min(4 * lanes, rows)
        if size < lanes or has_many_tails:
            plane = loops.pop()
    if plane is not None:
        loops.append(unit)
    return SweepLoops(channel, [unit] * (3 - len(loops)) + loops, plane)


class SweepPlan(NamedTuple):
    schedule: SweepSchedule
    arguments: SweepArguments[int]
    entries: int
    """In its longest table."""


def plan_sweep(target: Target, dtype: DType, loops: SweepLoops, channels: int, parts: int) -> SweepPlan:
    """For blocks of `channels`, in about so many parts."""
    lanes, rows, run = lanes_of(target, dtype), loops.others[ROWS], loops.others[RUN]
    repeats = 1
    if loops.plane is None:
        lane_strides, plane = run.strides, table_lanes(target)
        height = max(1, min(_HEIGHT, _SEGMENT // ceil_div(run.extent, lanes)))
        ahead = [_PREFETCH_BYTES] * len(lane_strides)
    else:
        lane_strides, plane, height = loops.plane.strides, loops.plane.extent, _HEIGHT
        width = channels * plane
        if channels == loops.channel.extent and rows.strides == tuple([stride * width for stride in lane_strides]):
            filling = lanes // math.gcd(lanes, width)
            repeats = max(1, min(filling, LONGEST_ROW // width, rows.extent // height))
        ahead = [stride * repeats * height for stride in rows.strides]
        ahead = [bytes_ * ceil_div(_PREFETCH_BYTES, max(1, abs(bytes_))) for bytes_ in ahead]
    dims = []
    multiples = [1] * (len(loops.others) - 2) + [height * repeats, _SEGMENT * lanes]
    for loop, multiple in zip(loops.others, multiples, strict=True):
        dims.append(Dim.cut(loop, round_up(ceil_div(loop.extent, parts), multiple)))
        parts = max(1, parts // dims[-1].tiles)
    spacings = tuple([access.spacing_of(stride, ITEMSIZE[dtype]) for stride in lane_strides])
    parts = math.prod([dim.tiles for dim in dims])
    arguments = SweepArguments(
        parts, tuple(dims), loops.channel.strides, lane_strides, tuple(ahead), height, plane, repeats
    )
    return SweepPlan(SweepSchedule(dtype, loops.plane is not None, spacings), arguments, channels * plane * repeats)
