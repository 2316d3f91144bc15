"""Norms and their gradients in a network, as sums and pointwise steps that fuse with their neighbours.

With n = (x - mean) * inverse deviation, and g = dy * weight, the gradient of x is

    (g - mean(g) - n mean(g n)) * inverse deviation

Statistics and parameters are broadcast against x.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slidewin._core import FLOATS, Buffer, DType, arithmetic_type, views
from slidewin._graph.builder import NetworkBuilder, require
from slidewin._graph.layers import pool
from slidewin._ops.formulas import Formula, Term, at_least, exp, log, multiply_add, operand, pair, sqrt
from slidewin._ops.layer_norm import LayerNorm
from slidewin._ops.pool import avg_pool


def _map(builder: NetworkBuilder, dtype: DType, formula: Callable[..., Formula], *arrays: Buffer) -> Buffer:
    """The formula is a function with a parameter for each array."""
    return builder.pointwise(formula(*map(operand, range(len(arrays)))), arrays, dtype)


def _sum(
    builder: NetworkBuilder, dtype: DType, dims: Sequence[int], formula: Callable[..., Formula], *arrays: Buffer
) -> list[Buffer]:
    return builder.sums(formula(*map(operand, range(len(arrays)))), arrays, dims, dtype)


_COUNT, _TOTAL, _SQUARES, _OLD, _MOMENTUM = map(operand, range(5))
"""These are the operands of the formulas of `Moments`."""
_MEAN = _TOTAL / _COUNT


class Moments:
    """The moments of x along some axes are summed in float64, which has room for the square of a narrower float."""

    def __init__(self, builder: NetworkBuilder, x: Buffer, dims: Sequence[int]) -> None:
        self._builder, self._count = builder, builder.number(math.prod([x.shape[dim] for dim in dims]), "float64")
        if x.dtype == "float64":  # then a second pass is needed, about the mean
            (self._total,) = _sum(builder, "float64", dims, lambda x: x, x)
            mean = self.mean("float64")
            (self._squares,) = _sum(builder, "float64", dims, lambda x, mean: (x - mean) * (x - mean), x, mean)
            self._variance = _SQUARES / _COUNT
        else:
            self._total, self._squares = _sum(builder, "float64", dims, lambda x: pair(x, x * x), x)
            self._variance = at_least(_SQUARES / _COUNT - _MEAN * _MEAN, 0)

    def mean(self, dtype: DType) -> Buffer:
        return self._builder.pointwise(_MEAN, [self._count, self._total], dtype)

    def inverse_deviation(self, eps: float, dtype: DType) -> Buffer:
        return self._evaluate(1 / sqrt(self._variance + eps), dtype)

    def running_mean(self, old: Buffer, momentum: float) -> Buffer:
        return self._moved_toward(_MEAN, old, momentum)

    def running_variance(self, old: Buffer, momentum: float) -> Buffer:
        return self._moved_toward(self._variance * (_COUNT / (_COUNT - 1)), old, momentum)

    def _moved_toward(self, new: Formula, old: Buffer, momentum: float) -> Buffer:
        formula = _OLD * (1 - _MOMENTUM) + new * _MOMENTUM
        return self._evaluate(formula, old.dtype, old, self._builder.number(momentum, "float64"))

    def _evaluate(self, formula: Formula, dtype: DType, *others: Buffer) -> Buffer:
        return self._builder.pointwise(formula, [self._count, self._total, self._squares, *others], dtype)


def inverse_deviation_of(builder: NetworkBuilder, variance: Buffer, eps: float, dtype: DType) -> Buffer:
    with builder.unnamed():
        return _map(builder, dtype, lambda variance: 1 / sqrt(variance + eps), variance)


def coefficients(
    builder: NetworkBuilder, inverse_deviation: Buffer, weight: Buffer | None, bias: Buffer | None
) -> tuple[Buffer, Buffer]:
    """Returns the scale and the shift that `normalised` takes."""
    dtype = arithmetic_type(inverse_deviation.dtype)
    scale = _map(builder, dtype, Formula.__mul__, inverse_deviation, weight or builder.number(1, dtype))
    return scale, bias or views.broadcast(builder.number(0, dtype), scale.shape)


def folded_coefficients(
    builder: NetworkBuilder,
    dtype: DType,
    statistics: Sequence[Buffer],
    weight: Buffer | None,
    bias: Buffer | None,
    eps: float,
) -> tuple[Buffer, Buffer]:
    """With a given mean and variance, a norm is a scale and a shift. If all are constants, so are these two."""

    def scale_of(variance: Formula, weight: Term = 1) -> Formula:
        return 1 / sqrt(variance + eps) * weight

    def shift_of(mean: Formula, scale: Formula, bias: Term = 0) -> Formula:
        return multiply_add(-mean, scale, bias)

    mean, variance = statistics
    with builder.unnamed():
        scale = _map(builder, dtype, scale_of, variance, *filter(None, [weight]))
        return scale, _map(builder, dtype, shift_of, mean, scale, *filter(None, [bias]))


def normalised(builder: NetworkBuilder, x: Buffer, mean: Buffer | None, scale: Buffer, shift: Buffer) -> Buffer:
    """There is no mean if it has been folded into the shift."""
    if mean is None:
        return _map(builder, x.dtype, multiply_add, x, scale, shift)
    return _map(builder, x.dtype, lambda x, mean, *affine: multiply_add(x - mean, *affine), x, mean, scale, shift)


def layer_norm(
    builder: NetworkBuilder, x: Buffer, axes: int, weight: Buffer | None, bias: Buffer | None, eps: float
) -> Buffer:
    """Normalises over so many of the last axes."""
    rows = builder.reshape(x, (*x.shape[:-axes], math.prod(x.shape[-axes:])))
    affine = list(filter(None, [weight, bias]))
    require(rows.shape[-1] > 1 and x.dtype in FLOATS, "it normalises single elements")
    order = views.order_with_innermost(rows, len(rows.shape) - 1)
    op = LayerNorm(rows.shape, x.dtype, order, eps, arithmetic_type(x.dtype) if affine else x.dtype)
    y = builder.reshape(builder.apply(op, rows)[0], x.shape)
    formula = multiply_add if weight and bias else Formula.__mul__ if weight else Formula.__add__
    return _map(builder, x.dtype, formula, y, *affine) if affine else y


def local_response_norm(
    builder: NetworkBuilder, x: Buffer, size: int, alpha: float, beta: float, bias: float
) -> Buffer:
    """Divides x by (bias + alpha * mean)^beta, for the mean square of so many neighbouring channels."""
    squares = _map(builder, arithmetic_type(x.dtype), lambda x: x * x, x)
    means = pool(builder, avg_pool([squares.layout()], True, None, (size,), 1, "same", 1, False, (1,)), squares)
    return _map(builder, x.dtype, lambda x, mean: x * exp(log(mean * alpha + bias) * -beta), x, means)


class SavedNorm(NamedTuple):
    """This is what a norm's gradient needs of its forward pass."""

    x: Buffer
    mean: Buffer
    inverse_deviation: Buffer
    weight: Buffer | None
    dims: Sequence[int]
    """The statistics were taken along these axes."""

    @property
    def terms(self) -> int:
        return math.prod([self.x.shape[dim] for dim in self.dims])


def batch_norm_gradients(builder: NetworkBuilder, norm: SavedNorm, dy: Buffer, training: bool) -> tuple[Buffer, ...]:
    """Returns the gradients of x, the weight and the bias. The weight is constant, and stays out of the sums."""
    x, mean, inverse_deviation, weight, dims = norm
    wide, names = arithmetic_type(x.dtype), builder.names
    dy, count = builder.with_lanes_of(x, dy), builder.number(norm.terms, wide)
    dbias, products = _sum(builder, wide, dims, lambda dy, x, mean: pair(dy, dy * (x - mean)), dy, x, mean)
    dweight = _map(builder, wide, Formula.__mul__, products, inverse_deviation)
    scale, _ = coefficients(builder, inverse_deviation, weight, None)
    slope = _map(builder, wide, _slope, dweight, inverse_deviation, count, scale)
    offset = _map(builder, wide, lambda dbias, count, scale: -dbias / count * scale, dbias, count, scale)
    builder.names = names
    if not training:  # the statistics were constants
        return _map(builder, x.dtype, Formula.__mul__, dy, scale), dweight, dbias
    return _map(builder, x.dtype, _batch_norm_dx, dy, x, mean, scale, slope, offset), dweight, dbias


def _slope(dweight: Formula, inverse_deviation: Formula, count: Formula, scale: Formula) -> Formula:
    return -dweight * inverse_deviation / count * scale


def _batch_norm_dx(dy: Formula, x: Formula, mean: Formula, scale: Formula, slope: Formula, offset: Formula) -> Formula:
    return multiply_add(dy, scale, multiply_add(x - mean, slope, offset))


def layer_norm_gradients(builder: NetworkBuilder, norm: SavedNorm, dy: Buffer) -> tuple[Buffer, ...]:
    """Returns the gradients of x, the weight and the bias."""
    wide, names, leading = arithmetic_type(dy.dtype), builder.names, range(len(dy.shape) - len(norm.dims))
    arrays = [builder.with_lanes_of(norm.x, dy), *norm[:3], norm.weight or builder.number(1, wide)]
    upstream, x, mean, inverse_deviation, weight, mean_of_g, mean_of_gn = map(operand, range(7))
    n, g = (x - mean) * inverse_deviation, upstream * weight
    dbias, dweight = builder.sums(pair(upstream, upstream * n), arrays[:-1], leading, wide)
    count, totals = builder.number(norm.terms, wide), builder.sums(pair(g, g * n), arrays, norm.dims, wide)
    means = [_map(builder, wide, Formula.__truediv__, total, count) for total in totals]
    builder.names = names
    dx = builder.pointwise((g - mean_of_g - n * mean_of_gn) * inverse_deviation, arrays + means, norm.x.dtype)
    return dx, dweight, dbias
