"""These reducers compute any reduction of floats straight from its formulas."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce

from slidewin._cpu.jit import Scalar, Value
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import Divisor, divide, power, widen
from slidewin._cpu.reducers.base import Reducer
from slidewin._ops.pool import Pool
from slidewin._ops.reductions import Reduction

_LARGEST_ROOT = 2.0**600
"""The square of this overflows, and that of its reciprocal underflows to 0."""
_SAFE_POWER_DIGITS = 900
"""A float64 within so many binary digits of 1 leaves room for any sum, and for all the digits of its last term."""
_MOST_POWER_DIGITS = 1000
_FLOAT32_RANGE_DIGITS = 149


@dataclass(frozen=True)
class Mapped(Reducer):
    reduction: Reduction

    @property
    def overlap(self) -> bool:
        """Whether it is a largest magnitude, which is the only extreme that can have a map."""
        return self.reduction.combine != "sum"

    @property
    def divides(self) -> bool:
        return self.reduction.divides

    @property
    def maps_cheaply(self) -> bool:
        return self.overlap

    @property
    def compute(self) -> Scalar:
        return "float64" if self.reduction.in_float64 else super().compute

    def map(self, element: Value, parameter: Value) -> Value:
        return emit(self.reduction.map, x=super().map(element, parameter), p=parameter)

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return a.k.maximum(a, b, careful) if self.overlap else a + b

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        if self.divides and divisor is not None:
            total = divide(total, divisor)
        return emit(self.reduction.finalize, x=total, p=parameter)


@dataclass(frozen=True)
class SmallPowers(Mapped):
    """This p-norm multiplies its elements, in place of taking their logarithms."""

    p: int

    def map(self, element: Value, parameter: Value) -> Value:
        return reduce(operator.mul, [abs(widen(element, "float64"))] * self.p)


@dataclass(frozen=True)
class WidePowers(Mapped):
    """This p-norm's powers stop short of both ends of the range.

    A total near either end may have lost something. It is made to overflow, which the CPU flags.
    """

    def map(self, element: Value, parameter: Value) -> Value:
        return power(abs(widen(element, "float64")), parameter, _MOST_POWER_DIGITS)

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        k, safe = total.k, 2.0**_SAFE_POWER_DIGITS
        is_unsafe = (total > safe) | ((total > 0) & (total < 1 / safe))
        huge = k.select(is_unsafe, safe, k.value(0, "float64", total.lanes))
        return wide_power(k.multiply_add(huge, huge, total), 1 / parameter)


def wide_power(base: Value, exponent: Value) -> Value:
    """Unlike `power`, which stops short of both ends of the range, this overflows and underflows as a product does."""
    root = base.k.clamp(power(base, exponent * 0.5), 1 / _LARGEST_ROOT, _LARGEST_ROOT)
    root = base.k.select((base > 0) & (base < math.inf), root, base)
    return root * root


def powers_may_leave_range(op: Pool) -> bool:
    """Returns whether `op` is a p-norm whose powers, which are float64, can overflow or underflow."""
    return op.reduction == "lp" and (op.dtype == "float64" or op.p * _FLOAT32_RANGE_DIGITS > _SAFE_POWER_DIGITS)
