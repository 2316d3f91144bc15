"""What moves, repeats or converts a network's elements: shuffles, pads, interpolation and casts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain

from slidewin._core import FLOATS, ITEMSIZE, Buffer, DType, Shape, arithmetic_type, views
from slidewin._graph.builder import NetworkBuilder, require
from slidewin._ops.formulas import equals, operand, where
from slidewin._ops.resample import Resample, Taps, transposed
from slidewin._ops.shuffle import Shuffle


def squeeze(builder: NetworkBuilder, x: Buffer, dims: Sequence[int]) -> Buffer:
    """Drops those of these axes that have one element."""
    return builder.reshape(x, tuple([size for dim, size in enumerate(x.shape) if size > 1 or dim not in dims]))


def expand(x: Buffer, shape: Shape) -> Buffer:
    """Broadcasts x to this shape."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    require(len(x.shape) <= len(shape) and all([own in (1, size) for own, size in pairs]))
    require(all([size > 0 for size in shape]), "a tensor is empty")
    return views.broadcast(x, shape)


def cast(builder: NetworkBuilder, x: Buffer, dtype: DType) -> Buffer:
    """A cast to a narrower float rounds, and no fusion skips that."""
    if x.dtype == dtype:
        return x
    require(dtype in FLOATS, "it casts to a mask")
    value, rounds = operand(0), x.dtype in FLOATS and ITEMSIZE[dtype] <= ITEMSIZE[x.dtype]
    if rounds and dtype == "bfloat16":  # rounding would carry a NaN's low bits into its sign
        value = where(equals(value, value), value, math.nan)
    return builder.pointwise(value, [x], dtype, rounds)


def shuffle(builder: NetworkBuilder, op: Shuffle, x: Buffer) -> Buffer:
    """As a reshape, a permutation and a reshape, it can fuse with its neighbours."""
    before, after = list(chain(*op.source)), list(chain(*op.target))
    split = builder.reshape(x, tuple([op.factors[number] for number in before]))
    return builder.reshape(views.permuted(split, [before.index(number) for number in after]), op.results()[0].shape)


def pad(builder: NetworkBuilder, x: Buffer, before: Shape, after: Shape, value: float) -> Buffer:
    """Pads with a constant, and crops where the padding is negative."""
    for dim, sides in enumerate(zip(before, after, strict=True)):
        start, rest = (max(0, -side) for side in sides)
        require(start + rest < x.shape[dim], "a tensor is empty")
        x = x.narrowed(dim, start, x.shape[dim] - start - rest)
    before, after = (tuple([max(0, side) for side in sides]) for sides in (before, after))
    return builder.pad(x, before, after, value) if any(before + after) else x


def resample(builder: NetworkBuilder, x: Buffer, tables: Sequence[Taps]) -> Buffer:
    """Resamples one axis after another. Only the last rounds a weighted sum to the dtype of x.

    The axes that shrink come first, and then the innermost, whose lanes may have to be gathered.
    """
    require(x.dtype in FLOATS, "it resamples a mask")
    shape, dtype, order = x.shape, x.dtype, views.order_of(x)
    tables = sorted(tables, key=lambda taps: (taps.outputs > shape[taps.dim], -order.index(taps.dim)))
    for taps in tables:
        result = dtype if taps is tables[-1] or taps.terms == 1 else arithmetic_type(dtype)
        (x,) = builder.apply(Resample(x.shape, x.dtype, views.order_of(x), taps, result), x)
    return x


def resample_gradient(builder: NetworkBuilder, dy: Buffer, shape: Shape, tables: Sequence[Taps]) -> Buffer:
    """Returns the gradient of an x of this shape, which was resampled by these tables."""
    backward = [transposed(taps, shape[taps.dim]) for taps in tables]
    require(all([dy.shape[taps.dim] == taps.outputs for taps in tables]))
    require(all(backward), "it skips elements, or repeats them very often")
    return resample(builder, dy, list(filter(None, backward)))
