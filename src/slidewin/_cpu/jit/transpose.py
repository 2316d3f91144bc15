"""Transposing matrices, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core import opaque
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import LINE
from slidewin._cpu.jit.values import BITS, Operand, Pointer, Value
from slidewin._runtime.machine import Target

MOST_SIDE = 16
"""A larger square would not fit the registers."""
_CHEAP_SHUFFLE_BITS = 128
"""Shuffles are cheapest within pieces of this size, or of whole ones."""


@opaque
def square_side(target: Target, itemsize: int, least_extent: int) -> int:
    """Returns the side of the squares for a matrix that has at least so many rows and columns."""
    return min(MOST_SIDE, target.vector_bytes // itemsize, 1 << least_extent.bit_length() - 1)


def transpose(
    k: Builder,
    source: tuple[Pointer, Operand],
    destination: tuple[Pointer, Operand],
    shape: tuple[Value, Value],
    side: int,
    upcoming: Pointer,
) -> None:
    """Copies a matrix of `shape` into its transpose. Each is a (start, pitch).

    The last square of each axis moves back to end on the edge. As many bytes are prefetched from `upcoming`.
    """
    cursor = k.variable(upcoming.address)
    rows, columns = (extent.held() for extent in shape)
    square_bytes = side * side * source[0].itemsize
    with k.loop(rows, step=side) as (top,), k.loop(columns, step=side) as (left,):
        top, left = k.minimum(top, rows - side), k.minimum(left, columns - side)
        vectors = []
        for row, place in enumerate(k.ladder((source[0] + top * source[1]).at(left), source[1], range(side))):
            vectors.append(k.load(place, side))
            if row * LINE < square_bytes:
                k.prefetch(Pointer(cursor.value, "uint8") + row * LINE)
        cursor.value += square_bytes
        places = k.ladder((destination[0] + left * destination[1]).at(top), destination[1], range(side))
        for place, vector in zip(places, transposed(k, vectors), strict=True):
            k.store(place, vector)


def transposed(k: Builder, rows: Sequence[Value]) -> list[Value]:
    """Returns a square's columns. Interleaving transposes each 128-bit square, and de-interleaving moves those."""
    side = len(rows)
    piece = min(side, _CHEAP_SHUFFLE_BITS // BITS[rows[0].dtype])
    half, pieces = piece // 2, side // piece
    groups = [list(rows[top : top + piece]) for top in range(0, side, piece)]
    lows = [start + lane + second for start in range(0, side, piece) for lane in range(half) for second in (0, side)]
    zips = lows, [lane + half for lane in lows]
    for _ in range(piece.bit_length() - 1):
        groups = [
            [k.shuffle([group[i], group[i + half]], picks) for i in range(half) for picks in zips] for group in groups
        ]
    evens = [start + lane for start in range(0, 2 * side, 2 * piece) for lane in range(piece)]
    unzips = evens, [lane + piece for lane in evens]
    for _ in range(pieces.bit_length() - 1):
        groups = [
            [k.shuffle(pair, picks) for pair in zip(groups[i], groups[i + 1], strict=True)]
            for picks in unzips
            for i in range(0, pieces, 2)
        ]
    return [row for group in groups for row in group]
