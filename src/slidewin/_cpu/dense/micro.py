"""The micro-kernel: a tile of sums that stays in registers while two operands stream past.

    sums[row][column] += rows[row][step] * columns[column][step]

Each step costs a load for each row and each column, and a multiply-add for each pair of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from slidewin._core import ceil_div
from slidewin._cpu.dense.lookahead import Lookahead
from slidewin._cpu.jit import Builder, Operand, Pointer, Scalar, Target, Value, access, quotient
from slidewin._cpu.jit.builder import Variable

MOST_ROWS = 8
"""Each takes a general register for its address, and x86 has few. 8 sums hide a multiply-add's latency."""
MOST_COLUMNS = 6
_LATENCY = 8
_STEP_COST = 0.5
_LOAD_COST = 0.25
_FAR_COLUMN_COST = 0.3
"""All in multiply-adds. They overlap with those, but not for nothing."""


class RegisterTile(NamedTuple):
    rows: int
    columns: int
    """Vectors."""

    def step_cost(self, columns: float) -> float:
        """In multiply-adds of vectors, with only so many of its columns."""
        loads = self.rows + columns + 1
        return max(self.rows * columns, loads, _LATENCY) + _STEP_COST + _LOAD_COST * loads

    def cost(self, rows: int, vectors: int) -> float:
        """Of one step, for all tiles of a result of that size."""
        whole, rest = divmod(vectors, self.columns)
        last_tile = self.step_cost(rest) if rest else 0
        return ceil_div(rows, self.rows) * (whole * self.step_cost(self.columns) + last_tile)

    def widths(self, vectors: int | None) -> tuple[int, ...]:
        """The numbers of columns that tiles need for so many vectors, or for any number of them, descending."""
        needed = range(1, self.columns) if vectors is None else [vectors % self.columns or self.columns]
        return tuple(sorted({self.columns, *needed}, reverse=True))

    def even_cost(self, rows: int, vectors: int) -> float:
        """The cost with tiles of near equal width."""
        tiles = ceil_div(vectors, self.columns)
        return ceil_div(rows, self.rows) * tiles * self.step_cost(vectors / tiles)


def most_columns(target: Target, rows: int, is_tight: bool = False) -> int:
    """Beside the sums, a register holds each column, one a row, and without FMA one a product.

    One more is left free, since the compiler may else spill inside the loop, unless the tile `is_tight`.
    """
    others = 1 + (not target.has_fma) + (not is_tight)
    return min(MOST_COLUMNS, (target.registers - others) // (rows + 1))


@lru_cache(maxsize=1024)
def best_tile(
    target: Target, rows: int, vectors: int, widest: int = MOST_COLUMNS, far_columns: bool = False
) -> RegisterTile:
    """`far_columns` straddle lines or come from the second-level cache, so that a taller tile is better."""
    tallest = MOST_ROWS if far_columns or min(vectors, widest) == 1 else MOST_ROWS - 1  # the last takes a spill
    heights = range(min(rows, 4), min(rows, tallest) + 1)
    is_tight = rows <= 4 or vectors == 3  # with 16 registers, the third would else be a tile of its own
    tiles = [
        RegisterTile(height, columns)
        for height in heights
        for columns in range(1, min(vectors, widest, most_columns(target, height, is_tight)) + 1)
    ]
    extra = far_columns * _FAR_COLUMN_COST * vectors
    return min(tiles, key=lambda tile: tile.cost(rows, vectors) + extra * ceil_div(rows, tile.rows))


class Sums:
    def __init__(self, k: Builder, rows: int, columns: int, dtype: Scalar, lanes: int) -> None:
        self._k = k
        zero = k.value(0, dtype, lanes)  # sums that all started as this one value would change registers at every step
        self._registers: list[list[Variable]] = [[k.variable(zero) for _ in range(columns)] for _ in range(rows)]

    @property
    def values(self) -> list[list[Value]]:
        return [[register.value for register in row] for row in self._registers]

    def step(self, rows: Iterator[Value], columns: Sequence[Value]) -> None:
        """A row is loaded only when its turn comes, and broadcast if it is a scalar."""
        k = self._k
        for row, registers in zip(rows, self._registers, strict=True):
            value = k.value(row, columns[0].dtype, columns[0].lanes)
            for register, column in zip(registers, columns, strict=True):
                register.value = k.in_own_register(k.multiply_add(value, column, register.value))
            k.keep_order()  # and so few registers are live that none has to move

    def add_from(self, places: Sequence[Pointer]) -> None:
        """Each row's earlier sums lie side by side."""
        for place, registers in zip(places, self._registers, strict=True):
            for number, register in enumerate(registers):
                register.value += self._k.load(place.at(number * register.lanes), register.lanes)

    def store(self, places: Sequence[Pointer]) -> None:
        for place, registers in zip(places, self._registers, strict=True):
            for number, register in enumerate(registers):
                self._k.store(place.at(number * register.lanes), register.value)


class Steps(NamedTuple):
    """One operand moves to each offset in a table, and the other by a constant stride."""

    table: Pointer
    length: Value
    stride: Operand
    table_moves_rows: bool
    lookahead: Lookahead


def outer_product(k: Builder, rows: Sequence[Pointer], first: Pointer, columns: int, lanes: int, steps: Steps) -> Sums:
    """Rows are scalars, and columns are the neighbouring vectors from `first` on."""
    sums = Sums(k, len(rows), columns, first.dtype, lanes)
    rows = [Pointer(k.opaque(row.address), row.dtype) for row in rows]
    entry = k.variable(steps.table.address)
    moved = k.variable(first.address if steps.table_moves_rows else k.value(0))
    stride = k.value(steps.stride).held()
    for length, prefetch in steps.lookahead.stretches(steps.length):
        with _until(k, entry, steps.table.at(length).address, 8) as place:
            looked_up = Pointer(place, "int64")[0]
            if steps.table_moves_rows:
                offset, column = looked_up, Pointer(moved.value, first.dtype)
            else:
                offset, column = moved.value, first + looked_up
            prefetch()
            vectors = [k.load(column.at(number * lanes), lanes) for number in range(columns)]
            sums.step((k.load(row + offset) for row in rows), vectors)
            moved.value = k.opaque(moved.value + stride)
    return sums


def dot_products(
    k: Builder, rows: Sequence[Pointer], columns: Sequence[Pointer], lanes: int, count: Value, lookahead: Lookahead
) -> Sums:
    """Both are runs of `count` elements. The lanes of each sum have yet to be added."""
    dtype, itemsize = rows[0].dtype, rows[0].itemsize
    sums = Sums(k, len(rows), len(columns), dtype, lanes)
    rows, columns = ([Pointer(k.opaque(each.address), dtype) for each in side] for side in (rows, columns))

    def step(offset: Value, taken: Value | None) -> None:
        vectors = access.load_each(k, [column + offset for column in columns], lanes, taken, None)
        sums.step((access.load(k, row + offset, lanes, taken) for row in rows), vectors)

    done = k.variable(0)
    for vectors, prefetch in lookahead.stretches(count >> (lanes.bit_length() - 1)):
        with _until(k, done, vectors * (lanes * itemsize), lanes * itemsize) as offset:
            prefetch()
            step(offset, None)
    with k.when((count & (lanes - 1)).differs(0)):
        step(done.value, count & (lanes - 1))
    return sums


@contextmanager
def _until(k: Builder, cursor: Variable, end: Value, stride: int) -> Iterator[Value]:
    with k.repeat_while(lambda: cursor.value < end):
        yield cursor.value
        cursor.value = k.opaque(cursor.value + stride)


@contextmanager
def rows_of(k: Builder, count: Value, height: int) -> Iterator[list[Value]]:
    """The numbers of each register tile's rows. The last tile repeats its last row, which does no harm."""
    last = (count - 1).held()
    with k.loop(count, step=height) as (first,):
        yield [first, *[k.minimum(first + row, last) for row in range(1, height)]]


def by_width(k: Builder, widths: Sequence[int], remaining: Value, lanes: int, emit: Callable[[int], None]) -> None:
    """`emit(columns)` for the narrowest of the descending `widths` that covers so many elements, or else the widest."""
    if len(widths) == 1:
        emit(widths[0])
        return
    with k.either(remaining > widths[1] * lanes, likely=True) as (wide, narrower):
        with wide:
            emit(widths[0])
        with narrower:
            by_width(k, widths[1:], remaining, lanes, emit)


@contextmanager
def columns_of(k: Builder, count: Value, most: int, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Cuts a run into register tiles of near equal width. Gives the first element of each, and how many it has."""
    vectors = (count + lanes - 1) >> (lanes.bit_length() - 1)
    tiles = quotient(vectors + most - 1, k.value(most))
    narrow = quotient(vectors, tiles)
    first = k.variable(0)
    with k.loop(tiles) as (tile,):
        width = (narrow + k.select(tile < vectors - narrow * tiles, 1, 0)) * lanes
        yield first.value, k.minimum(width, count - first.value)
        first.value += width
