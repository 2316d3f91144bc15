"""Convolutions, matrix products, pools and reductions in a network, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slidewin._core import FLOATS, Buffer, contiguous, views
from slidewin._graph.builder import NetworkBuilder, require
from slidewin._graph.shapes import squeeze
from slidewin._ops.arguments import MAX_AXES, MAX_RESULT
from slidewin._ops.conv import Conv, WeightGradient, conv
from slidewin._ops.formulas import operand
from slidewin._ops.pool import Pool, PoolGradient, adaptive_pool


def convolve(builder: NetworkBuilder, op: Conv, x: Buffer, *parameters: Buffer) -> Buffer:
    """A dense convolution gives channels-last, and so does any of a single pixel."""
    order = views.order_of(x)
    if not op.runs_depthwise or views.distinct_elements(x) == op.in_shape[op.channel_dim]:
        order = *[dim for dim in range(len(order)) if dim != op.channel_dim], op.channel_dim
    return builder.apply(replace(op, order=order, sizes_vary=builder.sizes_vary), x, *parameters)[0]


def conv_gradients(
    builder: NetworkBuilder, op: Conv, dy: Buffer, x: Buffer, weight: Buffer, wanted: Sequence[bool]
) -> tuple[Buffer | None, ...]:
    """Returns the gradients of x, the weight and the bias, with None for each that is not `wanted`."""
    (name,), (wants_x, wants_weight, wants_bias) = builder.names, wanted
    require((dy.dtype, dy.shape) == (op.dtype, op.out_shape))
    if op.runs_depthwise:
        dy = builder.with_lanes_of(x, dy)
    dx = dweight = dbias = None
    if wants_weight:
        builder.names = (f"{name} (weight)",)
        dweight = _weight_gradient(builder, op, dy, x)
    if wants_bias:
        builder.names = (f"{name} (bias)",)
        dbias = _total(builder, dy, [dim for dim in range(len(dy.shape)) if dim != op.channel_dim], keeps_dims=False)
    if wants_x:
        builder.names = (name,)
        dx = convolve(builder, op.adjoint(), dy, weight)
    return dx, dweight, dbias


def _weight_gradient(builder: NetworkBuilder, op: Conv, dy: Buffer, x: Buffer) -> Buffer:
    return builder.apply(WeightGradient(replace(op, has_bias=False, sizes_vary=builder.sizes_vary)), dy, x)[0]


def matrix_product(builder: NetworkBuilder, a: Buffer, b: Buffer, bias: Buffer | None = None) -> Buffer:
    """Returns `a @ b + bias`, computed as a convolution of one tap along the rows of `a`.

    If the terms of a sum lie in separate rows of both, as a batch's samples do, it is such a layer's weight gradient.
    """
    require(a.dtype == b.dtype and a.dtype in FLOATS and a.shape[1] == b.shape[0])
    shape = a.shape[0], b.shape[1]
    require(math.prod(shape) <= MAX_RESULT, "its result is too large")
    is_packed = b.number in builder.network.constants
    if not is_packed and (views.lane_dim(a), views.lane_dim(b)) == (0, 1) and min(a.shape) > 1:
        op = conv([b.layout(), contiguous(a.dtype, (*shape, 1)).layout()], channel_axis=-1)
        product = builder.reshape(_weight_gradient(builder, op, views.permuted(a, (1, 0)), b), shape)
    else:
        weight = b._replace(shape=(*b.shape[::-1], 1), strides=(*b.strides[::-1], b.strides[0]))
        product = convolve(builder, conv([a.layout(), weight.layout()], channel_axis=-1), a, weight)
    return product if bias is None else builder.pointwise(operand(0) + operand(1), [product, bias], a.dtype)


def pool(builder: NetworkBuilder, op: Pool, x: Buffer) -> Buffer:
    require(x.dtype in FLOATS, "it pools a mask")
    return builder.apply(replace(op, sizes_vary=builder.sizes_vary), x)[0]


def pool_gradient(builder: NetworkBuilder, op: Pool, dy: Buffer, x: Buffer) -> Buffer:
    """A maximum finds its winners again, in x."""
    require(dy.shape == op.out_shape)
    op, dy = replace(op.for_training(), sizes_vary=builder.sizes_vary), builder.with_lanes_of(x, dy)
    argmax = builder.apply(op, x)[1:] if op.argmax else ()
    return builder.apply(PoolGradient(op), dy, *argmax)[0]


def reduce(builder: NetworkBuilder, reduction: str, x: Buffer, dims: Sequence[int], keeps_dims: bool) -> Buffer:
    """A sum is a step of its own. Any other reduction is a pool whose one window is the whole of these axes.

    A pool has at most three axes, so the maximum or minimum over more takes several pools.
    """
    if reduction == "sum":
        return _total(builder, x, dims, keeps_dims)
    require(x.dtype in FLOATS, "it reduces a mask")
    require(1 <= len(dims) <= len(x.shape), "it reduces no axis")
    require(len(dims) <= MAX_AXES or reduction in ("max", "min"), "it reduces more than three axes")
    y, ordered = x, sorted(dims)
    while ordered:
        ordered, last = ordered[:-MAX_AXES], tuple(ordered[-MAX_AXES:])
        y = pool(builder, adaptive_pool([y.layout()], reduction, (1,) * len(last), last), y)
    return y if keeps_dims else squeeze(builder, y, dims)


def _total(builder: NetworkBuilder, x: Buffer, dims: Sequence[int], keeps_dims: bool) -> Buffer:
    require(x.dtype in FLOATS and x.shape, "it sums a mask or a number")
    (sums,) = builder.sums(operand(0), [x], dims, x.dtype)
    return sums if keeps_dims else squeeze(builder, sums, dims)
