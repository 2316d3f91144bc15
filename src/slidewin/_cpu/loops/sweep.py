"""One pass over some channels of arrays of one shape, with coefficients and sums for each channel.

Lanes run in one of two ways:

    along runs    a channel's long stretches. Its coefficients are broadcast.
    along rows    across the channels. Each place in a row has its own coefficients, in a table. A row is one pixel's
                  channels or one sample's tiny planes, and several such if they would not fill whole vectors.

Either way a few rows are taken together, so that coefficients are loaded, and sums are stored, once for many vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from slidewin._core.dtypes import ITEMSIZE, DType, arithmetic_type
from slidewin._core.window import ceil_div, round_up
from slidewin._cpu.jit import access
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.jit.builder import Builder, tree_reduce
from slidewin._cpu.jit.frame import Int, quotient
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Operand, Pointer, Value
from slidewin._cpu.loops.grid import Dim, Place
from slidewin._cpu.loops.problem import Loop, merged
from slidewin._cpu.loops.tables import Tables, TableSpace, table_lanes

ROWS, RUN = -2, -1
"""The last two dimensions of a sweep. Along rows, the run has one element."""
LONGEST_ROW = 1024
"""Elements, so that their tables stay in the first-level cache."""

_HEIGHT = 8
_TALLEST = 32
_SEGMENT = 64
"""Vectors that are summed before their sums are added to the tables."""
_TYPICAL_OF = 4
_PREFETCH_BYTES = 2048

Vectors = Sequence[Value]
Pointwise = Callable[[Vectors, Vectors], Value]
"""From a vector of each array that is read, and the coefficients."""


class Segment(NamedTuple):
    """Vectors whose sums are kept in registers."""

    typical: Value
    """Of the first array that is read: the mean of a few vectors, spread over the segment."""
    terms: Value
    """How many each lane has, in float64."""


class Summation(NamedTuple):
    """`count` sums for each channel. A segment is summed in `dtype`, and the segments in float64."""

    count: int
    dtype: DType
    add: Callable[[Vectors, Vectors, Segment, Vectors], Vectors]
    """From a vector of each array that is read, the coefficients, the segment and its sums so far, the new sums."""
    finish: Callable[[Segment, Vectors], Vectors] = lambda _, sums: sums
    """From a segment's sums, as float64, what it adds to the channel's."""
    chains: int = 1
    """Sets of sums that take turns, so that one addition need not wait for the last."""


class SweepSchedule(NamedTuple):
    dtype: DType
    along_rows: bool
    spacings: tuple[Spacing, ...]
    """Of the lanes, in each array."""
    prefetched: tuple[int, ...]
    """The numbers of those arrays."""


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


class _Patch(NamedTuple):
    """A few rows of vectors that share their coefficients. `entry` is their place in a table of sums."""

    corners: Sequence[Pointer]
    rows: Value
    width: Value | None
    """Elements in a row, or None for exactly one vector."""
    entry: Value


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
        self._ahead = [distance.held() for distance in args.ahead]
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

        def visit(patch: _Patch, factors: Vectors) -> None:
            def vector(pointers: Sequence[Pointer], count: Value | None, _: int) -> None:
                value = narrow(function(self._load(pointers, read, count), factors), self._schedule.dtype)
                self._prefetch(pointers, written)
                access.store(self.k, pointers[written], value, count, self._step(written))

            self._each_vector(patch, vector, chains=1)

        self._each_patch(coefficients, visit, self._sizes[RUN])

    def sums(self, read: Sequence[int], coefficients: Sequence[Tables], summation: Summation) -> Tables:
        k, args, space, lanes, dtype = self.k, self._args, self._space, self._lanes, summation.dtype
        width = self._channels * args.plane
        totals = space.zeros(summation.count, width * args.repeats + lanes)

        def visit(patch: _Patch, factors: Vectors) -> None:
            segment = self._segment(patch, read[0])
            chains = [[k.variable(0, dtype, lanes) for _ in range(totals.count)] for _ in range(summation.chains)]

            def vector(pointers: Sequence[Pointer], count: Value | None, chain: int) -> None:
                before = [total.value for total in chains[chain]]
                after = summation.add(self._load(pointers, read, count), factors, segment, before)
                for total, old, new in zip(chains[chain], before, after, strict=True):
                    total.value = new if count is None else k.select(k.first_lanes(count, lanes, dtype), new, old)

            self._each_vector(patch, vector, summation.chains)
            sums = [tree_reduce(Value.__add__, [each.value for each in same]) for same in zip(*chains, strict=True)]
            finished = summation.finish(segment, [total.to("float64") for total in sums])
            entries = lanes if self._schedule.along_rows else table_lanes(k.target)
            totals.add(patch.entry, [_folded(k, total, entries) for total in finished])

        self._each_patch(coefficients, visit, k.value(_SEGMENT * lanes))
        if self._schedule.along_rows:
            totals = space.add_repeats(totals, width, args.repeats)
        return space.fold(totals, self._channels, args.plane)

    def _each_patch(
        self, coefficients: Sequence[Tables], visit: Callable[[_Patch, Vectors], None], longest_run: Value
    ) -> None:
        k, args, lanes = self.k, self._args, self._lanes

        def along_rows(corners: Sequence[Pointer], rows: Value, width: Value) -> None:
            def column(first: Value, count: Value | None) -> None:
                factors = [vector for tables in coefficients for vector in tables.load(first, lanes)]
                visit(_Patch(self._moved(corners, first), rows, count, first), factors)

            access.each_vector(k, width, lanes, column)

        def along_runs(corners: Sequence[Pointer], rows: Value) -> None:
            run = self._sizes[RUN]
            with k.nest(corners, (self._channels, args.channel_strides)) as ((channel,), corners):
                scalars = [scalar for tables in coefficients for scalar in tables.load(channel, 1)]
                factors = [k.value(scalar, scalar.dtype, lanes) for scalar in scalars]
                with k.loop(run, step=longest_run) as (done,):
                    length, entry = k.minimum(run - done, longest_run), channel * table_lanes(k.target)
                    visit(_Patch(self._moved(corners, done), rows, length, entry), factors)

        outer = [(size, dim.strides) for size, dim in zip(self._sizes[:ROWS], args.dims, strict=False)]
        with k.nest(self._starts, *outer) as (_, starts):
            # The last row may have fewer repeats than the others, and is then taken alone.
            whole = quotient(self._sizes[ROWS], args.repeats)
            left_over = self._sizes[ROWS] - whole * args.repeats
            top = k.variable(0)
            with k.repeat_while(lambda: top.value * args.repeats < self._sizes[ROWS]):
                is_whole = top.value < whole
                rows = k.select(is_whole, k.minimum(whole - top.value, args.height), 1)
                corners = [start + top.value * pitch for start, pitch in zip(starts, self._pitches(), strict=True)]
                if self._schedule.along_rows:
                    along_rows(corners, rows, k.select(is_whole, args.repeats, left_over) * self._channels * args.plane)
                else:
                    along_runs(corners, rows)
                top.value += rows

    def _each_vector(
        self, patch: _Patch, visit: Callable[[Sequence[Pointer], Value | None, int], None], chains: int
    ) -> None:
        """`visit` takes the pointers, the count of lanes unless they are all there, and the number of a chain."""
        k, lanes, pitches = self.k, self._lanes, [pitch.held() for pitch in self._pitches()]

        def in_turn(starts: Sequence[Pointer], steps: Sequence[Operand], vectors: Value, count: Value | None) -> None:
            def at(pointers: Sequence[Pointer], index: Operand) -> list[Pointer]:
                return [pointer + step * index for pointer, step in zip(pointers, steps, strict=True)]

            turns = quotient(vectors, k.value(chains))
            with k.nest(starts, (turns, [step * chains for step in steps])) as (_, pointers):
                for chain in range(chains):
                    visit(at(pointers, chain), count, chain)
            if chains > 1:
                with k.nest(at(starts, turns * chains), (vectors - turns * chains, steps)) as (_, pointers):
                    visit(pointers, count, 0)

        if self._schedule.along_rows:
            in_turn(patch.corners, pitches, patch.rows, patch.width)
            return
        assert patch.width is not None
        whole, steps = patch.width & -lanes, [self._step(array) * lanes for array in range(len(pitches))]
        with k.nest(patch.corners, (patch.rows, pitches)) as (_, row):
            in_turn(row, steps, quotient(whole, k.value(lanes)), None)
            with k.when(whole < patch.width):
                visit(self._moved(row, whole), patch.width - whole, chains - 1)

    def _segment(self, patch: _Patch, array: int) -> Segment:
        k, lanes, width = self.k, self._lanes, patch.width
        terms, count, whole = k.value(patch.rows, "float64", lanes), None, k.value(0)
        if width is not None:
            count, whole = k.minimum(width, lanes), quotient(width, k.value(lanes))
            terms = k.add_where(k.first_lanes(width & lanes - 1, lanes, "float64"), terms * whole.to("float64"), terms)
        samples = []
        for number in range(_TYPICAL_OF):
            row, column = (quotient(extent * number, k.value(_TYPICAL_OF)) for extent in (patch.rows, whole))
            pointer = patch.corners[array] + row * self._pitches()[array] + column * lanes * self._step(array)
            samples.append(self._load_one(pointer, array, count))
        return Segment(tree_reduce(Value.__add__, samples) * (1 / _TYPICAL_OF), terms)

    def _pitches(self) -> list[Value]:
        return [stride * self._args.repeats for stride in self._args.dims[ROWS].strides]

    def _prefetch(self, pointers: Sequence[Pointer], array: int) -> None:
        if array in self._schedule.prefetched:
            self.k.prefetch(pointers[array] + self._ahead[array])

    def _step(self, array: int) -> Value | float:
        itemsize = ITEMSIZE[self._schedule.dtype]
        return access.step_of(self._schedule.spacings[array], self._args.lane_strides[array], itemsize)

    def _moved(self, pointers: Sequence[Pointer], lanes: Value) -> list[Pointer]:
        return [pointer + lanes * self._step(array) for array, pointer in enumerate(pointers)]

    def _load(self, pointers: Sequence[Pointer], arrays: Sequence[int], count: Value | None) -> list[Value]:
        for array in arrays:
            self._prefetch(pointers, array)
        return [self._load_one(pointers[array], array, count) for array in arrays]

    def _load_one(self, pointer: Pointer, array: int, count: Value | None) -> Value:
        stored = access.load(self.k, pointer, self._lanes, count, self._step(array))
        return widen(stored, arithmetic_type(self._schedule.dtype))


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


def plan_sweep(
    target: Target, dtype: DType, loops: SweepLoops, channels: int, parts: int, prefetched: tuple[int, ...], tall: bool
) -> SweepPlan:
    """For blocks of `channels`, in about so many parts. A `tall` one takes more rows together."""
    lanes, rows, run = lanes_of(target, dtype), loops.others[ROWS], loops.others[RUN]
    repeats = 1
    if loops.plane is None:
        lane_strides, plane = run.strides, table_lanes(target)
        height = max(1, min(_HEIGHT, _SEGMENT // ceil_div(run.extent, lanes)))
        ahead = [_PREFETCH_BYTES] * len(lane_strides)
    else:
        lane_strides, plane, height = loops.plane.strides, loops.plane.extent, _TALLEST if tall else _HEIGHT
        width = channels * plane
        if channels == loops.channel.extent and rows.strides == tuple([stride * width for stride in lane_strides]):
            filling = lanes // math.gcd(lanes, width)
            repeats = max(1, min(filling, LONGEST_ROW // width, rows.extent // _HEIGHT))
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
    schedule = SweepSchedule(dtype, loops.plane is not None, spacings, prefetched)
    return SweepPlan(schedule, arguments, channels * plane * repeats)
