"""Copying a tile into scratch, with its borders resolved."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder, Variable, tree_reduce
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.values import Operand, Pointer, Scalar, Value
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Place
from slidewin._cpu.stencil.blocks import Block, Row
from slidewin._cpu.stencil.schedule import Input, Position, StencilArguments, StencilSchedule

WINDOW_DIMS = (DEPTH, ROWS, COLUMNS)
_UNROLLED_VECTORS = 4
_SHORT_RUN = 3
"""Steps in a run, up to which the loop over runs is better inside."""

Run = tuple[Pointer, Pointer, Position]
"""Elements that are copied in one go: where they lie, where they are staged, and the position of the first."""


class Stretch(NamedTuple):
    """The real part of a tile along one axis: `length` source positions from `start`, staged from slot `slot`."""

    start: Value
    slot: Value
    length: Value


def stretches_of(k: Builder, args: StencilArguments[Value, Pointer], place: Place) -> list[Stretch]:
    stretches = []
    for dim, reach in zip(WINDOW_DIMS, args.reaches, strict=True):
        first = place.indices[dim] * reach.advance - reach.lead
        start = k.maximum(first, 0)
        stretches.append(Stretch(start, start - first, k.minimum(first + reach.slots, reach.length) - start))
    return stretches


def source_offset(k: Builder, args: StencilArguments[Value, Pointer], place: Place, array: int) -> Value:
    """Bytes from the start of a staged array to a tile's first real element."""
    stretches = stretches_of(k, args, place)
    return sum(
        (stretch.start * args.dims[dim].strides[array] for dim, stretch in zip(WINDOW_DIMS, stretches, strict=True)),
        place.offset(array),
    )


def fill_buffer(k: Builder, buffer: Pointer, size: Operand, fill: float) -> None:
    """At least `size` bytes, and at most four vectors more."""
    width = k.target.vector_bytes
    with k.loop(size, step=4 * width) as (offset,):
        for vector in range(4):
            k.store(buffer + offset + vector * width, k.value(fill, buffer.dtype, width // buffer.itemsize))


class Stage:
    """A `TapSource` that copies one input's tiles to a buffer in scratch.

    Whatever lies outside a tile's real elements holds `fill`. It is written again only when a tile leaves
    uncovered some place that the one before wrote to.
    """

    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: StencilSchedule,
        args: StencilArguments[Value, Pointer],
        number: int,
        dtype: Scalar,
        fill: float,
        convert: Callable[[Value, Position], Value],
        watch: Callable[[Value], Value] | None = None,
    ) -> None:
        self.k, self.schedule, self.args = k, schedule, args
        self.input: Input = schedule.inputs[number]
        self.dtype, self.fill, self.convert, self.watch = dtype, fill, convert, watch
        self.source = frame.pointer(self.input.array, self.input.dtype)
        self._distance = args.buffer_bytes * number if number else 0
        self.buffer = frame.scratch.of(dtype) + self._distance
        fill_buffer(k, self.buffer, args.buffer_bytes, fill)
        self._written = [k.variable(2**62) for _ in WINDOW_DIMS], [k.variable(-(2**62)) for _ in range(4)]
        self._watched: Variable | None = None

    def load(self, tile: Place) -> Value | None:
        """Stage a tile. With `watch`, says whether that made a NaN of any element."""
        k, args = self.k, self.args
        depth, rows, columns = stretches = stretches_of(k, args, tile)
        self._uncover(
            [stretch.slot for stretch in stretches],
            [*(stretch.slot + stretch.length for stretch in stretches), tile.size(PLANES)],
        )
        if self.watch is not None:
            self._watched = k.variable(0, self.dtype, self.input.lanes)
        source = self.source + source_offset(k, args, tile, self.input.array)
        slots = (depth.slot, rows.slot, columns.slot // self.schedule.split)
        destination = self.buffer + sum(
            (slot * reach.pitch for slot, reach in zip(slots, args.reaches, strict=True)), args.origin
        )
        strides = [dim.strides[self.input.array] for dim in args.dims]
        levels = [
            (tile.size(PLANES), (strides[PLANES], args.pitches[0])),
            (depth.length, (strides[DEPTH], args.reaches[0].pitch)),
            (rows.length, (strides[ROWS], args.reaches[1].pitch)),
        ]
        channels = args.dims[INNER].extent

        @contextmanager
        def each_run() -> Iterator[Run]:
            with k.nest([source, destination], *levels) as ((_, d, h), (row, staged)):
                d, h = depth.start + d, rows.start + h
                if self.input.dense:
                    yield row, staged, (d, h, columns.start * channels)
                    return
                split = self.schedule.split
                phases = (1 if split == 1 else k.minimum(split, columns.length), (strides[COLUMNS], args.phase_pitch))
                with k.nest([row, staged], phases) as ((phase,), (row, staged)):
                    cursors = (row, strides[COLUMNS] * split), (staged, args.reaches[2].pitch)
                    with k.loop(columns.length - phase, *cursors, step=split) as (w, pixel, place):
                        yield pixel, place, (d, h, columns.start + phase + w)

        elements = k.maximum(columns.length, 0) * channels if self.input.dense else tile.size(INNER)
        lane_stride = strides[COLUMNS if self.schedule.planar else INNER]
        self._copy(
            each_run,
            elements // self.input.repeat,
            access.step_of(self.input.spacing, lane_stride, source.itemsize),
        )
        return None if self._watched is None else _any_nan(k, self._watched.value)

    def start(self, tile: Place) -> Pointer:
        return self.buffer

    @contextmanager
    def entries(self, block: Block, kind: int) -> Iterator[tuple[Value, Iterator[Row]]]:
        number, offsets = self.args.entries[kind]
        with self.k.loop(number, (offsets, offsets.itemsize)) as (entry, offset):
            rows = list(self.schedule.bands[kind].uses(self.schedule.height))
            yield entry, map(Row, block.rows(offset[0], rows))

    def read(self, block: Block, row: Row) -> Value:
        return self.k.load(row.place.of(self.dtype) + self._distance, self.schedule.lanes)

    def _uncover(self, lows: Sequence[Value], highs: Sequence[Value]) -> None:
        """The box is along D, H and W, and for `highs` also planes. Often only rows need filling."""
        k, args, (old_lows, old_highs) = self.k, self.args, self._written
        low = [new > old.value for new, old in zip(lows, old_lows, strict=True)]
        high = [new < old.value for new, old in zip(highs, old_highs, strict=True)]
        with k.either(tree_reduce(operator.or_, [low[0], low[2], high[0], *high[2:]])) as (everything, rows):
            with everything:
                fill_buffer(k, self.buffer, args.staged_bytes, self.fill)
            with rows, k.when(low[1] | high[1]):
                depth, (*_, slots, pitch) = args.reaches[:2]
                top, bottom = k.minimum(lows[1], slots) * pitch, k.maximum(highs[1], 0) * pitch
                levels = (highs[3], (args.pitches[0],)), (depth.slots, (depth.pitch,))
                with k.nest([self.buffer + args.origin], *levels) as (_, (first_row,)):
                    fill_buffer(k, first_row, top, self.fill)
                    fill_buffer(k, first_row + bottom, slots * pitch - bottom, self.fill)
        for old, new in zip([*old_lows, *old_highs], [*lows, *highs], strict=True):
            old.value = new

    def _copy(self, each_run: Callable[[], AbstractContextManager[Run]], elements: Value, step: Operand) -> None:
        """All runs' whole vectors, then all their tails, so that no loop tests for an edge."""
        k, layout = self.k, self.input
        split, upsampling = (self.schedule.split, self.schedule.upsampling) if layout.dense else (1, 1)
        taken = layout.lanes * layout.group * split
        given = layout.lanes * layout.group * upsampling * layout.repeat
        size = self.buffer.itemsize
        whole = k.value(0)
        if taken > 1:
            whole = k.select(elements > _SHORT_RUN * taken, elements // taken * taken, 0)
            with k.when(whole > 0), each_run() as (source, destination, position):
                together = max(1, _UNROLLED_VECTORS * layout.lanes // max(taken, given))
                parts: list[tuple[Value | int, Value, int]] = [(0, whole, 1)]
                if together > 1:  # an unrolled loop, and then a plain one for the rest
                    bulk = whole // (together * taken) * (together * taken)
                    parts = [(0, bulk, together), (bulk, whole, 1)]
                for start, end, times in parts:
                    cursors = (
                        (source + start * step, step * taken * times),
                        (destination + start // taken * given * size, given * size * times),
                    )
                    with k.loop(end - start, *cursors, step=taken * times) as (done, read, written):
                        for turn in range(times):
                            places = read + step * (turn * taken), written.at(turn * given)
                            self._move(*places, step, position, done + start + turn * taken, None)
        with k.loop(elements - whole, (whole, taken), step=taken) as (_, done):
            left = elements - done
            for first in range(0, taken, layout.lanes):  # computed here, the masks stay out of the loops over runs
                k.first_lanes(k.clamp(left - first, 0, layout.lanes), layout.lanes, self.dtype)
            with each_run() as (source, destination, position):
                self._move(source + done * step, destination + done // taken * given * size, step, position, done, left)

    def _move(
        self, source: Pointer, destination: Pointer, step: Operand, position: Position, done: Value, left: Value | None
    ) -> None:
        k, layout, lanes = self.k, self.input, self.input.lanes
        split, upsampling = (self.schedule.split, self.schedule.upsampling) if layout.dense else (1, 1)
        vectors = []
        for first in range(0, lanes * layout.group * split, lanes):
            count = None if left is None else k.clamp(left - first, 0, lanes)
            where = (*position[:2], position[2] + done + first) if layout.dense else position
            vector = self.convert(access.load(k, source + step * first, lanes, count, step), where)
            if self._watched is not None and self.watch is not None:
                watched = self.watch(vector)
                self._watched.value = k.select(watched.is_nan(), watched, self._watched.value)
            if count is not None and layout.dense:
                vector = k.select(k.first_lanes(count, lanes, self.dtype), vector, self.fill)
            vectors.append(vector)
        filler = k.value(self.fill, self.dtype, lanes)
        for phase in range(split):
            picks = _arrangement(lanes, layout.group, split, phase, upsampling, layout.repeat)
            for first in range(0, len(picks), lanes):
                if split == 1 and len(picks) == lanes:
                    vector = vectors[0]
                else:
                    vector = k.shuffle([*vectors, filler], picks[first : first + lanes])
                # A dense row's last vector runs over into padding, with `fill`; a pixel's would hit its neighbour.
                count = None if left is None or layout.dense else k.clamp(left * layout.repeat - first, 0, lanes)
                access.store(k, (destination + self.args.phase_pitch * phase).at(first), vector, count)


def _arrangement(lanes: int, group: int, split: int, phase: int, upsampling: int, repeat: int) -> list[int]:
    """For each staged element of one phase, the loaded element that it is, or one past them all for `fill`."""
    picks: list[int] = []
    for pixel in range(phase, lanes * split, split):
        picks += [pixel * group + channel for channel in range(group) for _ in range(repeat)]
        picks += [lanes * group * split] * (group * (upsampling - 1))
    return picks


def _any_nan(k: Builder, vector: Value) -> Value:
    return vector.is_nan() if vector.lanes == 1 else k.any(vector.is_nan())
