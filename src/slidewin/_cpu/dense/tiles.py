"""Tiles of a box, such as the output's pixels or a kernel's tasks, and tables of offsets over them.

Pixels are cut along one axis only: a tile is whole along the axes after it, and one pixel thick along those before. So
the pixels of a tile at the edge are the first ones of a full tile, and one table serves all tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, NamedTuple

from slidewin._core import Shape, ceil_div, gcd, maximum, minimum, round_up, select
from slidewin._cpu.jit import Builder, Int, Operand, Pointer, Value, quotient
from slidewin._runtime.machine import FEW_THREADS


class TileSpace(NamedTuple, Generic[Int]):
    """A box of this `shape` is cut into `total` tiles of these `extents`, with `counts` of them along its axes."""

    shape: tuple[Int, ...]
    extents: tuple[Int, ...]
    counts: tuple[Int, ...]
    total: Int


def tile_space(shape: Shape, extents: Shape) -> TileSpace[int]:
    counts = tuple(map(ceil_div, shape, extents))
    return TileSpace(shape, extents, counts, math.prod(counts))


def balanced_multiple(repeats: int) -> int:
    """Returns what a number of tasks must be a multiple of, for a few threads to share so many repeats evenly."""
    return FEW_THREADS // gcd(FEW_THREADS, repeats)


def pixel_tiles(outputs: Shape, pixels: int, multiple: int, first_axis: int) -> TileSpace[int]:
    """Returns even tiles of about so many pixels, if possible a `multiple`, that span no axis before `first_axis`."""
    extents, inside = [1] * len(outputs), 1
    for axis in reversed(range(first_axis, len(outputs))):
        count = ceil_div(outputs[axis], maximum(1, pixels // inside))
        if count > 1:
            extents[axis] = _best_extent(outputs[axis], count, math.prod(outputs[:axis]), inside, multiple)
            break
        extents[axis] = outputs[axis]
        inside *= outputs[axis]
    return tile_space(outputs, tuple(extents))


def _best_extent(outputs: int, count: int, outside: int, inside: int, multiple: int) -> int:
    """Returns the extent for about `count` tiles along an axis that has so many pixels `outside` and `inside` it.

    The cost is the pixels that are computed, padded to a `multiple`, plus the half of a tile that a thread waits for at
    the end.
    """

    def cost(extent: int) -> float:
        whole, rest = divmod(outputs, extent)
        work = whole * round_up(extent * inside, multiple) + round_up(rest * inside, multiple)
        return outside * work + extent * inside / 2

    even = ceil_div(outputs, round_up(count, balanced_multiple(outside)))
    rounded = round_up(even, multiple // gcd(multiple, inside))
    return select((rounded <= minimum(outputs, 3 * even)) & (cost(rounded) < cost(even)), rounded, even)


def finer_tiles(tiles: TileSpace[int], pixels: int) -> TileSpace[int]:
    """Returns tiles of at most so many pixels, or the same ones if they are that small."""
    extents, room = [], pixels
    for extent in reversed(tiles.extents):
        extents.append(minimum(extent, maximum(1, room)))
        room //= extent
    return tile_space(tiles.shape, tuple(extents[::-1]))


def pixel_step(extents: Shape, strides: Shape) -> int | None:
    """Returns the one stride that leads through all pixels of a tile, if there is one."""
    loops = [(extent, stride) for extent, stride in zip(extents, strides, strict=True) if extent > 1]
    if all([outer == extent * inner for (_, outer), (extent, inner) in pairwise(loops)]):
        return loops[-1][1] if loops else 0
    return None


class TileBounds(NamedTuple):
    origins: list[Value]
    sizes: list[Value]

    @property
    def volume(self) -> Value:
        return math.prod(self.sizes[1:], start=self.sizes[0])


def tile_at(k: Builder, tiles: TileSpace[Value], number: Value) -> TileBounds:
    origins = [index * extent for index, extent in zip(digits(number, tiles.counts), tiles.extents, strict=True)]
    limits = zip(tiles.extents, tiles.shape, origins, strict=True)
    return TileBounds(origins, [k.minimum(extent, length - origin) for extent, length, origin in limits])


def digits(number: Value, counts: Sequence[Value]) -> list[Value]:
    """Returns the indices that a nest of loops with these counts has in the iteration of this number."""
    indices = []
    for count in reversed(counts[1:]):
        rest = quotient(number, count)
        indices.append(number - rest * count)
        number = rest
    return [number, *reversed(indices)]


def offset_of(indices: Sequence[Value], strides: Sequence[Operand]) -> Value:
    terms = [index * stride for index, stride in zip(indices, strides, strict=True)]
    return sum(terms[1:], start=terms[0])


def fill_pixel_table(k: Builder, table: Pointer, tiles: TileSpace[Value], strides: Sequence[Value]) -> None:
    """Writes the offset of each pixel of a full tile, in an array with these strides."""
    entry = k.variable(table.address)
    levels = [(extent, [stride]) for extent, stride in zip(tiles.extents, strides, strict=True)]
    with k.nest([k.value(0)], *levels) as (_, (offset,)):
        Pointer(entry.value, "int64")[0] = offset
        entry.value += 8
