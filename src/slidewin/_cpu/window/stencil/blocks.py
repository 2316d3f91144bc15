"""A block of outputs, which is computed in registers: where it lies, and how it is loaded and stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from slidewin._cpu.jit import Builder, Operand, Pointer, Scalar, Value, access
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, ROWS, Place, Tile
from slidewin._cpu.window.stencil.prefetch import Prefetcher
from slidewin._cpu.window.stencil.schedule import Position, StencilArguments, StencilSchedule


class TapRow(NamedTuple):
    """A tap row is one vector that a block reads."""

    place: Pointer
    """It lies here in the first input, or in that input's buffer."""
    is_real: Value | None = None
    """Whether it is no padding, where padding is not staged and the row may lie in it."""


class TapSource(Protocol):
    """Blocks read each input through a source, which is a `Stage` or an `InPlace`."""

    k: Builder
    schedule: StencilSchedule
    args: StencilArguments[Value, Pointer]

    def load(self, tile: Tile) -> Value | None:
        """Makes a tile ready. A source that watches for NaNs says whether it met one."""

    def start(self, tile: Place) -> Pointer:
        """Returns the place that the entries' offsets count from, for the tile's first output."""

    def entries(self, block: OutputBlock, kind: int) -> AbstractContextManager[tuple[Value, Iterator[TapRow]]]:
        """Loops over the bands of one kind. Gives the entry's number, and the rows that the block reads for it."""

    def read(self, block: OutputBlock, row: TapRow) -> Value:
        """Returns a row's elements, converted."""


@dataclass
class OutputBlock:
    """A block is `schedule.height` vectors of outputs. Those past the tile's edge are computed, and never stored."""

    k: Builder
    schedule: StencilSchedule
    args: StencilArguments[Value, Pointer]
    source: TapSource
    prefetcher: Prefetcher
    tile: Tile
    staged: Pointer
    """With an entry's offset added, this is the entry's tap for the block's first output."""
    outputs: list[Pointer]
    indices: tuple[Value, ...]
    """These count the plane, slice, row, pixel, and element of the run, within the tile."""
    column: Value
    """The block starts on this vector of the pattern of channels."""
    rows_left: Value
    lanes_left: Value
    row_pitch: Value
    repeated: Value | None
    """In place, the last block moves up to end on the last row, or as near as a stride allows, and repeats so many."""

    @property
    def channel_group(self) -> Value:
        """Of the tile's sets of weights, the one with this number applies."""
        return self.indices[0] if self.schedule.planar else self.column

    def rows(self, offset: Operand, rows: Sequence[int]) -> Iterator[Pointer]:
        """Returns the addresses of these staged rows of the block, `offset` bytes on."""
        pitch = self.schedule.lanes * self.staged.itemsize if self.schedule.wide else self.row_pitch
        return self.prefetcher.between(self.k.ladder(self.staged + offset, pitch, rows), len(rows))

    def position(self, vector: int) -> Position:
        """Returns where one of the block's vectors lies in the result."""
        _, d, h, w, element = self.indices
        below, beyond = (0, vector * self.schedule.lanes) if self.schedule.wide else (vector, 0)
        column = self.tile.origin(COLUMNS)
        column = column * self.args.dims[INNER].extent + element + beyond if self.schedule.flat else column + w
        return self.tile.origin(DEPTH) + d, self.tile.origin(ROWS) + h + below, column

    def profile_place(self, vector: int) -> tuple[Position, int, int, int]:
        """Returns the arguments of `read_profiles` for one of the block's vectors."""
        lanes = self.schedule.lanes if self.schedule.flat else 1
        return self.position(0), lanes, *((0, vector * lanes) if self.schedule.wide else (vector, 0))

    def pixels(self, vector: int, dtype: Scalar) -> Value:
        """Returns the pixel of each lane of one of the block's vectors, counted from the tile's left."""
        k, schedule = self.k, self.schedule
        if not schedule.flat:
            return self.indices[3].to(dtype)
        elements = k.iota(schedule.lanes) + (self.indices[4] + (vector * schedule.lanes if schedule.wide else 0))
        if not schedule.planar:
            elements = ((elements.to("float32") + 0.5) * (1 / self.args.dims[INNER].extent.to("float32"))).to("int32")
        return elements.to(dtype)

    def count(self, vector: Value | int) -> Value:
        """Returns how many lanes of one of the block's vectors are real outputs."""
        k, lanes = self.k, self.schedule.lanes
        if self.schedule.wide:
            return k.clamp(self.lanes_left - vector * lanes, 0, lanes)
        is_new = self.rows_left > vector if self.repeated is None else self.repeated <= vector
        return k.select(is_new, k.minimum(self.lanes_left, lanes), 0)

    def load(self, output: int) -> list[Value]:
        """Returns the block's part of an array, with zeros past the tile's edge."""
        k, lanes, step, height = self.k, self.schedule.lanes, self._step(output), self.schedule.height

        def one_by_one() -> list[Value]:
            buffer = k.spill([k.value(0, self.outputs[output].dtype, lanes)] * height)
            with self._each_vector(output) as (vector, place):
                k.store(buffer.at(vector * lanes), access.load(k, place, lanes, self.count(vector), step))
            return [k.load(buffer.at(vector * lanes), lanes) for vector in range(height)]

        def together() -> list[Value]:
            return access.load_each(k, self._places(output), lanes, self.shared_count(), step)

        if self.repeated is not None:
            return together()
        return k.branch(self._is_regular(), together, one_by_one, likely=True)

    def store(self, output: int, vectors: Sequence[Value]) -> None:
        k, lanes, step = self.k, self.schedule.lanes, self._step(output)
        vectors = [narrow(vector, self.schedule.outputs[output].dtype) for vector in vectors]
        if self.repeated is not None and self.schedule.bands[0].upsampling == 1:
            access.store_each(k, self._places(output), vectors, self.shared_count(), step)
            return
        with k.either(self._is_regular(), likely=True) as (together, one_by_one):
            with together:
                access.store_each(k, self._places(output), vectors, self.shared_count(), step)
            with one_by_one:
                buffer = k.spill(vectors)
                with self._each_vector(output) as (vector, place):
                    access.store(k, place, k.load(buffer.at(vector * lanes), lanes), self.count(vector), step)

    def _is_regular(self) -> Value:
        """Whether all the block's vectors have as many real lanes."""
        if self.schedule.wide:
            return self.lanes_left >= self.schedule.height * self.schedule.lanes
        return self.rows_left >= self.schedule.height

    def shared_count(self) -> Value | None:
        """Returns the number of real lanes in each vector of a regular block, or None if that is all of them."""
        if self.schedule.wide or self.schedule.tail != "masked":
            return None
        return self.k.minimum(self.lanes_left, self.schedule.lanes)

    def _step(self, output: int) -> Operand:
        return lane_step(self.schedule, self.args, output)

    def _pitch(self, output: int) -> Operand:
        if self.schedule.wide:
            return self._step(output) * self.schedule.lanes
        return self.args.dims[ROWS].strides[self.schedule.outputs[output].array]

    def _places(self, output: int) -> list[Pointer]:
        return list(self.k.ladder(self.outputs[output], self._pitch(output), range(self.schedule.height)))

    def _each_vector(self, output: int) -> AbstractContextManager[tuple[Value, Pointer]]:
        lanes = self.schedule.lanes
        real = (self.lanes_left + (lanes - 1)) // lanes if self.schedule.wide else self.rows_left
        return self.k.loop(real, (self.outputs[output], self._pitch(output)))


def lane_step(schedule: StencilSchedule, args: StencilArguments[Value, Pointer], output: int) -> Operand:
    """Returns the bytes between neighbouring lanes in an output."""
    array, dtype, spacing = schedule.outputs[output]
    return access.step_of(spacing, args.dims[COLUMNS if schedule.planar else INNER].strides[array], BITS[dtype] // 8)
