"""A grid of tiles over a problem's dimensions, and how threads walk it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple

from slidewin._core import Loop, ceil_div, maximum, minimum, opaque
from slidewin._cpu.jit import Builder, Frame, Int, Value, quotient, tree_reduce
from slidewin._cpu.loops.balance import tasks_for_threads

PLANES, DEPTH, ROWS, COLUMNS, INNER = range(-5, 0)
"""These are the last five dimensions of a grid. All before them are outer loops, as PLANES is."""

_CYCLES_PER_TASK = 12_000
"""A task takes this long, so that claiming it costs little, unless many threads need more tasks than that."""
_MOST_TASKS = 4096
SEARCHED_FROM = 1 << 22
"""From so many outputs on, a search for these very sizes takes a small part of the first call."""


class Dim(NamedTuple, Generic[Int]):
    """One dimension of a grid has `extent` elements, in so many `tiles` of `size`. The last may be smaller."""

    tiles: Int
    size: Int
    extent: Int
    advances: tuple[Int, ...]
    """Each array has so many bytes from tile to tile."""
    strides: tuple[Int, ...]
    """Each array has so many bytes from element to element."""

    @staticmethod
    def cut(loop: Loop, size: int = 1) -> Dim[int]:
        advances = tuple([size * stride for stride in loop.strides])
        return Dim(ceil_div(loop.extent, size), size, loop.extent, advances, loop.strides)


class Grid(NamedTuple, Generic[Int]):
    tasks: Int
    tiles: Int
    dims: tuple[Dim[Int], ...]

    @staticmethod
    def of(dims: Sequence[Dim[int]], cycles: float, threads: int) -> Grid[int]:
        """The tasks depend on the threads. A kernel whose sums run from tile to tile must set its own."""
        tiles = math.prod([dim.tiles for dim in dims])
        worthwhile = minimum(_MOST_TASKS, math.trunc(cycles / _CYCLES_PER_TASK))
        return Grid(
            maximum(1, minimum(tiles, maximum(worthwhile, tasks_for_threads(threads, cycles)))), tiles, tuple(dims)
        )


@opaque
def rounded_for_search(size: int) -> int:
    """Returns the next number that is 5 or 7 times a power of two, or `size` itself if it is at most 8.

    A search for the best tile takes far longer than a replay, so one search serves all sizes that round alike.
    """
    if size <= 8:
        return size
    step = 1 << (size - 1).bit_length() - 3
    return 5 * step if size <= 5 * step else 7 * step if size <= 7 * step else 10 * step


class Place:
    """A place names a tile by its index along each dimension."""

    def __init__(self, k: Builder, dims: Sequence[Dim[Value]], indices: Sequence[Value]) -> None:
        self.k, self.dims, self.indices = k, dims, indices

    def origin(self, dim: int) -> Value:
        return self.indices[dim] * self.dims[dim].size

    def size(self, dim: int) -> Value:
        return self.k.minimum(self.dims[dim].size, self.dims[dim].extent - self.origin(dim))

    def offset(self, array: int) -> Value:
        """Returns the bytes from the start of an array to the tile's corner."""
        return tree_reduce(
            Value.__add__, [index * dim.advances[array] for index, dim in zip(self.indices, self.dims, strict=True)]
        )

    def following(self, order: Sequence[int]) -> Place:
        indices = list(self.indices)
        carry = self.k.value(1)
        for dim in reversed(order):
            moved = indices[dim] + carry
            wraps = moved.equals(self.dims[dim].tiles)
            indices[dim], carry = self.k.select(wraps, 0, moved), wraps.to("int64")
        return Place(self.k, self.dims, indices)


class Tile(Place):
    """The tile that a thread is working on also knows its task, and the `upcoming` tile, for prefetching."""

    def __init__(self, place: Place, upcoming: Place, task: Value, left: Value) -> None:
        super().__init__(place.k, place.dims, place.indices)
        self.upcoming, self.task = upcoming, task
        self.is_last_of_task = left.equals(1)


@contextmanager
def each_tile(k: Builder, frame: Frame, grid: Grid[Value], order: Sequence[int] = ()) -> Iterator[Tile]:
    """Loops over this thread's tiles, with the dimensions nested in `order`.

    A task is a range of tiles.
    """
    order = order or range(len(grid.dims))
    with frame.tasks() as task:
        first, end = (quotient(number * grid.tiles, grid.tasks) for number in (task, task + 1))
        indices, rest = {}, first
        for dim in reversed(order):
            above = quotient(rest, grid.dims[dim].tiles)
            indices[dim], rest = k.variable(rest - above * grid.dims[dim].tiles), above
        with k.loop(end - first) as (done,):
            place = Place(k, grid.dims, [indices[dim].value for dim in sorted(indices)])
            upcoming = place.following(order)
            yield Tile(place, upcoming, task, end - first - done)
            for dim, index in indices.items():
                index.value = upcoming.indices[dim]
