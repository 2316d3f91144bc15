"""Copying a tile into scratch, with its borders. Each run of a border is copied in vectors, forwards or backwards.

A sum of integers across rows is taken on the way: each row is the one before, plus the row that enters its window and
less the one that leaves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from slidewin._core.borders import CONSTANT, Run
from slidewin._cpu.filters.geometry import DESTINATION, SOURCE, PixelLayout
from slidewin._cpu.filters.schedule import ROWS_AHEAD, RowCopy, RunningSum, StagingArguments, StagingSchedule
from slidewin._cpu.jit import LINE, Builder, Frame, Operand, Pointer, Value, access, tree_reduce
from slidewin._cpu.jit.permute import permute
from slidewin._cpu.loops.grid import Grid, Place
from slidewin._cpu.reducers.partial import whole_of

_CONSTANT_ROW = 0
"""This stands for the address of a row that lies in a constant border."""
_NO_TILE = 2**62
"""No tile has this offset in the result."""
_ENTRY_BYTES = 8 * len(RowCopy._fields)
_BYTES_AHEAD = 1024
_SHORT_VECTOR = 8


class TileRun(NamedTuple):
    """A tile stages this part of a border's `Run`, from its `slot` on."""

    slot: Value
    length: Value
    first: Value
    step: Value
    is_constant: Value


class Stager:
    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: StagingSchedule,
        args: StagingArguments[Value, Pointer],
        grid: Grid[Value],
    ) -> None:
        self.k, self.schedule, self.args, self._grid = k, schedule, args, grid
        reducer = schedule.reducer
        self._source = frame.pointer(SOURCE, schedule.source)
        self._buffer = frame.scratch.of(reducer.compute)
        self._table = (frame.scratch + args.row_table).of("int64")
        self._tile_below = k.variable(_NO_TILE)
        self._row_copy: RowCopy
        """Code is being emitted for this row."""
        self._channels: Operand = args.channels.held() if schedule.pixel is None else schedule.pixel.channels
        self._parameter = args.numbers[0]
        constant = whole_of(reducer).map(args.constant.of(schedule.constant_type)[0], self._parameter)
        self._fill = k.select(args.constant_terms > 0, constant * args.constant_terms.to("int32"), reducer.identity)
        vector = max(2, k.target.vector_bytes // self._buffer.itemsize)
        self._widths = sorted({4 * vector, vector, min(vector, _SHORT_VECTOR), 1}, reverse=True)

    def load(self, tile: Place) -> None:
        k, args = self.k, self.args
        rows = self._list_rows(tile) if args.running is None else self._list_running_rows(tile, args.running)
        stride = self._grid.dims[-1].strides[SOURCE].held()
        if self.schedule.cleared_lanes:
            self._clear_ends(rows, args.staged[-2].pitch.held())
        with self._each_run(-1, tile.origin(-1), args.staged[-1].slots) as run:
            start = self._buffer.at(run.slot * self._channels)
            with k.loop(rows, (self._table, _ENTRY_BYTES)) as (_, entry):
                self._row_copy = copy = RowCopy(*[entry[field] for field in range(len(RowCopy._fields))])
                place = start + copy.destination
                self._prefetch(entry + ROWS_AHEAD * _ENTRY_BYTES, run, stride)
                with k.either(run.is_constant | copy.source.equals(_CONSTANT_ROW)) as (constant, elements):
                    with constant:
                        self._fill_run(place, run.length * self._channels)
                    with elements:
                        self._copy_pixels(Pointer(copy.source, self.schedule.source) + run.first * stride, place, run)

    def _prefetch(self, entry: Pointer, run: TileRun, stride: Value) -> None:
        """Asks for the start of a later row, since the hardware would first have to notice a new stream."""
        start = Pointer(entry[0], "uint8") + run.first * stride
        with self.k.loop(self.k.minimum(run.length * run.step * stride, _BYTES_AHEAD), step=LINE) as (offset,):
            self.k.prefetch(start + offset)

    @contextmanager
    def _each_run(self, dim: int, origin: Value, slots: Value) -> Iterator[TileRun]:
        k, staged = self.k, self.args.staged[dim]
        with k.loop(staged.run_count, (staged.runs, 8 * len(Run._fields))) as (_, entry):
            start, stop, first, step = (entry[field] for field in range(len(Run._fields)))
            low, high = k.maximum(start, origin), k.minimum(stop, origin + slots)
            with k.when(low < high):
                yield TileRun(low - origin, high - low, first + (low - start) * step, step, first.equals(CONSTANT))

    @contextmanager
    def _each_row(self, tile: Place, top: Value, height: Value) -> Iterator[tuple[Value, Value]]:
        """Gives a number and an address for each of so many rows from `top` on, in each plane that is staged."""
        k, args, count = self.k, self.args, self.k.variable(0)
        address, is_constant = self._source.address, k.value(0, "mask")
        spans = [(tile.origin(number), staged.slots) for number, staged in enumerate(args.staged[:-2])]
        with ExitStack() as nest:
            for number, span in enumerate([*spans, (top, height)]):
                run = nest.enter_context(self._each_run(number, *span))
                stride = self._grid.dims[number].strides[SOURCE]
                cursor = address + run.first * stride, run.step * stride
                _, address = nest.enter_context(k.loop(run.length, cursor))
                is_constant |= run.is_constant
            yield count.value, k.select(is_constant, _CONSTANT_ROW, address)
            count.value += 1

    def _list(self, number: Value, *fields: Operand) -> None:
        """Writes the first fields of a `RowCopy`."""
        for field, value in enumerate(fields):
            (self._table + number * _ENTRY_BYTES)[field] = value

    def _list_rows(self, tile: Place) -> Value:
        """Lists the rows that the tile stages, and returns their number."""
        rows = self.args.staged[-2]
        with self._each_row(tile, tile.origin(-2), rows.slots) as (number, address):
            self._list(number, address, number * rows.pitch)
        return tree_reduce(Value.__mul__, [staged.slots for staged in self.args.staged[:-1]])

    def _list_running_rows(self, tile: Place, running: RunningSum[Value]) -> Value:
        """A thread that has not just staged the tile above first adds up a window. No sum is ever taken in place."""
        k, rows, top = self.k, self.args.staged[-2], tile.origin(-2)
        corner, state, halo = tile.offset(DESTINATION), running.state, running.rows - 1
        starting = k.select(corner.equals(self._tile_below.value) & (top > 0), 0, halo)
        self._tile_below.value = corner + self._grid.dims[-2].advances[DESTINATION]
        with k.when(starting > 0):
            access.zero(k, self._buffer.of("uint8") + state, 2 * rows.pitch)
            with self._each_row(tile, top, halo) as (number, address):
                turn = (halo - number) & 1
                self._list(number, address, state + (1 - turn) * rows.pitch, state + turn * rows.pitch, 0)
        with self._each_row(tile, top + halo, rows.slots) as (number, address):
            self._list(starting + 2 * number, address, number * rows.pitch, state, 0)
        with self._each_row(tile, top, rows.slots) as (number, address):
            self._list(starting + 2 * number + 1, address, state, number * rows.pitch, -1)
        return starting + 2 * rows.slots

    def _clear_ends(self, rows: Value, pitch: Value) -> None:
        """What lies beyond a row is computed with, too, and must not be left from tile to tile.

        Under weights it would decay to denormals, which are slow. In a sum it would grow until it overflowed, which
        a pool takes for a sign that some results are spoilt.
        """
        k, zeros = self.k, self.k.value(0, self._buffer.dtype, self.schedule.cleared_lanes)
        block_bytes = self.schedule.cleared_lanes * self._buffer.itemsize
        whole = self.args.staged[-1].slots * self.args.staged[-1].pitch & -block_bytes
        buffers: list[Operand] = [0, *self.args.term_buffers]
        with k.loop(pitch - whole, step=block_bytes) as (offset,):
            with k.loop(rows, (self._buffer + whole + offset, pitch)) as (_, place):
                for buffer in buffers:
                    k.store(place + buffer, zeros)

    def _covering(self, count: Operand, widths: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Yields a position and a width inside a loop for each width. At run time, the first that fits is taken.

        The last vector steps back to end with the run.
        """
        k, (width, *narrower) = self.k, widths
        if not narrower:
            with k.loop(count) as (first,):
                yield first, width
            return
        with k.either(k.value(count) >= width) as (fits, shorter):
            with fits, k.loop(count, step=width) as (first,):
                yield k.minimum(first, count - width), width
            with shorter:
                yield from self._covering(count, narrower)

    def _store(self, place: Pointer, values: Value) -> None:
        if self.args.running is not None:
            _, destination, base, sign = self._row_copy
            earlier = self.k.load(place + (base - destination), values.lanes)
            signed = (values ^ sign.to(values.dtype)) - sign.to(values.dtype)  # negated where the sign is -1
            values = earlier + signed
        self.k.store(place, values)

    def _put(self, place: Pointer, elements: Value) -> None:
        if self.schedule.source == "bool":  # any byte but 0 is true
            elements = self.k.minimum(elements, 1)
        self._store(place, self.schedule.reducer.map(elements, self._parameter))

    def _fill_run(self, place: Pointer, count: Value) -> None:
        k, fill = self.k, self._fill
        for first, width in self._covering(count, self._widths[1:]):
            self._store(place.at(first), k.value(fill, fill.dtype, width))

    def _copy_run(self, source: Pointer, place: Pointer, count: Operand) -> None:
        for first, width in self._covering(count, self._widths):
            self._put(place.at(first), self.k.load(source.at(first), width))

    def _copy_pixels(self, source: Pointer, place: Pointer, run: TileRun) -> None:
        k, pixel = self.k, self.schedule.pixel
        with k.either(run.step > 0, likely=True) as (forwards, otherwise):
            with forwards:
                if self.schedule.is_dense:
                    self._copy_run(source, place, run.length * self._channels)
                else:
                    self._copy_apart(source, place, run, 1)
            with otherwise:
                if pixel is None:
                    self._copy_apart(source, place, run, 0)
                    return
                with k.either(run.step < 0) as (backwards, repeating):
                    with backwards:
                        self._copy_apart(source, place, run, -1)
                    with repeating:
                        self._copy_apart(source, place, run, 0)

    def _copy_apart(self, source: Pointer, place: Pointer, run: TileRun, step: int) -> None:
        """Copies pixels that do not lie end to end. `step` is the run's, where the schedule has a `PixelLayout`."""
        k, args = self.k, self.args
        if self.schedule.pixel is not None:
            pixel = self.schedule.pixel._replace(step=self.schedule.pixel.step * step)
            lanes = k.target.shuffle_bytes(source.itemsize) // source.itemsize
            for first, count in self._covering(run.length, [lanes, 1]):
                for number, vector in enumerate(_load_pixels(k, source.at(first * pixel.step), pixel, count)):
                    self._put(place.at(first * pixel.channels + number * count), vector)
            return
        cursors = (source, run.step * self._grid.dims[-1].strides[SOURCE]), (place, args.staged[-1].pitch)
        with k.loop(run.length, *cursors) as (_, read, written):
            if self.schedule.has_dense_pixels:
                self._copy_run(read, written, self._channels)
            else:
                with k.loop(self._channels, (read, args.channel_stride)) as (channel, element):
                    self._put(written.at(channel), k.load(element))


def _load_pixels(k: Builder, first: Pointer, pixel: PixelLayout, count: int) -> list[Value]:
    """Reads so many pixels into dense vectors of `count` lanes. It touches what lies between them, but not beyond."""
    places = [
        number * pixel.step + channel * pixel.channel_step
        for number in range(count)
        for channel in range(pixel.channels)
    ]
    if count == 1:
        return [first[place] for place in places]
    low, span = min(places), max(places) - min(places) + 1
    if span == 1:
        return [k.value(first[low], first.dtype, count)] * pixel.channels
    width = min(count, span)
    starts = [min(start, span - width) for start in range(0, span, width)]
    vectors = [k.load(first.at(low + start), width) for start in starts]
    lanes = [((place - low) // width, place - low - starts[(place - low) // width]) for place in places]
    wanted = [lanes[start : start + count] for start in range(0, len(lanes), count)]
    if width < count:
        return [k.shuffle(vectors, [lane for _, lane in each]) for each in wanted]
    return permute(k, vectors, wanted)
