"""Tiles of output pixels, and tables of offsets over them.

A tile is cut along one axis only: it is whole along those after that, and one pixel thick along those before. So the
pixels of a tile at the edge are the first ones of a full tile, and one table serves all tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, NamedTuple

from slidewin._core import Shape, ceil_div, round_up
from slidewin._cpu.jit import Builder, Int, Operand, Pointer, Value, quotient


class Tiling(NamedTuple, Generic[Int]):
    """Each field has an entry for each axis."""

    outputs: tuple[Int, ...]
    extents: tuple[Int, ...]
    counts: tuple[Int, ...]


def tiling_of(outputs: Shape, pixels: int, multiple: int, first_axis: int = 0) -> Tiling[int]:
    """Even tiles of about so many pixels, and if possible a `multiple`. They span no axis before `first_axis`."""
    extents, inside = [1] * len(outputs), 1
    for axis in reversed(range(first_axis, len(outputs))):
        count = ceil_div(outputs[axis], max(1, pixels // inside))
        if count == 1:
            extents[axis] = outputs[axis]
            inside *= outputs[axis]
            continue
        extents[axis] = _best_extent(outputs[axis], count, math.prod(outputs[:axis]), inside, multiple)
        break
    return Tiling(outputs, tuple(extents), tuple(map(ceil_div, outputs, extents)))


def _best_extent(outputs: int, count: int, outside: int, inside: int, multiple: int) -> int:
    """For about `count` tiles. Tiles that are no multiple waste work, and large ones leave threads idle at the end."""
    even, grain = ceil_div(outputs, count + count * outside % 2), multiple // math.gcd(multiple, inside)

    def cost(extent: int) -> float:
        whole, rest = divmod(outputs, extent)
        work = whole * round_up(extent * inside, multiple) + round_up(rest * inside, multiple)
        return outside * work + extent * inside / 2

    rounded = round_up(even, grain)
    return min([even, rounded] if rounded <= min(outputs, 3 * even) else [even], key=cost)


def pixel_step(extents: Shape, strides: Shape) -> int | None:
    """The one stride that leads through all pixels of a tile, if there is such."""
    loops = [(extent, stride) for extent, stride in zip(extents, strides, strict=True) if extent > 1]
    if all([outer == extent * inner for (_, outer), (extent, inner) in pairwise(loops)]):
        return loops[-1][1] if loops else 0
    return None


class Tile(NamedTuple):
    origins: list[Value]
    sizes: list[Value]

    @property
    def pixels(self) -> Value:
        return math.prod(self.sizes[1:], start=self.sizes[0])


def tile_at(k: Builder, tiling: Tiling[Value], number: Value) -> Tile:
    origins = [index * extent for index, extent in zip(digits(number, tiling.counts), tiling.extents, strict=True)]
    limits = zip(tiling.extents, tiling.outputs, origins, strict=True)
    return Tile(origins, [k.minimum(extent, outputs - origin) for extent, outputs, origin in limits])


def digits(number: Value, counts: Sequence[Value]) -> list[Value]:
    """The indices of a nest of loops on its turn of that number."""
    indices = []
    for count in reversed(counts[1:]):
        rest = quotient(number, count)
        indices.append(number - rest * count)
        number = rest
    return [number, *reversed(indices)]


def offset_of(indices: Sequence[Value], strides: Sequence[Operand]) -> Value:
    terms = [index * stride for index, stride in zip(indices, strides, strict=True)]
    return sum(terms[1:], start=terms[0])


def fill_pixel_table(k: Builder, table: Pointer, tiling: Tiling[Value], strides: Sequence[Value]) -> None:
    entry = k.variable(table.address)
    levels = [(extent, [stride]) for extent, stride in zip(tiling.extents, strides, strict=True)]
    with k.nest([k.value(0)], *levels) as (_, (offset,)):
        Pointer(entry.value, "int64")[0] = offset
        entry.value += 8
