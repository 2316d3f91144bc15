"""In a channel or pixel shuffle, a block of the result is the same shuffle of a smaller array.

Factor number d lies on axis d both before and after a shuffle, so blocks divide it. The other factors, which are the
groups and the rows and columns of a square of pixels, stay whole in every block.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import dask.array as da
from dask.base import tokenize

from slidewin._arrays.chunked.blocks import Block, Stretch, run
from slidewin._arrays.chunked.graphs import Division, array_of, edges_in_units
from slidewin._arrays.ndarrays import Array, Returned
from slidewin._core import Axis, Shape
from slidewin._ops.shuffle import Shuffle


def shuffle(function: str, op: Shuffle, x: da.Array) -> da.Array:
    divisions = []
    for dim, sizes in enumerate(x.chunks):
        outer, inner = _around(op, op.source[dim], dim)
        edges = edges_in_units(sizes, outer * inner)
        unit = math.prod(_around(op, op.target[dim], dim))
        divisions.append(Division(edges, unit, partial(_stretch, outer, edges[-1], inner)))
    return array_of(f"{function}-{tokenize(x, repr(op))}", partial(_shuffle_block, op), x, divisions, x.dtype)


def _around(op: Shuffle, axis: Shape, factor: int) -> tuple[int, int]:
    """Returns the products of the axis's factors that are more significant than `factor`, and that are less so."""
    sizes, place = [op.factors[number] for number in axis], axis.index(factor)
    return math.prod(sizes[:place]), math.prod(sizes[place + 1 :])


def _stretch(outer: int, factor: int, inner: int, first: int, stop: int) -> Stretch:
    """Of an axis that is `outer` equal parts, such as groups of channels, a block reads the same range in each."""
    share, part = Axis(stop - first, stop - first), factor * inner
    if share.length == factor:
        return Stretch(share, [range(outer * part)])  # in one piece, so that a chunk is read where it lies
    starts = range(0, outer * part, part)
    return Stretch(share, [range(start + first * inner, start + stop * inner) for start in starts])


def _shuffle_block(op: Shuffle, block: Block, x: Array) -> Returned:
    shares = [stretch.axis.length for stretch in block]
    return run(replace(op, factors=(*shares, *op.factors[x.ndim :])), x)
