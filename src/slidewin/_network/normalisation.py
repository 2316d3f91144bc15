"""Norms whose statistics are kept, and their gradients, as sums and pointwise steps that fuse with their neighbours.

With n = (x - mean) * inverse deviation, and g = dy * weight, the gradient of x is

    (g - mean(g) - n mean(g n)) * inverse deviation

Statistics and parameters have as many axes as x, and are broadcast against it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core.dtypes import DType, arithmetic_type
from slidewin._core.program import Buffer
from slidewin._network.builder import NetworkBuilder
from slidewin._ops.formulas import Formula, at_least, multiply_add, operand, pair, sqrt

A, B, C, D, E, F, G = map(operand, range(7))
"""A formula's operands, in the order of the list that goes with it."""
_COUNT, _TOTAL, _SQUARES, _OLD, _MOMENTUM = map(operand, range(5))
"""The operands of the formulas of `Moments`."""
_MEAN = _TOTAL / _COUNT


class Moments:
    """Of x along some axes. They are summed in float64, which has room for the square of a narrower float."""

    def __init__(self, builder: NetworkBuilder, x: Buffer, dims: Sequence[int]) -> None:
        self._builder, self._count = builder, builder.number(math.prod([x.shape[dim] for dim in dims]), "float64")
        if x.dtype == "float64":  # then a second pass is needed, about the mean
            (self._total,) = builder.sums(A, [x], dims, "float64")
            (self._squares,) = builder.sums((A - B) * (A - B), [x, self.mean("float64")], dims, "float64")
            self._variance = _SQUARES / _COUNT
        else:
            self._total, self._squares = builder.sums(pair(A, A * A), [x], dims, "float64")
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


def coefficients(
    builder: NetworkBuilder, inverse_deviation: Buffer, weight: Buffer | None, bias: Buffer | None
) -> tuple[Buffer, Buffer]:
    """The scale and the shift that `normalised` takes."""
    dtype = arithmetic_type(inverse_deviation.dtype)
    one, zero = builder.number(1, dtype), builder.number(0, dtype)
    scale = builder.pointwise(A * B, [inverse_deviation, weight or one], dtype)
    return scale, bias or zero._replace(shape=scale.shape, strides=(0,) * len(scale.shape))


def normalised(builder: NetworkBuilder, x: Buffer, mean: Buffer, scale: Buffer, shift: Buffer) -> Buffer:
    return builder.pointwise(multiply_add(A - B, C, D), [x, mean, scale, shift], x.dtype)


class SavedNorm(NamedTuple):
    """What a norm's gradient needs of its forward pass."""

    x: Buffer
    mean: Buffer
    inverse_deviation: Buffer
    weight: Buffer | None
    dims: Sequence[int]
    """Along which the statistics were taken."""

    @property
    def terms(self) -> int:
        return math.prod([self.x.shape[dim] for dim in self.dims])


def batch_norm_gradients(
    builder: NetworkBuilder, norm: SavedNorm, dy: Buffer, training: bool
) -> tuple[Buffer, Buffer, Buffer]:
    """Of x, the weight and the bias. The weight does not change along the summed axes, so it stays out of the sums."""
    x, mean, inverse_deviation, weight, dims = norm
    wide, names = arithmetic_type(x.dtype), builder.names
    dy, count = builder.with_lanes_of(x, dy), builder.number(norm.terms, wide)
    dbias, products = builder.sums(pair(A, A * (B - C)), [dy, x, mean], dims, wide)
    dweight = builder.pointwise(A * B, [products, inverse_deviation], wide)
    scale, _ = coefficients(builder, inverse_deviation, weight, None)
    slope = builder.pointwise(-A * B / C * D, [dweight, inverse_deviation, count, scale], wide)
    offset = builder.pointwise(-A / B * C, [dbias, count, scale], wide)
    builder.names = names
    if not training:  # the statistics were constants
        return builder.pointwise(A * B, [dy, scale], x.dtype), dweight, dbias
    formula = multiply_add(A, D, multiply_add(B - C, E, F))
    return builder.pointwise(formula, [dy, x, mean, scale, slope, offset], x.dtype), dweight, dbias


def layer_norm_gradients(builder: NetworkBuilder, norm: SavedNorm, dy: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Of x, the weight and the bias."""
    x, mean, inverse_deviation, weight, dims = norm
    wide, names = arithmetic_type(x.dtype), builder.names
    operands = [builder.with_lanes_of(x, dy), x, mean, inverse_deviation, weight or builder.number(1, wide)]
    n, g = (B - C) * D, A * E
    dbias, dweight = builder.sums(pair(A, A * n), operands[:4], range(len(x.shape) - len(dims)), wide)
    count = builder.number(norm.terms, wide)
    means = [
        builder.pointwise(A / B, [total, count], wide) for total in builder.sums(pair(g, g * n), operands, dims, wide)
    ]
    builder.names = names
    return builder.pointwise((g - F - n * G) * D, operands + means, x.dtype), dweight, dbias
