"""Spreads a pool's gradient over its input one axis at a time: along D, then W, then H.

    dx[i] = Σ dy[o] over the windows o that hold i, each divided for an average, or only if its argmax names i

An argmax is separable too. Two windows that differ only along D, and choose the same slice, choose the same tap in it.
So each stage adds up the gradients whose leading digit of the argmax fits, and hands the other digits on. A 3x3x3
window takes 9 comparisons in place of 27, and a large stride takes none for the gaps that it leaves.

It must read dy and any argmax, and write dx, once. Between the stages, a few rows lie in scratch: *short* ones
with the width of dy, and then *wide* ones with that of dx. A *place* is what a stage computes at once: a slice, a row,
or along W a pixel, a vector of pixels or the whole row. A *digit* is the part of a tap's number that one axis adds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple

from slidewin._core import DType, arithmetic_type
from slidewin._cpu.jit import Builder, Frame, Int, Pointer, Table, Value, access, tree_reduce
from slidewin._cpu.jit.builder import Item
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.values import UNSIGNED
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, ROWS, Grid, Tile, each_tile

DY, DX, ARGMAX = range(3)

_Emit = Callable[[Value, Sequence[Pointer], Value | None], None]
"""It takes a vector's place in its run, its address in scratch and in each array, and its count if it is the tail."""


class SpreadSchedule(NamedTuple):
    dtypes: tuple[DType, ...]
    """Only a maximum or a minimum has the third array."""
    spacings: tuple[access.Spacing, ...]
    lanes: int
    sharing: tuple[int, ...]
    """Along D, H and W, each place meets so many windows. Some of them may be there only to fill that number."""
    planar: bool
    has_dense_rows: bool
    """Whether a tile's row is one run of elements in every array. Otherwise each pixel is a run."""
    broadcasts: bool
    """Whether a place along W is a vector of pixels, whose lanes all meet the same windows."""


class Meetings(NamedTuple, Generic[Table]):
    """Along an axis, each place has a row of entries in these tables, one for each window that it meets."""

    windows: Table
    """Along D, an entry is a window's number. Along H and W, it is the window's offset in scratch."""
    digits: Table
    """This is the least argmax that names the place. An average has 0 here for a window that holds it."""


class Rows(NamedTuple, Generic[Int]):
    """Rows of gradients lie in scratch from `start` on, so many bytes apart."""

    start: Int
    pitch: Int


class SpreadArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    meetings: tuple[Meetings[Table], ...]
    first_rows: Table
    end_rows: Table
    """Each row of dx needs the rows of dy between its entries in these two tables."""
    divisors: tuple[Table, ...] | None
    slice_taps: Int
    column_step: Int
    """Multiplying by this, modulo 2³², makes the column the leading digit of a tap's number in its slice."""
    column_span: Int
    """The taps of one column then have so many numbers between them."""
    source_width: Int
    places: Int
    place_bytes: Int
    """A wide row has so many `places` along W, of so many bytes."""
    batch: Int
    """So many rows go through the first two stages together."""
    short: Rows[Int]
    """Zeros lie between these."""
    wide: Rows[Int]
    ring_mask: Int
    """The wide rows form a ring, whose size is one more than this."""
    to_digits: Int
    """So many bytes lie between a gradient in scratch and what is left of its argmax."""


def spread(k: Builder, frame: Frame, schedule: SpreadSchedule, args: SpreadArguments[Value, Pointer]) -> None:
    """Brings a batch of rows into the ring, writes each row of dx that needs no later one, and goes on."""
    access.zero(k, frame.scratch, args.to_digits * (len(schedule.dtypes) - 1))  # a place in a gap reads unwritten rows
    with each_tile(k, frame, args.grid) as tile:
        stages, row, bottom = (
            _Stages(frame, schedule, args, tile),
            k.variable(tile.origin(ROWS)),
            tile.origin(ROWS) + tile.size(ROWS),
        )
        ready, end = k.variable(args.first_rows[row.value]), args.end_rows[bottom - 1]
        with k.repeat_while(lambda: row.value < bottom):
            count = k.minimum(args.batch, end - ready.value)
            stages.along_depth(ready.value, count)
            stages.along_columns(ready.value, count)
            ready.value += count
            top = row.value
            with k.repeat_while(lambda: (row.value < bottom) & (args.end_rows[row.value] <= ready.value)):
                row.value += 1
            stages.along_rows(top, row.value - top)


class _Stages:
    """These are a tile's stages. An item is a vector of gradients and, with an argmax, the digits that are left."""

    def __init__(
        self, frame: Frame, schedule: SpreadSchedule, args: SpreadArguments[Value, Pointer], tile: Tile
    ) -> None:
        self._k, self._schedule, self._args, self._tile = frame.k, schedule, args, tile
        k, dims = frame.k, args.grid.dims
        self._scratch, self._to_digits = frame.scratch.of(arithmetic_type(schedule.dtypes[DY])), args.to_digits.held()
        self._has_argmax = args.divisors is None
        self._corners = [
            Pointer(k.opaque((frame.pointer(array, dtype) + tile.offset(array)).address), dtype)
            for array, dtype in enumerate(schedule.dtypes)
        ]
        strides = [stride.held() for stride in dims[COLUMNS if schedule.planar else INNER].strides]
        self._steps = list(map(access.step_of, schedule.spacings, strides, [each.itemsize for each in self._corners]))

    def along_depth(self, top: Value, height: Value) -> None:
        """Reads so many rows of dy, from each slice that the tile meets, into short rows."""
        k, args, lanes, dims = self._k, self._args, self._schedule.lanes, self._args.grid.dims
        meetings, arrays = self._meetings(0, self._tile.origin(DEPTH)), [DY, ARGMAX][: 1 + self._has_argmax]
        slice_taps, column_step = (k.value(each, "uint32", lanes) for each in (args.slice_taps, args.column_step))
        newest = meetings[-1][0]  # no earlier tile has read that slice, so it is the one to prefetch
        starts = [
            self._corners[array] + top * dims[ROWS].strides[array] + newest * dims[DEPTH].strides[array]
            for array in arrays
        ]
        slices = [
            [k.opaque((depth - newest) * dims[DEPTH].strides[array]) for array in arrays] for depth, _ in meetings
        ]

        def one_vector(row: Value, first: Value, places: Sequence[Pointer], count: Value | None) -> None:
            terms, (destination, *sources) = [], places
            for (depth, digit), offsets in zip(meetings, slices, strict=True):
                gradient, *argmax = [
                    access.load(k, source + offset, lanes, count, self._steps[array])
                    for array, source, offset in zip(arrays, sources, offsets, strict=True)
                ]
                gradient = widen(gradient, destination.dtype)
                if args.divisors is not None:
                    by_slice, by_row, by_column = args.divisors
                    gradient /= k.load(by_column.at(first), lanes) * (by_slice[depth] * by_row[top + row])
                terms.append(((gradient, *[each.to("uint32") for each in argmax]), digit))
            total, *rest = _added_up(k, terms, slice_taps)
            self._store(destination, (total, *[each * column_step for each in rest]))

        rows = height, [args.short.pitch.held(), *[dims[ROWS].strides[array].held() for array in arrays]]
        run = self._run_of(args.source_width)
        with k.nest([self._scratch + args.short.start, *starts], rows) as ((row,), places):
            self._each_vector(places, arrays, args.source_width, run, partial(one_vector, row))

    def along_columns(self, top: Value, height: Value) -> None:
        """Makes wide rows of the short ones. A place's last vector may run over into the next, which follows."""
        k, args, lanes, broadcasts = self._k, self._args, self._schedule.lanes, self._schedule.broadcasts
        span, vector_bytes = k.value(args.column_span, "uint32", lanes), lanes * self._scratch.itemsize
        short_rows = self._scratch + args.short.start, args.short.pitch.held()
        vectors = 1 if broadcasts else (args.place_bytes + (vector_bytes - 1)) // vector_bytes
        with k.loop(args.places, (self._scratch + args.wide.start, args.place_bytes)) as (place, column):
            meetings = self._meetings(2, place, lanes if broadcasts else 1)
            with k.loop(height, (top, 1), short_rows) as (_, row, short_row):
                starts = [short_row, column + (row & args.ring_mask) * args.wide.pitch]
                with k.nest(starts, (vectors, [vector_bytes] * 2)) as (_, (source, destination)):
                    terms = [(self._load(source + at, 1 if broadcasts else lanes), digit) for at, digit in meetings]
                    self._store(destination, _added_up(k, terms, span))

    def along_rows(self, top: Value, height: Value) -> None:
        """Writes so many rows of dx."""
        k, dims, lanes = self._k, self._args.grid.dims, self._schedule.lanes
        start = self._corners[DX] + self._tile.origin(DEPTH) * dims[DEPTH].strides[DX] + top * dims[ROWS].strides[DX]
        run = self._run_of(dims[COLUMNS].extent)
        with k.loop(height, (top, 1), (start, dims[ROWS].strides[DX].held())) as (_, row, dx_row):
            meetings = self._meetings(1, row)

            def one_vector(_: Value, places: Sequence[Pointer], count: Value | None) -> None:
                source, dx = places
                total = _added_up(k, [(self._load(source + at, lanes), digit) for at, digit in meetings], None)[0]
                access.store(k, dx, narrow(total, dx.dtype), count, self._steps[DX])

            self._each_vector([self._scratch, dx_row], [DX], dims[COLUMNS].extent, run, one_vector)

    def _meetings(self, axis: int, place: Value, digits_per_entry: int = 1) -> list[tuple[Value, Value]]:
        """Returns each window that a place meets, with its digit in a vector."""
        k, (windows, digits), sharing = self._k, self._args.meetings[axis], self._schedule.sharing[axis]
        windows, digits = windows.at(place * sharing), digits.at(place * (sharing * digits_per_entry))
        loaded = [k.load(digits.at(entry * digits_per_entry), digits_per_entry) for entry in range(sharing)]
        return [(windows[entry], k.value(digit, "uint32", self._schedule.lanes)) for entry, digit in enumerate(loaded)]

    def _run_of(self, width: Value) -> tuple[Value, Value]:
        """Returns how many elements of a run fill whole vectors, and how many are left."""
        k, lanes = self._k, self._schedule.lanes
        run = self._tile.size(INNER) * (width if self._schedule.has_dense_rows else 1)
        whole, tail = k.opaque(run & -lanes), k.opaque(run & (lanes - 1))
        k.first_lanes(tail, lanes)  # computed here, the mask stays out of the loops
        return whole, tail

    def _each_vector(
        self, starts: Sequence[Pointer], arrays: Sequence[int], width: Value, run: tuple[Value, Value], emit: _Emit
    ) -> None:
        """Walks a row in scratch, which `starts` first, together with one in each of these arrays."""
        k, lanes, dims, (whole, tail) = self._k, self._schedule.lanes, self._args.grid.dims, run
        pixel_strides = dims[INNER].size * starts[0].itemsize, *[dims[COLUMNS].strides[array] for array in arrays]
        steps = [starts[0].itemsize, *[self._steps[array] for array in arrays]]
        with k.nest(starts, (1 if self._schedule.has_dense_rows else width, pixel_strides)) as (_, runs):
            cursors = [(start, step * lanes) for start, step in zip(runs, steps, strict=True)]
            with k.loop(whole, *cursors, step=lanes) as (first, *places):
                emit(first, places, None)
                if not self._schedule.has_dense_rows:  # the hardware does not follow such short runs
                    for array, place in zip(arrays, places[1:], strict=True):
                        k.prefetch(place + dims[ROWS].strides[array])
            with k.when(tail > 0):
                emit(whole, [start + whole * step for start, step in zip(runs, steps, strict=True)], tail)

    def _load(self, place: Pointer, count: int) -> Item:
        """A single element is repeated in all lanes."""
        k, lanes = self._k, self._schedule.lanes
        gradient = k.value(k.load(place, count), place.dtype, lanes)
        if not self._has_argmax:
            return (gradient,)
        digits = k.load(place.of(UNSIGNED[8 * place.itemsize]) + self._to_digits, count)
        return gradient, k.value(digits, "uint32", lanes)

    def _store(self, place: Pointer, item: Item) -> None:
        self._k.store(place, item[0])
        if self._has_argmax:
            self._k.store(place + self._to_digits, item[1].to(UNSIGNED[8 * place.itemsize]))


def _added_up(k: Builder, terms: Sequence[tuple[Item, Value]], span: Value | None) -> Item:
    """Adds the gradients whose argmax lies in the `span` from their digit on. The last digit spans one number.

    All those agree on the rest of their argmax, which follows the total. It is 0 where there are none.
    """
    total, rests = k.value(0, terms[0][0][0].dtype, terms[0][1].lanes), []
    for (gradient, *argmax), digit in terms:
        if argmax and span is not None:
            rest = argmax[0] - digit
            fits = rest < span
            rests.append(k.select(fits, rest, 0))
        else:
            fits = digit.equals(argmax[0] if argmax else 0)
        total = k.add_where(fits, total, gradient)
    return (total, tree_reduce(operator.or_, rests)) if rests else (total,)
