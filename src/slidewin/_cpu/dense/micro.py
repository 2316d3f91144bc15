"""The micro-kernel: a tile of sums that stays in registers while two operands stream past.

    sums[row][column] += rows[row][step] * columns[column][step]

Each step costs a load for each row and each column, and a multiply-add for each pair of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from slidewin._core.window import ceil_div
from slidewin._cpu.jit.builder import Builder, Variable
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Operand, Pointer, Scalar, Value

MOST_ROWS = 8
"""Each takes a general register for its address, and x86 has few. 8 sums hide a multiply-add's latency."""
MOST_COLUMNS = 6
_LATENCY = 8
_STEP_COST = 0.5
_LOAD_COST = 0.25
"""Both in multiply-adds. They overlap with those, but not for nothing."""


class RegisterTile(NamedTuple):
    rows: int
    columns: int
    """Vectors."""

    def step_cost(self, columns: int) -> float:
        """In multiply-adds of vectors, with only so many of its columns."""
        loads = self.rows + columns + 1
        return max(self.rows * columns, loads, _LATENCY) + _STEP_COST + _LOAD_COST * loads

    def cost(self, rows: int, vectors: int) -> float:
        """Of one step, for all tiles of a result of that size."""
        whole, rest = divmod(vectors, self.columns)
        return ceil_div(rows, self.rows) * (whole * self.step_cost(self.columns) + (rest and self.step_cost(rest)))


def most_columns(target: Target, rows: int) -> int:
    """Beside the sums, a register holds each column, and one a row. Without FMA, one more holds a product."""
    spare = 1 if target.has_fma else 2
    return min(MOST_COLUMNS, (target.registers - spare) // (rows + 1))


@lru_cache(maxsize=1024)
def best_tile(target: Target, rows: int, vectors: int) -> RegisterTile:
    heights = range(min(rows, 4), min(rows, MOST_ROWS) + 1)
    tiles = [
        RegisterTile(height, columns)
        for height in heights
        for columns in range(1, min(vectors, most_columns(target, height)) + 1)
    ]
    return min(tiles, key=lambda tile: tile.cost(rows, vectors))


class Sums:
    def __init__(self, k: Builder, rows: int, columns: int, dtype: Scalar, lanes: int) -> None:
        self._k = k
        self._registers: list[list[Variable]] = [
            [k.variable(0, dtype, lanes) for _ in range(columns)] for _ in range(rows)
        ]

    @property
    def values(self) -> list[list[Value]]:
        return [[register.value for register in row] for row in self._registers]

    def step(self, row: Callable[[int], Value], columns: Sequence[Value]) -> None:
        """A row is loaded only when its turn comes, and broadcast if it is a scalar."""
        k = self._k
        for number, registers in enumerate(self._registers):
            value = k.value(row(number), columns[0].dtype, columns[0].lanes)
            for register, column in zip(registers, columns, strict=True):
                register.value = k.multiply_add(value, column, register.value)
            k.keep_order()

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


def outer_product(k: Builder, rows: Sequence[Pointer], first: Pointer, columns: int, lanes: int, steps: Steps) -> Sums:
    """Rows are scalars, and columns are the neighbouring vectors from `first` on."""
    sums = Sums(k, len(rows), columns, first.dtype, lanes)
    rows = [Pointer(k.opaque(row.address), row.dtype) for row in rows]
    entry, end = k.variable(steps.table.address), steps.table.at(steps.length).address
    moved = k.variable(first.address if steps.table_moves_rows else k.value(0))
    stride = k.value(steps.stride).held()
    with k.repeat_while(lambda: entry.value < end):
        looked_up = Pointer(entry.value, "int64")[0]
        if steps.table_moves_rows:
            offset, column = looked_up, Pointer(moved.value, first.dtype)
        else:
            offset, column = moved.value, first + looked_up
        vectors = [k.load(column.at(number * lanes), lanes) for number in range(columns)]
        sums.step(lambda number: k.load(rows[number] + offset), vectors)
        entry.value += 8
        moved.value = k.opaque(moved.value + stride)
    return sums


def dot_products(k: Builder, rows: Sequence[Pointer], columns: Sequence[Pointer], lanes: int, count: Value) -> Sums:
    """Both are runs of `count` elements, with room to a whole vector. The lanes of each sum have yet to be added."""
    dtype, itemsize = rows[0].dtype, rows[0].itemsize
    sums = Sums(k, len(rows), len(columns), dtype, lanes)
    rows, columns = ([Pointer(k.opaque(each.address), dtype) for each in side] for side in (rows, columns))

    def step(offset: Value, keep: Callable[[Value], Value]) -> None:
        vectors = [keep(k.load(column + offset, lanes)) for column in columns]
        sums.step(lambda number: keep(k.load(rows[number] + offset, lanes)), vectors)

    whole, done = (count & -lanes) * itemsize, k.variable(0)
    with k.repeat_while(lambda: done.value < whole):
        step(done.value, lambda vector: vector)
        done.value = k.opaque(done.value + lanes * itemsize)
    with k.when((count & lanes - 1).differs(0)):
        inside = k.first_lanes(count & lanes - 1, lanes, dtype)
        step(whole, lambda vector: k.select(inside, vector, 0))
    return sums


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
