"""Two kinds of task make a block of a result: one cuts pieces from a chunk, and one joins and uses the pieces."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from slidewin._arrays import ndarrays
from slidewin._arrays.ndarrays import Array
from slidewin._arrays.operands import BrokenOperandError
from slidewin._core import Axis, axis_order
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter
from slidewin._ops.norm import Norm
from slidewin._ops.pool import Pool
from slidewin._ops.shuffle import Shuffle
from slidewin._ops.statistics import Statistic
from slidewin._ops.unpool import Unpool
from slidewin._runtime.threads import single_threaded

NumPyDType = np.dtype[np.generic]


class Stretch(NamedTuple):
    """Along one dimension, a block is given by sliding `axis` over these `reads` of the input, end to end."""

    axis: Axis
    reads: Sequence[range]


Block = Sequence[Stretch]


class Overlap(NamedTuple):
    """Along one dimension, the parts `sources` of a chunk of this `size` are the parts `targets` of a block's input."""

    size: int
    sources: list[slice]
    targets: list[slice]


Overlaps = dict[int, Overlap]
"""A stretch has an overlap with each chunk that it reads, under that chunk's number."""


def overlaps_of(stretch: Stretch, edges: Sequence[int]) -> Overlaps:
    overlaps: Overlaps = {}
    filled = 0
    for read in stretch.reads:
        for chunk in range(bisect_right(edges, read.start) - 1, bisect_left(edges, read.stop)):
            low, high = edges[chunk], edges[chunk + 1]
            start, stop = max(read.start, low), min(read.stop, high)
            if start < stop:
                overlap = overlaps.setdefault(chunk, Overlap(high - low, [], []))
                overlap.sources.append(slice(start - low, stop - low))
                overlap.targets.append(slice(filled, filled + stop - start))
                filled += stop - start
    return overlaps


def native(dtype: NumPyDType) -> NumPyDType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def cut(operand: str, dtype: NumPyDType, overlaps: Sequence[Overlap], chunk: object) -> list[Array]:
    """Dask takes an array's shape and dtype on trust, so they are checked here."""
    array = chunk if isinstance(chunk, np.ndarray) else ndarrays.as_array(operand, chunk)
    shape = tuple(each.size for each in overlaps)
    if (array.shape, native(array.dtype)) != (shape, dtype):
        raise BrokenOperandError(
            f"a chunk of {operand} gave shape {array.shape} and dtype {array.dtype}, "
            f"where its Dask array declares {shape} and {dtype}"
        )
    pieces = [ndarrays.as_array(operand, array[source]) for source in product(*(each.sources for each in overlaps))]
    # A small piece is copied, since a view would keep its whole chunk alive.
    return [piece.copy("K") if 2 * piece.size <= array.size else piece for piece in pieces]


def on_joined(
    function: Callable[..., object],
    dtype: NumPyDType,
    block: Block,
    overlaps: Sequence[Overlaps],
    *arguments: list[Array] | Array,
) -> object:
    """The `arguments` are what `cut` gave for each chunk, and then the parameters."""
    chunks = list(product(*([each.targets for each in along.values()] for along in overlaps)))
    pieces, parameters = list(chain(*arguments[: len(chunks)])), arguments[len(chunks) :]
    if len(pieces) == 1:
        return function(block, pieces[0], *parameters)
    shape = [sum(map(len, stretch.reads)) for stretch in block]
    joined = np.empty_like(max(pieces, key=np.size), shape=shape) if pieces else np.empty(shape, dtype)
    targets = (target for chunk in chunks for target in product(*chunk))
    for piece, target in zip(pieces, targets, strict=True):
        joined[target] = piece
    return function(block, joined, *parameters)


def run(
    op: Pool | Conv | Statistic | Bordered | Unpool | Norm | Shuffle | Filter, x: Array, *others: Array
) -> ndarrays.Returned:
    """The scheduler runs a task on every core, and accounts for memory. So this takes one thread, and keeps none.

    The result is laid out as x is, except that a filter's keeps the order that the filter names.
    """
    order = axis_order(x.shape, x.strides)
    if isinstance(op, Bordered):
        op = replace(op, inner=replace(op.inner, order=order))
    elif not isinstance(op, Filter):
        op = replace(op, order=order)
    with single_threaded():
        results = ndarrays.run(op, x, *others, reuses_memory=False)
    return results[0] if len(results) == 1 else tuple(results)
