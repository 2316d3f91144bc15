"""Walks a tile of arrays in bands of a few rows, and each band one column of vectors at a time.

An operand that is the same in every row, as a channel's coefficient is, then stays in a register.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from slidewin._core import DType
from slidewin._cpu.jit import Frame, Operand, Pointer, Value, access
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Output
from slidewin._cpu.loops.grid import Tile
from slidewin._cpu.rows import walk
from slidewin._ops.formulas import Formula

_BANDS_AHEAD = 2
"""Walking down columns defeats the hardware's prefetcher, so each row asks for the one so many bands below."""


class BandSchedule(NamedTuple):
    compute: DType
    lanes: int
    height: int
    formulas: tuple[Formula, ...]
    arrays: tuple[Output, ...]
    """The arrays are a result for each formula, and then the operands. One `moves_with_pixels` if its rows differ."""


@dataclass(frozen=True)
class Column:
    """A column is one vector of each row of a band. It has `count` lanes, or all if that is None."""

    tops: Sequence[Pointer]
    rows: Operand
    first: Value
    count: Value | None


class BandWalk:
    def __init__(self, frame: Frame, tile: Tile, schedule: BandSchedule) -> None:
        self.k, self._tile, self.schedule = tile.k, tile, schedule
        arrays, (rows, columns) = schedule.arrays, tile.dims[-2:]
        self.corners = [start + tile.offset(number) for number, start in enumerate(walk.pointers_to(frame, arrays))]
        self.length = tile.size(-1).held()
        self.strides = moves.steps_of([(array.dtype, array.spacing) for array in arrays], columns.strides)
        self._pitches: list[Operand] = [
            stride.held() if array.moves_with_pixels else 0 for array, stride in zip(arrays, rows.strides, strict=True)
        ]
        self._ahead = {
            number: (rows.strides[number] * (_BANDS_AHEAD * schedule.height)).held()
            for number, array in enumerate(arrays)
            if schedule.height > 1 and array.moves_with_pixels and array.spacing == "unit"
        }

    @contextmanager
    def each_band(self) -> Iterator[tuple[Sequence[Pointer], Operand]]:
        """Yields a band's corner in each array, and its number of rows."""
        rows, height = self._tile.size(-2).held(), self.schedule.height
        cursors = [(corner, pitch * height) for corner, pitch in zip(self.corners, self._pitches, strict=True)]
        with self.k.loop(rows, *cursors, step=height) as (top, *corners):
            yield corners, 1 if height == 1 else self.k.minimum(rows - top, height)

    def each_column(self, corners: Sequence[Pointer], rows: Operand, visit: Callable[[Column], None]) -> None:
        def one_column(first: Value, count: Value | None) -> None:
            tops = [corner + first * stride for corner, stride in zip(corners, self.strides, strict=True)]
            visit(Column(tops, rows, first, count))

        access.each_vector(self.k, self.length, self.schedule.lanes, one_column)

    @contextmanager
    def each_row(self, column: Column) -> Iterator[tuple[list[Pointer], list[Value]]]:
        """Yields a row's place in each array, and its vector of each operand."""
        compute, lanes, _, formulas, arrays = self.schedule

        def load(number: int, places: Sequence[Pointer]) -> Value:
            spacing, stride = arrays[number].spacing, self.strides[number]
            return widen(moves.load_each(self.k, [places[number]], lanes, column.count, spacing, stride)[0], compute)

        operands = range(len(formulas), len(arrays))
        fixed = {number: load(number, column.tops) for number in operands if not arrays[number].moves_with_pixels}
        with self.k.nest(column.tops, (column.rows, self._pitches)) as (_, places):
            for number, distance in self._ahead.items():
                self.k.prefetch(places[number] + distance)
            yield places, [fixed[number] if number in fixed else load(number, places) for number in operands]


def with_rows(arrays: Sequence[Output], pitches: Sequence[int]) -> tuple[Output, ...]:
    """Returns the arrays, each marked with whether its rows differ."""
    return tuple([array._replace(moves_with_pixels=pitch != 0) for array, pitch in zip(arrays, pitches, strict=True)])
