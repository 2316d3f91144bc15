"""The micro-kernel: a tile of sums that stays in registers while two operands stream past.

    sums[row][column] += rows[row][step] * columns[column][step]

Each step costs a load for each row and each column, and a multiply-add for each pair of them. The tile is 4x6 to 8x3
vectors with 32 registers, and 6x2 or 4x3 with 16. One operand moves by a table of offsets, so that all ranks, strides
and dilations share the same code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from slidewin._core import DType, as_float, ceil_div, maximum
from slidewin._cpu.dense.lookahead import Lookahead
from slidewin._cpu.jit import Builder, Pointer, Scalar, Target, Value, access, quotient
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.numerics import PAIR, dot_pairs

MOST_ROWS = 8
"""Each row takes a general register for its address, and x86 has few."""
MOST_COLUMNS = 6
_LATENCY = 8.0
"""A step takes as long as so many multiply-adds at least, since each waits for that of the step before."""
_STEP_COST, _LOAD_COST, _FAR_COLUMN_COST = 0.5, 0.25, 0.2
"""These costs are in multiply-adds. Loop control and loads overlap with those, but not for nothing."""


class RegisterTile(NamedTuple):
    """The tile has so many rows, of so many vectors each."""

    rows: int
    columns: int

    def step_cost(self, columns: float) -> float:
        """Returns the cost of a step with only so many columns, in multiply-adds of vectors."""
        loads = self.rows + columns + 1
        return (
            maximum(as_float(self.rows * columns), maximum(as_float(loads), _LATENCY)) + _STEP_COST + _LOAD_COST * loads
        )

    def cost(self, rows: int, vectors: int) -> float:
        """Returns the cost of one step, for all the tiles of a result of that size."""
        whole, rest = divmod(vectors, self.columns)
        last_tile = self.step_cost(rest) if rest else 0
        return ceil_div(rows, self.rows) * (whole * self.step_cost(self.columns) + last_tile)

    def widths(self, vectors: int | None) -> tuple[int, ...]:
        """Returns the numbers of columns that are needed for so many vectors, or for any number, descending."""
        needed = range(1, self.columns) if vectors is None else [vectors % self.columns or self.columns]
        return tuple(sorted({self.columns, *needed}, reverse=True))

    def even_cost(self, rows: int, vectors: int) -> float:
        """Returns the `cost` with tiles of near equal width."""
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
    target: Target,
    rows: int,
    vectors: int,
    widest: int = MOST_COLUMNS,
    far_columns: bool = False,
    split_columns: bool = False,
) -> RegisterTile:
    """`far_columns` come from the second-level cache. `split_columns` straddle lines, which repays one more row."""
    tallest = MOST_ROWS if split_columns or min(vectors, widest) == 1 else MOST_ROWS - 1  # the last takes a spill
    heights = range(min(rows, 4), min(rows, tallest) + 1)
    is_tight = far_columns or rows <= 4 or vectors == 3  # with 16 registers, this allows a third column
    tiles = [
        RegisterTile(height, columns)
        for height in heights
        for columns in range(1, min(vectors, widest, most_columns(target, height, is_tight)) + 1)
    ]
    extra = far_columns * _FAR_COLUMN_COST * vectors
    return min(tiles, key=lambda tile: tile.cost(rows, vectors) + extra * ceil_div(rows, tile.rows))


@lru_cache(maxsize=1024)
def with_best_rows(target: Target, columns: int, rows: int, vectors: int) -> RegisterTile:
    tallest = MOST_ROWS if columns == 1 else MOST_ROWS - 1
    heights = [
        each for each in range(1, tallest + 1) if most_columns(target, each, each <= 4 or vectors == 3) >= columns
    ]
    return min([RegisterTile(height, columns) for height in heights], key=lambda tile: tile.cost(rows, vectors))


class Accumulators:
    def __init__(self, k: Builder, rows: int, columns: int, dtype: Scalar, lanes: int) -> None:
        self._k = k
        zero = k.value(0, dtype, lanes)  # sums that all started as this one value would change registers at every step
        self._registers: list[list[Variable]] = [[k.variable(zero) for _ in range(columns)] for _ in range(rows)]

    @property
    def values(self) -> list[list[Value]]:
        return [[register.value for register in row] for row in self._registers]

    def set(self, values: Sequence[Sequence[Value]]) -> None:
        for registers, row in zip(self._registers, values, strict=True):
            for register, value in zip(registers, row, strict=True):
                register.value = value

    def step(self, rows: Iterator[Value], columns: Sequence[Value]) -> None:
        """A row is loaded only when its turn comes, and broadcast if it is a scalar."""
        k = self._k
        add_products = dot_pairs if columns[0].dtype == PAIR else k.multiply_add
        for row, registers in zip(rows, self._registers, strict=True):
            value = k.value(row, columns[0].dtype, columns[0].lanes)
            for register, column in zip(registers, columns, strict=True):
                register.value = k.in_own_register(add_products(value, column, register.value))
            k.keep_order()  # and so few registers are live that none has to move

    def add_from(self, places: Sequence[Pointer]) -> None:
        """Adds earlier sums, which lie side by side at a place for each row."""
        for place, registers in zip(places, self._registers, strict=True):
            for number, register in enumerate(registers):
                register.value += self._k.load(place.at(number * register.lanes), register.lanes)

    def store(self, places: Sequence[Pointer]) -> None:
        for place, registers in zip(places, self._registers, strict=True):
            for number, register in enumerate(registers):
                self._k.store(place.at(number * register.lanes), register.value)


class TableWalk(NamedTuple):
    """For so many steps x moves to each offset in a table, and the other operand by a constant stride.

    In an interleaved walk, the stride leads from the weights of an even channel to those of the next.
    """

    table: Pointer
    steps: Value
    stride: Value
    lookahead: Lookahead


class MicroKernel(NamedTuple):
    """A kernel's schedule holds one of these, whose methods emit the loops over register tiles and their steps."""

    dtype: DType
    """The sums have this type."""
    operands: DType
    """The rows and the columns have this type. If it is `PAIR`, each step adds two terms."""
    lanes: int
    along_filters: bool
    """Whether lanes are filters. Otherwise they are pixels."""
    rows: int
    widths: tuple[int, ...]
    """A register tile may have any of these numbers of columns, which descend."""
    interleaves: bool = False
    """Whether each step takes two float32 channels. The walk's table has then been through `interleave_table`."""

    def outer_product(
        self, k: Builder, rows: Sequence[Pointer], first: Pointer, width: int, walk: TableWalk
    ) -> Accumulators:
        """Rows are scalars, and columns are the vectors from `first` on. Where lanes are filters, the rows are x."""
        if self.interleaves:
            assert width == 1
            return self._interleaved(k, rows, first, walk)
        sums = Accumulators(k, len(rows), width, self.dtype, self.lanes)
        rows = [Pointer(k.opaque(row.address), row.dtype) for row in rows]
        entry = k.variable(walk.table.address)
        moved = k.variable(first.address if self.along_filters else k.value(0))
        stride = walk.stride.held()
        for steps, prefetch in walk.lookahead.stretches(walk.steps):
            with _until(k, entry, walk.table.at(steps).address, 8) as place:
                looked_up = Pointer(place, "int64")[0]
                if self.along_filters:
                    offset, column = looked_up, Pointer(moved.value, first.dtype)
                else:
                    offset, column = moved.value, first + looked_up
                prefetch()
                vectors = [k.load(column.at(number * self.lanes), self.lanes) for number in range(width)]
                sums.step((k.load(row + offset) for row in rows), vectors)
                moved.value = k.opaque(moved.value + stride)
        return sums

    def _interleaved(self, k: Builder, rows: Sequence[Pointer], first: Pointer, walk: TableWalk) -> Accumulators:
        """One vector of filters would take a load for each multiply-add. Two channels are one load for two.

        The two vectors of weights are interleaved, so that each filter has a lane for the even channels and one for the
        odd. Those are added at the end. No lane leaves its quartet, which keeps the shuffles cheap.
        """
        lanes, quartets = self.lanes, range(0, self.lanes, 4)
        halves = Accumulators(k, len(rows), 2, self.dtype, lanes)
        rows = [Pointer(k.opaque(row.address), "float64") for row in rows]
        entry, partner = k.variable(walk.table.address), Pointer(k.opaque((first + walk.stride).address), first.dtype)
        for steps, prefetch in walk.lookahead.stretches(walk.steps >> 1):
            with _until(k, entry, walk.table.at(2 * steps).address, 16) as place:
                offset, term = Pointer(place, "int64")[0], Pointer(place, "int64")[1]
                prefetch()
                weights = [k.load(each + term, lanes) for each in (first, partner)]
                columns = [
                    k.shuffle(weights, [at + half + n // 2 + n % 2 * lanes for at in quartets for n in range(4)])
                    for half in (0, 2)
                ]
                doubles = (k.value(k.load(row + offset), "float64", lanes // 2).bits_as(self.dtype) for row in rows)
                halves.step(doubles, columns)
        sums = Accumulators(k, len(rows), 1, self.dtype, lanes)
        evens = [at + n % 2 * 2 + n // 2 * lanes for at in quartets for n in range(4)]
        sums.set([[k.shuffle(row, evens) + k.shuffle(row, [lane + 1 for lane in evens])] for row in halves.values])
        return sums

    def each_width(self, k: Builder, remaining: Value) -> Iterator[int]:
        """Yields each width in a branch of its own. The narrowest that covers so many lanes runs, or the widest."""
        widest, *others = self.widths
        if not others:
            yield widest
            return
        with k.either(remaining > others[0] * self.lanes, likely=True) as (wide, narrower):
            with wide:
                yield widest
            with narrower:
                yield from self._replace(widths=tuple(others)).each_width(k, remaining)


def dot_products(
    k: Builder,
    micro: MicroKernel,
    rows: Sequence[Pointer],
    columns: Sequence[Pointer],
    count: Value,
    lookahead: Lookahead,
) -> Accumulators:
    """Rows and columns are both runs of `count` elements. The lanes of each sum have yet to be added."""
    dtype, itemsize, lanes = micro.operands, rows[0].itemsize, micro.lanes
    sums = Accumulators(k, len(rows), len(columns), micro.dtype, lanes)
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
    """Yields the numbers of each register tile's rows. The last tile repeats its last row, which does no harm."""
    last = (count - 1).held()
    with k.loop(count, step=height) as (first,):
        yield [first, *[k.minimum(first + row, last) for row in range(1, height)]]


@contextmanager
def columns_of(k: Builder, count: Value, most: int, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Cuts a run into register tiles of near equal width. Yields the first element of each, and how many it has."""
    vectors = (count + lanes - 1) >> (lanes.bit_length() - 1)
    tiles = quotient(vectors + most - 1, k.value(most))
    narrow = quotient(vectors, tiles)
    first = k.variable(0)
    with k.loop(tiles) as (tile,):
        width = (narrow + k.select(tile < vectors - narrow * tiles, 1, 0)) * lanes
        yield first.value, k.minimum(width, count - first.value)
        first.value += width
