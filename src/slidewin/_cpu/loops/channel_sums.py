"""Sums each channel over a tile of y, while the tile is in the cache of the thread that wrote it.

A global average of y then needs no pass over it, only one over these partial sums.
"""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core import ITEMSIZE, Buffer, DType, Form
from slidewin._cpu.jit import Builder, Pointer, Value, access

_VECTORS = 4
"""So many vectors are summed side by side, to hide the latency of an addition."""


def partial_sums_of(y: Buffer, compute: DType, tiles: int) -> Form | None:
    """Returns the form of the partial sums of a y of samples, channels and positions, with so many tiles to a sample.

    There are none unless y is channels-last, and has the type of the arithmetic.
    """
    if y.strides[1] != ITEMSIZE[y.dtype] or y.dtype != compute:
        return None
    return Form(y.dtype, (*y.shape[:2], tiles), order=(0, 2, 1))


def sum_channels(
    k: Builder, corner: Pointer, pixels: Sequence[tuple[Value, Value]], channels: Value, destination: Pointer
) -> None:
    """`pixels` are nested loops, each a count and a stride."""
    lanes = k.target.vector_bytes // corner.itemsize
    levels = [(count.held(), [stride.held()]) for count, stride in pixels]
    with k.loop(channels, step=_VECTORS * lanes) as (first,):
        counts = [k.clamp(channels - first - number * lanes, 0, lanes) for number in range(_VECTORS)]
        totals = [k.variable(0, corner.dtype, lanes) for _ in counts]
        with k.nest([corner.at(first)], *levels) as (_, (pixel,)):
            for number, (total, count) in enumerate(zip(totals, counts, strict=True)):
                total.value += access.load(k, pixel.at(number * lanes), lanes, count)
        for number, (total, count) in enumerate(zip(totals, counts, strict=True)):
            access.store(k, destination.at(first + number * lanes), total.value, count)
