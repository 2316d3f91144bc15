"""Quantisation in a network. A tensor of 8-bit integers is carried as float32, which holds them exactly."""

from __future__ import annotations

from slidewin._core import Buffer, DType
from slidewin._core.dtypes import integer_range
from slidewin._graph import layers
from slidewin._graph.builder import NetworkBuilder, require
from slidewin._ops.formulas import Formula, Term, at_least, at_most, equals, operand, where

_ROUNDING = 1.5 * 2**23
"""A float32 of this size has no fraction. So adding it and taking it away rounds to the nearest even integer."""
_X, _SCALE, _ZERO = map(operand, range(3))


def _quantised(quotient: Formula, zero: Term, dtype: DType) -> Formula:
    """A quotient that is too large to be rounded in this way stays beyond the integers' range."""
    values = integer_range(dtype)
    return at_most(at_least(quotient + _ROUNDING - _ROUNDING + zero, values[0]), values[-1])


def quantise(builder: NetworkBuilder, x: Buffer, scale: Buffer, zero: Buffer | None, dtype: DType) -> Buffer:
    require(x.dtype == scale.dtype == "float32", "it quantises another type than float32")
    formula = _quantised(_X / _SCALE, _ZERO if zero else 0, dtype)
    return builder.pointwise(formula, list(filter(None, [x, scale, zero])), "float32")


def dequantise(builder: NetworkBuilder, x: Buffer, scale: Buffer, zero: Buffer | None) -> Buffer:
    formula = (_X - _ZERO if zero else _X) * _SCALE
    return builder.pointwise(formula, list(filter(None, [x, scale, zero])), scale.dtype)


def quantise_dynamically(builder: NetworkBuilder, x: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Returns x in uint8, and the scale and the zero point that spread those integers over its values and 0."""
    extremes = []
    for reduction in "min", "max":
        extremes.append(layers.reduce(builder, reduction, x, range(len(x.shape)), keeps_dims=False))
    low, high = at_most(operand(0), 0), at_least(operand(1), 0)
    scale = builder.pointwise(where(equals(low, high), 1, (high - low) / 255), extremes, "float32")
    zero = builder.pointwise(_quantised(-low / _SCALE, 0, "uint8"), [extremes[0], scale], "float32")
    return quantise(builder, x, scale, zero, "uint8"), scale, zero
