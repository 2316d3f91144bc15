"""Fetching the next tile while this one is computed.

The requests are spread between a block's rows. In bursts they would fill the line buffers and stall.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._core import Shape, ceil_div, opaque
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import LINE, Builder, Pointer

_MOST_REQUESTS = 32
_COARSE_REQUESTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, _MOST_REQUESTS)
"""The number is compiled in, so a stream of sizes rounds it up. A surplus asks for some lines twice."""
NO_REQUESTS = np.zeros(0, np.int32)


class Box(NamedTuple):
    """A tile covers this box of an array."""

    counts: Shape
    strides: Shape
    itemsize: int


class Prefetcher:
    """Each entry of each block makes `requests[i]` requests to the array at `bases[i]`, at offsets from `table`."""

    def __init__(self, k: Builder, bases: Sequence[Pointer], requests: Sequence[int], table: Pointer) -> None:
        self.k, self._dtype = k, table.dtype
        self._bases = [base for base, count in zip(bases, requests, strict=True) for _ in range(count)]
        self._cursor = k.variable(table.address)

    def between(self, rows: Iterator[Pointer], count: int) -> Iterator[Pointer]:
        """Gives the `count` rows of one entry, with its requests among them."""
        k, bases = self.k, self._bases
        offsets = Pointer(self._cursor.value, self._dtype)
        for number, row in enumerate(rows):
            for request in range(number * len(bases) // count, (number + 1) * len(bases) // count):
                k.prefetch(bases[request] + offsets[request].to("int64"))
            yield row
            k.keep_order()
        self._cursor.value = offsets.at(len(bases)).address


@opaque
def plan_requests(tile: Sequence[Box | None], entries: int, coarse: bool) -> tuple[Shape, NDArray[np.int32]]:
    """Returns the requests per entry for each array, and their table, for a tile of so many entries in all."""
    boxes = [counting(0) if box is None else _lines_of(box) for box in tile]
    requests = tuple(min(_MOST_REQUESTS, ceil_div(len(box), entries + entries // 8)) for box in boxes)
    if coarse:
        requests = tuple(_COARSE_REQUESTS[bisect_left(_COARSE_REQUESTS, count)] for count in requests)
    columns = [np.zeros((entries if any(requests) else 0, 0), np.int64)]
    for box, count in zip(boxes, requests, strict=True):
        if slots := count * entries:
            columns.append(box[counting(slots) * min(len(box), slots) // slots].reshape(entries, count))
    return requests, np.concatenate(columns, axis=1).astype(np.int32)


def _lines_of(box: Box) -> Integers:
    """Returns the offsets of the lines that cover a box."""
    run, starts = box.itemsize, np.zeros(1, np.int64)
    axes = [(count, stride) for count, stride in zip(box.counts, box.strides, strict=True) if count > 1]
    for count, stride in sorted(axes, key=lambda axis: abs(axis[1])):
        if 0 <= stride <= run + LINE and len(starts) == 1:
            run += (count - 1) * stride
        else:
            starts = np.add.outer(counting(count) * stride, starts).ravel()
    return np.add.outer(starts, counting(0, run, LINE)).ravel()
