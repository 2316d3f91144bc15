"""Whether Winograd's method pays, and with which size of tile. Costs are in multiply-adds of vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from slidewin._core import ITEMSIZE, Buffer, arithmetic_type, ceil_div
from slidewin._cpu.dense.pairs import multiplies_in_pairs
from slidewin._cpu.dense.winograd.tiles import TRANSFORM_COST, products_of
from slidewin._cpu.dense.winograd.transforms import ARITHMETIC
from slidewin._cpu.jit import Target
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import TAPS, TILE_SIZES

Use = Literal["frozen", "changing", "gradient"]
"""The weights are transformed once, or in each call, or it is their gradient that is transformed back."""

_SUM_COST = 10
"""This is what it costs to start and to store a vector of sums."""
_WEIGHT_BYTE_COST = 0.25
"""A network's weights come from memory. Both were measured on Zen 4."""
_REWRITING_COST = {"frozen": 0, "changing": 28, "gradient": 50}
"""This is for each vector of transformed weights that a call writes."""
_LEAST_GROUP = 32
"""With fewer channels in a group, each product is too short for the task that it takes."""
_INTERLEAVED_SHARE = 0.75
"""Plain sums for one vector of filters take two channels a step, which the method's short products cannot."""
_MOST_COST = 0.85
"""The method is used if it costs at most this share of the plain convolution."""
_TYPICAL_IMAGE = 1, 28, 28
"""Where sizes vary, these samples, height and width stand for them all, so that the weights are packed only once."""
_MANY_WEIGHTS = 256 * 256
"""From so many channels times filters on, the true size decides all the same: larger tiles would take much memory."""


def best_tile_size(target: Target, op: Conv, images: Sequence[Buffer], use: Use) -> int | None:
    """Returns the cheapest size of tile, or None if plain sums are better. `images` are the source and the result."""
    axes, itemsize = op.window.axes, ITEMSIZE[ARITHMETIC]
    if op.is_plain_sum or arithmetic_type(op.dtype) != ARITHMETIC or op.window.dims != (2, 3):
        return None
    if any([(axis.size, axis.stride, axis.dilation) != (TAPS, 1, 1) for axis in axes]):
        return None
    if op.groups > 1 and (op.channels < _LEAST_GROUP or op.transposed or use == "gradient"):
        return None
    if any([(each.dtype, each.strides[1]) != (op.dtype, ITEMSIZE[op.dtype]) for each in images]):
        return None
    filters, channels = (op.channels, op.filters) if op.transposed else (op.filters, op.channels)
    lanes = target.vector_bytes // itemsize
    columns, fetching = ceil_div(filters, lanes), filters * channels * itemsize * _WEIGHT_BYTE_COST
    per_point = columns * (channels + _SUM_COST) + (columns + channels / lanes) * TRANSFORM_COST
    per_product = fetching + columns * channels * _REWRITING_COST[use]

    def cost(size: int, samples: int, *lengths: int) -> float:
        tiles = samples * math.prod([ceil_div(length, size) for length in lengths])
        return products_of(size) * (tiles * per_point + per_product)

    true = images[1].shape[0], *images[1].shape[2:]
    image = _TYPICAL_IMAGE if op.sizes_vary and use == "frozen" else true
    plain = TAPS * TAPS * max(math.prod(image) * columns * channels, fetching)
    if multiplies_in_pairs(target, op.dtype) and (true[0] if use == "gradient" else channels) % 2 == 0:
        plain /= 2
    elif columns == 1:
        plain *= _INTERLEAVED_SHARE
    if min([cost(size, *image) for size in TILE_SIZES]) >= _MOST_COST * plain:
        return None
    return min(TILE_SIZES, key=lambda size: cost(size, *(true if filters * channels >= _MANY_WEIGHTS else image)))
