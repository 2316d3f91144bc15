"""Walking a staged tile in blocks of outputs, each of which is computed in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from slidewin._cpu.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Tile
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.jit.values import BITS, Operand, Pointer, Value
from slidewin._cpu.stencil.schedule import PREFETCH_GROUP, Arguments, Schedule
from slidewin._cpu.stencil.staging import Position, source_offset


@dataclass
class Block:
    """`schedule.height` vectors of outputs. Those past the tile's edge are computed, and never stored."""

    k: Builder
    schedule: Schedule
    args: Arguments
    tile: Tile
    staged: Pointer
    """Add an entry's offset to reach its tap for the block's first output."""
    outlets: list[Pointer]
    indices: tuple[Value, ...]
    """Within the tile: plane, slice, row, pixel, and element of the run."""
    column: Value
    """Which vector of the pattern of channels the block starts on."""
    rows_left: Value
    lanes_left: Value

    @property
    def channel_group(self) -> Value:
        """Which of the tile's sets of weights applies."""
        return self.indices[0] if self.schedule.planar else self.column

    def rows(self, offset: Operand, rows: Sequence[int]) -> Iterator[Pointer]:
        """The addresses of these staged rows of the block, `offset` bytes on."""
        pointer, at = self.staged + offset, 0
        for row in rows:
            if self.schedule.wide:
                yield pointer.at(row * self.schedule.lanes)
            else:
                pointer = self.k.opaque(pointer + self.args.row_pitch * (row - at)) if row > at else pointer
                at = row
                yield pointer

    def position(self, vector: int) -> Position:
        """Where one of the block's vectors lies in the result."""
        _, d, h, w, element = self.indices
        down, across = (0, vector * self.schedule.lanes) if self.schedule.wide else (vector, 0)
        column = self.tile.origin(COLUMNS)
        column = column * self.args.dims[INNER].extent + element + across if self.schedule.flat else column + w
        return self.tile.origin(DEPTH) + d, self.tile.origin(ROWS) + h + down, column

    def pixels(self, vector: int, dtype: str) -> Value:
        """For each lane of one of the block's vectors, the pixel that it belongs to, counted from the tile's left."""
        k, schedule = self.k, self.schedule
        if not schedule.flat:
            return self.indices[3].to(dtype)
        elements = k.iota(schedule.lanes) + (self.indices[4] + (vector * schedule.lanes if schedule.wide else 0))
        if not schedule.planar:
            elements = ((elements.to("float32") + 0.5) * (1 / self.args.dims[INNER].extent.to("float32"))).to("int32")
        return elements.to(dtype)

    def count(self, vector: int) -> Value:
        """How many lanes of one of the block's vectors are real outputs."""
        k, lanes = self.k, self.schedule.lanes
        if self.schedule.wide:
            return k.clamp(self.lanes_left - vector * lanes, 0, lanes)
        return k.select(self.rows_left > vector, k.minimum(self.lanes_left, lanes), 0)

    def load(self, outlet: int) -> list[Value]:
        """The block's part of an array, with zeros past the tile's edge."""

        def read(counts: Sequence[Operand]) -> list[Value]:
            places = self._places(outlet)
            return [
                access.load(self.k, place, self.schedule.lanes, count, self._step(outlet))
                for place, count in zip(places, counts, strict=True)
            ]

        vectors = range(self.schedule.height)
        return self.k.branch(
            self._is_whole(),
            lambda: read([None for _ in vectors]),
            lambda: read([self.count(vector) for vector in vectors]),
        )

    def store(self, outlet: int, vectors: Sequence[Value]) -> None:
        k, lanes, step = self.k, self.schedule.lanes, self._step(outlet)
        vectors = [narrow(vector, self.schedule.outlets[outlet].dtype) for vector in vectors]
        with k.either(self._is_whole()) as (whole, partial):
            with whole:
                for place, vector in zip(self._places(outlet), vectors, strict=True):
                    access.store(k, place, vector, None, step)
            with partial, ExitStack() as inside:
                for number, (place, vector) in enumerate(zip(self._places(outlet), vectors, strict=True)):
                    left = self.lanes_left - number * lanes if self.schedule.wide else self.lanes_left
                    if number:
                        inside.enter_context(k.when(left > 0 if self.schedule.wide else self.rows_left > number))
                    access.store(k, place, vector, k.minimum(left, lanes), step)

    def _is_whole(self) -> Value:
        if self.schedule.wide:
            return self.lanes_left >= self.schedule.height * self.schedule.lanes
        return (self.lanes_left >= self.schedule.lanes) & (self.rows_left >= self.schedule.height)

    def _step(self, outlet: int) -> Operand:
        return _lane_step(self.schedule, self.args, outlet)

    def _places(self, outlet: int) -> Iterator[Pointer]:
        place = self.outlets[outlet]
        yield place
        for _ in range(self.schedule.height - 1):
            if self.schedule.wide:
                place = place + self._step(outlet) * self.schedule.lanes
            else:
                place = self.k.opaque(place + self.args.dims[ROWS].strides[self.schedule.outlets[outlet].array])
            yield place


def _lane_step(schedule: Schedule, args: Arguments, outlet: int) -> Operand:
    array, dtype, spacing = schedule.outlets[outlet]
    return access.step_of(spacing, args.dims[COLUMNS if schedule.planar else INNER].strides[array], BITS[dtype] // 8)


@contextmanager
def each_block(k: Builder, frame: Frame, schedule: Schedule, args: Arguments, tile: Tile) -> Iterator[Block]:
    """Between them, the blocks also prefetch the next tile, so that memory is busy while they compute."""
    staged = frame.scratch.of(schedule.compute)
    outlets = [frame.pointer(outlet.array, outlet.dtype) + tile.offset(outlet.array) for outlet in schedule.outlets]
    upcoming = [
        frame.pointer(feed.array, "uint8") + source_offset(k, args, tile.upcoming, feed.array)
        for feed in schedule.feeds
    ]
    upcoming += [
        frame.pointer(outlet.array, "uint8") + tile.upcoming.offset(outlet.array) for outlet in schedule.outlets
    ]
    lines = [k.variable(stream.lines.address) for stream in args.streams]

    def level(dim: int, count: Operand, scale: int = 1) -> tuple[Operand, list[Any]]:
        return count, [
            args.pitches[dim - PLANES],
            *(args.dims[dim].strides[outlet.array] * scale for outlet in schedule.outlets),
        ]

    high, across = (1, schedule.height) if schedule.wide else (schedule.height, 1)
    rows = tile.size(ROWS)
    run = tile.size(COLUMNS) * args.dims[INNER].extent if schedule.flat else tile.size(INNER)
    levels = [
        level(PLANES, tile.size(PLANES)),
        level(DEPTH, tile.size(DEPTH)),
        level(ROWS, (rows + (high - 1)) // high, high),
        level(COLUMNS, 1 if schedule.flat else tile.size(COLUMNS)),
    ]
    lanes = schedule.lanes * across
    steps = [staged.itemsize * lanes, *(_lane_step(schedule, args, outlet) * lanes for outlet in range(len(outlets)))]
    with k.nest([staged, *outlets], *levels) as ((plane, d, h, w), starts):
        column = k.variable(0)
        with k.loop(run, *zip(starts, steps, strict=True), step=lanes) as (element, staged, *outlets):
            for base, stream, line in zip(upcoming, args.streams, lines, strict=True):
                with k.loop(stream.groups):
                    for number in range(PREFETCH_GROUP):
                        k.prefetch(base + Pointer(line.value, "int64")[number])
                    line.value += 8 * PREFETCH_GROUP
            indices = (plane, d, h * high, w, element)
            yield Block(k, schedule, args, tile, staged, outlets, indices, column.value, rows - h * high, run - element)
            column.value = k.select((column.value + 1).equals(args.period), 0, column.value + 1)
