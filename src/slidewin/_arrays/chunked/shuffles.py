"""In a channel or pixel shuffle, a block of the result is the same shuffle of a smaller array.

Factor number d lies on axis d both before and after a shuffle, so blocks divide it. The other factors, which are the
groups and the rows and columns of a square of pixels, stay whole in every block.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise

import dask.array as da
from dask.base import tokenize

from slidewin._arrays.chunked.blocks import Reads, Work, edges_of, graph_of, in_units, run
from slidewin._arrays.chunked.graphs import array_of
from slidewin._core import Shape
from slidewin._ops.shuffle import Shuffle


def shuffle(function: str, op: Shuffle, x: da.Array) -> da.Array:
    reads, shares, chunks = [], [], []
    for dim, sizes in enumerate(x.chunks):
        outer, inner = _around(op, op.source[dim], dim)
        shares.append(in_units(sizes, outer * inner))
        reads.append(_reads(shares[dim], outer, inner))
        chunks.append(tuple(share * math.prod(_around(op, op.target[dim], dim)) for share in shares[dim]))

    def work(index: Shape) -> Work:
        factors = *(shares[dim][at] for dim, at in enumerate(index)), *op.factors[len(index) :]
        return (partial(run, replace(op, factors=factors)),)

    name = f"{function}-{tokenize(x, repr(op))}"
    return array_of(graph_of(name, x, reads, work), name, tuple(chunks), x.dtype)


def _around(op: Shuffle, axis: Shape, factor: int) -> tuple[int, int]:
    """Returns the products of the axis's factors that are more significant than `factor`, and that are less so."""
    sizes, place = [op.factors[number] for number in axis], axis.index(factor)
    return math.prod(sizes[:place]), math.prod(sizes[place + 1 :])


def _reads(shares: Shape, outer: int, inner: int) -> Reads:
    """Of an axis that is `outer` equal parts, such as groups of channels, a block reads the same range in each."""
    part = sum(shares) * inner
    if len(shares) == 1:
        return [[range(outer * part)]]  # in one piece, so that a chunk is read where it lies
    return [
        [range(number * part + start * inner, number * part + stop * inner) for number in range(outer)]
        for start, stop in pairwise(edges_of(shares))
    ]
