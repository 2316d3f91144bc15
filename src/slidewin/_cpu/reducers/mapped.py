"""Any reduction of floats, straight from its formulas."""

from __future__ import annotations

import math
from dataclasses import dataclass

from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import Divisor, divide, widen
from slidewin._cpu.jit.range_errors import note_range_error
from slidewin._cpu.jit.values import Scalar, Value
from slidewin._cpu.reducers.base import Reducer
from slidewin._ops.pool import Pool
from slidewin._ops.reductions import Reduction

SAFE_POWER_DIGITS = 900
"""A float64 within so many binary digits of 1 leaves room for any sum, and for all the digits of its last term."""
_FLOAT32_RANGE_DIGITS = 149


@dataclass(frozen=True)
class Mapped(Reducer):
    reduction: Reduction

    @property
    def overlap(self) -> bool:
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
        if self.reduction.combine == "sum":
            return a + b
        return (a.k.maximum if self.reduction.combine == "max" else a.k.minimum)(a, b, careful)

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        if self.divides and divisor is not None:
            total = divide(total, divisor)
        return emit(self.reduction.finalize, x=total, p=parameter)


@dataclass(frozen=True)
class CheckedPowers(Mapped):
    """A p-norm that notes a range error if a power or a root comes near an end of the range of float64."""

    def map(self, element: Value, parameter: Value) -> Value:
        k, magnitude, term = element.k, abs(widen(element, "float64")), super().map(element, parameter)
        is_tiny = (k.minimum(magnitude, term) < 2.0**-SAFE_POWER_DIGITS) & (magnitude > 0)
        is_huge = (term > 2.0**SAFE_POWER_DIGITS) & (magnitude < math.inf)
        _note_where(is_tiny | is_huge)
        return term

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        root = super().finalize(total, divisor, parameter)
        _note_where(root.equals(math.inf) & (total < math.inf))
        return root


def _note_where(mask: Value) -> None:
    with mask.k.when(mask.k.any(mask) if mask.lanes > 1 else mask):
        note_range_error(mask.k)


def powers_may_leave_range(op: Pool) -> bool:
    """Whether `op` is a p-norm whose powers, which are float64, can overflow or underflow."""
    return op.reduction == "lp" and (op.dtype == "float64" or op.p * _FLOAT32_RANGE_DIGITS > SAFE_POWER_DIGITS)
