"""A sweep is one pass over some channels of arrays of one shape, with coefficients and sums for each channel.

Lanes run in one of two ways:

    along runs    a channel's long stretches. Its coefficients are broadcast.
    along rows    across the channels. Each place in a row has its own coefficients, in a table. A row is one pixel's
                  channels or one sample's tiny planes, and several such if they would not fill whole vectors.

Either way a few rows are taken together, so that coefficients are loaded, and sums are stored, once for many vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, DType, arithmetic_type
from slidewin._cpu.jit import Int, Operand, Pointer, Value, access, quotient, tree_reduce
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.loops.grid import Dim, Place
from slidewin._cpu.rows.norm.tables import Tables, TableSpace, table_lanes

ROWS, RUN = -2, -1
"""These are the last two dimensions of a sweep. Along rows, the run has one element."""
SEGMENT = 64
"""Up to so many vectors are summed in registers. Converting each of them to float64 would cost as much as a copy."""
_TYPICAL_OF = 4
"""A segment's centre is the mean of so many vectors. With fewer, one outlier would cost its sums several bits."""

Vectors = Sequence[Value]
Pointers = Sequence[Pointer]
"""A place in a sweep has one pointer into each array."""
_Map = Callable[[Vectors, Vectors], Value]


class SweepSchedule(NamedTuple):
    dtype: DType
    lanes: int
    along_rows: bool
    spacings: tuple[Spacing, ...]
    """Each array has the spacing of its lanes here."""
    prefetched: tuple[int, ...]
    """These are the numbers of the arrays that are prefetched."""
    streams: bool
    """Whether it writes past the caches, to an array whose lanes are neighbours."""
    together: int
    """So many vectors are computed side by side, so that no operation need wait for the one before."""


class SweepArguments(NamedTuple, Generic[Int]):
    parts: Int
    dims: tuple[Dim[Int], ...]
    """These are all axes but the channels, cut into parts."""
    channel_strides: tuple[Int, ...]
    lane_strides: tuple[Int, ...]
    ahead: tuple[Int, ...]
    """A vector prefetches the one so many bytes ahead."""
    height: Int
    plane: Int
    """So many neighbouring entries of a table of sums belong to one channel."""
    repeats: Int
    """So many rows that touch each other are taken as one, so that vectors are full."""


class _Patch(NamedTuple):
    """A patch is a few rows of vectors that share their coefficients. `entry` is their place in a table of sums."""

    corners: Pointers
    rows: Value
    width: Value | None
    """A row has so many elements, or exactly one vector if this is None."""
    entry: Value


class Sweep:
    """Walks one part of `channels` channels, whose first elements are at `starts`."""

    def __init__(
        self,
        space: TableSpace,
        schedule: SweepSchedule,
        args: SweepArguments[Value],
        starts: Pointers,
        channels: Value,
        part: Value,
    ) -> None:
        self.k, self._space, self._schedule, self._args, self._channels = space.k, space, schedule, args, channels
        self._lanes = schedule.lanes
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
        """Returns how many elements one channel has in this part."""
        count = tree_reduce(Value.__mul__, self._sizes)
        return count * self._args.plane if self._schedule.along_rows else count

    def expanded(self, coefficients: Tables) -> Tables:
        """Returns the tables that `write` and `sums` take, given tables with an entry for each channel."""
        if not self._schedule.along_rows:
            return coefficients
        row = self._space.spread(coefficients, self._channels, self._args.plane)
        self._space.repeat(row, self._channels * self._args.plane, self._args.repeats)
        return row

    def write(self, read: Sequence[int], written: int, coefficients: Sequence[Tables], function: _Map) -> None:
        """Writes `function(vectors read, coefficients)`. An array may be both read and written."""

        def visit(patch: _Patch, factors: Vectors) -> None:
            def write_vectors(places: Sequence[Pointers], count: Value | None) -> None:
                result = function(self._load(places, read, count), _repeated(factors, len(places)))
                vectors = [narrow(vector, self._schedule.dtype) for vector in _pieces(result, self._lanes)]
                self._store(places, written, vectors, count)

            self._each_vector(patch, write_vectors)

        self._each_patch(coefficients, visit, self._sizes[RUN])

    def sums(
        self,
        read: Sequence[int],
        coefficients: Sequence[Tables],
        kinds: int,
        dtype: DType,
        add: Callable[[Vectors, Vectors, Vectors], Vectors],
        uncentre: Callable[[Value, Value, Vectors], Vectors] | None = None,
    ) -> Tables:
        """Returns so many `kinds` of sum for each channel. A segment is summed in `dtype`, and segments in float64.

        `add(vectors read, coefficients, sums so far)` gives the new sums. With `uncentre`, it gets the first array less
        a centre that is typical of the segment, so that its terms are small whatever the mean. Then
        `uncentre(centre, number of terms, segment's sums)` gives the sums of the array itself, all in float64.
        """
        k, args, space, lanes = self.k, self._args, self._space, self._lanes
        width = self._channels * args.plane
        totals = space.zeros(kinds, width * args.repeats + lanes)

        def visit(patch: _Patch, factors: Vectors) -> None:
            centre = self._typical(patch, read[0]) if uncentre else None
            sets = {
                vectors: [k.variable(0, dtype, vectors * lanes) for _ in range(totals.count)]
                for vectors in (1, self._schedule.together)
            }

            def add_vectors(places: Sequence[Pointers], count: Value | None) -> None:
                vectors, sums = self._load(places, read, count), sets[len(places)]
                if centre is not None:
                    vectors[0] -= _joined([centre] * len(places))
                before = [total.value for total in sums]
                after = add(vectors, _repeated(factors, len(places)), before)
                for total, old, new in zip(sums, before, after, strict=True):
                    if count is not None:
                        new = k.select(_joined([k.first_lanes(count, lanes, dtype)] * len(places)), new, old)
                    total.value = new

            self._each_vector(patch, add_vectors)
            of_each_kind = zip(*sets.values(), strict=True)
            sums: Vectors = [_folded([total.value for total in same], lanes).to("float64") for same in of_each_kind]
            if uncentre and centre is not None:
                sums = uncentre(centre.to("float64"), self._terms(patch), sums)
            entries = lanes if self._schedule.along_rows else table_lanes(k.target)
            totals.add(patch.entry, [_folded([total], entries) for total in sums])

        self._each_patch(coefficients, visit, k.value(SEGMENT * lanes))
        if self._schedule.along_rows:
            totals = space.add_repeats(totals, width, args.repeats)
        return space.fold(totals, self._channels, args.plane)

    def _each_patch(
        self, coefficients: Sequence[Tables], visit: Callable[[_Patch, Vectors], None], longest_run: Value
    ) -> None:
        k, args, lanes = self.k, self._args, self._lanes

        def along_rows(corners: Pointers, rows: Value, width: Value) -> None:
            def column(first: Value, count: Value | None) -> None:
                factors = [vector for tables in coefficients for vector in tables.load(first, lanes)]
                visit(_Patch(self._moved(corners, first), rows, count, first), factors)

            access.each_vector(k, width, lanes, column)

        def along_runs(corners: Pointers, rows: Value) -> None:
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

    def _each_vector(self, patch: _Patch, visit: Callable[[Sequence[Pointers], Value | None], None]) -> None:
        """`visit` takes the places of one or more vectors, and their count of lanes unless all are there."""
        k, lanes, together = self.k, self._lanes, self._schedule.together
        pitches = [pitch.held() for pitch in self._pitches()]

        def each(starts: Pointers, steps: Sequence[Operand], vectors: Value, count: Value | None) -> None:
            def at(pointers: Pointers, index: Operand) -> Pointers:
                return [pointer + step * index for pointer, step in zip(pointers, steps, strict=True)]

            turns = quotient(vectors, k.value(together))
            with k.nest(starts, (turns, [step * together for step in steps])) as (_, pointers):
                visit([at(pointers, index) for index in range(together)], count)
            if together > 1:
                with k.nest(at(starts, turns * together), (vectors - turns * together, steps)) as (_, pointers):
                    visit([pointers], count)

        if self._schedule.along_rows:
            each(patch.corners, pitches, patch.rows, patch.width)
            return
        assert patch.width is not None
        whole, steps = patch.width & -lanes, [self._step(array) * lanes for array in range(len(pitches))]
        with k.nest(patch.corners, (patch.rows, pitches)) as (_, row):
            each(row, steps, quotient(whole, k.value(lanes)), None)
            with k.when(whole < patch.width):
                visit([self._moved(row, whole)], patch.width - whole)

    def _typical(self, patch: _Patch, array: int) -> Value:
        """Returns the mean of a few vectors that are spread over a patch."""
        k, lanes = self.k, self._lanes
        count = None if patch.width is None else k.minimum(patch.width, lanes)
        columns = k.value(0) if patch.width is None else quotient(patch.width, k.value(lanes))
        samples = []
        for number in range(_TYPICAL_OF):
            row, column = (quotient(extent * number, k.value(_TYPICAL_OF)) for extent in (patch.rows, columns))
            pointer = patch.corners[array] + row * self._pitches()[array] + column * lanes * self._step(array)
            samples.append(self._load_one(pointer, array, count) * (1 / _TYPICAL_OF))  # first, lest the sum overflow
        return tree_reduce(Value.__add__, samples)

    def _terms(self, patch: _Patch) -> Value:
        """Returns how many elements of a patch each lane meets."""
        k, lanes = self.k, self._lanes
        rows = k.value(patch.rows, "float64", lanes)
        if patch.width is None:
            return rows
        columns = quotient(patch.width, k.value(lanes)).to("float64")
        return k.add_where(k.first_lanes(patch.width & lanes - 1, lanes, "float64"), rows * columns, rows)

    def _pitches(self) -> list[Value]:
        return [stride * self._args.repeats for stride in self._args.dims[ROWS].strides]

    def _prefetch(self, pointers: Pointers, array: int) -> None:
        if array in self._schedule.prefetched:
            self.k.prefetch(pointers[array] + self._ahead[array])

    def _step(self, array: int) -> Value | float:
        itemsize = ITEMSIZE[self._schedule.dtype]
        return access.step_of(self._schedule.spacings[array], self._args.lane_strides[array], itemsize)

    def _moved(self, pointers: Pointers, lanes: Value) -> list[Pointer]:
        return [pointer + lanes * self._step(array) for array, pointer in enumerate(pointers)]

    def _load(self, places: Sequence[Pointers], arrays: Sequence[int], count: Value | None) -> list[Value]:
        """Returns for each array its vectors at all the places, end to end."""
        for pointers, array in product(places, arrays):
            self._prefetch(pointers, array)
        return [_joined([self._load_one(pointers[array], array, count) for pointers in places]) for array in arrays]

    def _store(self, places: Sequence[Pointers], array: int, vectors: Vectors, count: Value | None) -> None:
        if self._schedule.streams and count is None:
            neighbours = 1 if self._schedule.along_rows else len(places)
            for first in range(0, len(places), neighbours):
                access.stream(self.k, places[first][array], vectors[first:][:neighbours], self._ahead[array])
            return
        for pointers, vector in zip(places, vectors, strict=True):
            self._prefetch(pointers, array)
            access.store(self.k, pointers[array], vector, count, self._step(array))

    def _load_one(self, pointer: Pointer, array: int, count: Value | None) -> Value:
        stored = access.load(self.k, pointer, self._lanes, count, self._step(array))
        return widen(stored, arithmetic_type(self._schedule.dtype))


def _joined(vectors: Vectors) -> Value:
    return vectors[0] if len(vectors) == 1 else vectors[0].k.shuffle(vectors, range(len(vectors) * vectors[0].lanes))


def _repeated(vectors: Vectors, times: int) -> Vectors:
    return [_joined([vector] * times) for vector in vectors]


def _pieces(vector: Value, lanes: int) -> Vectors:
    return [vector.k.shuffle([vector], range(first, first + lanes)) for first in range(0, vector.lanes, lanes)]


def _folded(vectors: Vectors, lanes: int) -> Value:
    """Returns the sum of all their pieces of so many lanes."""
    return tree_reduce(Value.__add__, [piece for vector in vectors for piece in _pieces(vector, lanes)])
