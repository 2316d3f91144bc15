"""The average of a window."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from slidewin._cpu.jit import numerics
from slidewin._cpu.jit.values import BITS, Scalar, Value
from slidewin._cpu.reducers.base import Reducer
from slidewin._ops.pool import Pool

_ROUNDED_DIGITS_IN_FLOAT32, _ROUNDED_DIGITS_IN_FLOAT64 = 22, 51
"""The binary digits up to which `numerics.round_even` holds."""


@dataclass(frozen=True)
class Mean(Reducer):
    divides = True

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        assert divisor is not None
        return numerics.divide(total, divisor)


@dataclass(frozen=True)
class IntegerMean(Reducer):
    """The sum is exact. In a float with enough digits, the quotient then rounds to the right integer."""

    accumulator: Scalar
    saturates: bool

    divides = True

    @property
    def compute(self) -> Scalar:
        return self.accumulator

    @property
    def divisor_type(self) -> Scalar:
        return "float32" if BITS[self.accumulator] == 16 else self.accumulator

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        assert divisor is not None
        k, limits = total.k, np.iinfo(self.dtype)
        if self.accumulator == "int128":
            mean = _divide_wide(total, divisor.value)
        else:
            mean = numerics.round_even(numerics.divide(numerics.widen(total, self.divisor_type), divisor, finite=True))
        return k.clamp(mean, int(limits.min), int(limits.max)) if self.saturates else mean


def _divide_wide(total: Value, divisor: Value) -> Value:
    """A 128-bit sum over a divisor below 2^32, to nearest even, by long division in 64 bits."""
    k = total.k
    size, by = abs(total), k.value(abs(divisor), "uint64", total.lanes)
    high = (size >> 32).to("uint64")
    low = ((high % by) << 32) | (size.to("uint64") & 0xFFFFFFFF)
    rounds_up = (low % by) * 2 + ((low // by) & 1) > by
    mean = ((high // by).to("int128") << 32) + (low // by).to("int128") + rounds_up.to("int128")
    return k.select((total < 0) ^ (divisor < 0), -mean, mean)


def integer_mean(op: Pool) -> IntegerMean:
    digits = BITS[op.dtype] + max(op.window.taps, abs(op.divisor or 0)).bit_length()
    accumulator: Scalar
    if digits <= 16:
        accumulator = "int16" if op.dtype == "int8" else "uint16"
    elif digits <= _ROUNDED_DIGITS_IN_FLOAT32:
        accumulator = "float32"
    elif digits <= _ROUNDED_DIGITS_IN_FLOAT64:
        accumulator = "float64"
    else:
        accumulator = "int128"
    return IntegerMean(op.dtype, accumulator, op.divisor is not None)
