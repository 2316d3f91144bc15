"""Any reduction of floats, straight from its formulas."""

from __future__ import annotations

from dataclasses import dataclass

from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import Divisor, divide
from slidewin._cpu.jit.values import Scalar, Value
from slidewin._cpu.reducers.base import Reducer
from slidewin._ops.reductions import Reduction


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
