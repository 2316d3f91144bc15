"""Walking a tile of arrays in bands of a few rows, and each band one column of vectors at a time.

An operand that is the same in every row, as a channel's coefficient is, then stays in a register.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from slidewin._core import DType
from slidewin._cpu.jit import Operand, Pointer, Value, access
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Output
from slidewin._cpu.loops.grid import Tile

_BANDS_AHEAD = 2
"""Walking down columns defeats the hardware's prefetcher."""


class Column:
    """`count` is its lanes, or None if it has all. `first` is the place of its first lane in the tile's rows."""

    def __init__(
        self, walk: Bands, corners: Sequence[Pointer], rows: Operand, first: Value, count: Value | None
    ) -> None:
        self._walk, self._rows, self.first, self.count = walk, rows, first, count
        self._tops = [corner + first * stride for corner, stride in zip(corners, walk.strides, strict=True)]

    @contextmanager
    def each_row(self) -> Iterator[tuple[list[Pointer], list[Value]]]:
        """Gives the places in the arrays that are written, and the vectors of those that are read."""
        walk = self._walk
        read = range(walk.written, len(walk.arrays))
        fixed = {number: self._load(number, self._tops) for number in read if not walk.arrays[number].moves_with_pixels}
        with walk.k.nest(self._tops, (self._rows, walk.pitches)) as (_, places):
            for number, distance in walk.ahead.items():
                walk.k.prefetch(places[number] + distance)
            yield places[: walk.written], [fixed[n] if n in fixed else self._load(n, places) for n in read]

    def _load(self, number: int, places: Sequence[Pointer]) -> Value:
        walk = self._walk
        spacing, stride = walk.arrays[number].spacing, walk.strides[number]
        return widen(
            moves.load_each(walk.k, [places[number]], walk.lanes, self.count, spacing, stride)[0], walk.compute
        )


class Bands:
    """The first `written` arrays are not read. An array's `moves_with_pixels` says whether its rows differ."""

    def __init__(
        self,
        tile: Tile,
        starts: Sequence[Pointer],
        arrays: Sequence[Output],
        written: int,
        vector: tuple[DType, int],
        height: int,
    ) -> None:
        self.k, self._tile, self.arrays, self.written, self._height = tile.k, tile, arrays, written, height
        self.compute, self.lanes = vector
        rows, columns = tile.dims[-2:]
        self.corners = [start + tile.offset(number) for number, start in enumerate(starts)]
        self.length = tile.size(-1).held()
        self.strides = moves.steps_of([(array.dtype, array.spacing) for array in arrays], columns.strides)
        self.pitches: list[Operand] = [
            stride.held() if array.moves_with_pixels else 0 for array, stride in zip(arrays, rows.strides, strict=True)
        ]
        self.ahead = {
            number: (rows.strides[number] * (_BANDS_AHEAD * height)).held()
            for number, array in enumerate(arrays)
            if height > 1 and array.moves_with_pixels and array.spacing == "unit"
        }

    @contextmanager
    def each_band(self) -> Iterator[tuple[Sequence[Pointer], Operand]]:
        """Gives its corner in each array, and its number of rows."""
        rows, height = self._tile.size(-2).held(), self._height
        cursors = [(corner, pitch * height) for corner, pitch in zip(self.corners, self.pitches, strict=True)]
        with self.k.loop(rows, *cursors, step=height) as (top, *corners):
            yield corners, 1 if height == 1 else self.k.minimum(rows - top, height)

    def each_column(self, corners: Sequence[Pointer], rows: Operand, visit: Callable[[Column], None]) -> None:
        access.each_vector(
            self.k, self.length, self.lanes, lambda first, count: visit(Column(self, corners, rows, first, count))
        )


def with_rows(arrays: Sequence[Output], pitches: Sequence[int]) -> tuple[Output, ...]:
    return tuple([array._replace(moves_with_pixels=pitch != 0) for array, pitch in zip(arrays, pitches, strict=True)])
