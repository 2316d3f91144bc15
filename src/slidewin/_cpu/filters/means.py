"""The mean of a pass whose sums are float64 and whose result is a narrower float."""

from __future__ import annotations

from dataclasses import dataclass

from slidewin._cpu.jit import Value
from slidewin._cpu.jit.numerics import Divisor
from slidewin._cpu.reducers.sums import Mean

_SHORTFALL = 2.0**-30


@dataclass(frozen=True)
class NarrowMean(Mean):
    """This mean divides in two instructions, by a reciprocal that is split into a high and a low part.

    The parts add up to within 2^-81 of the reciprocal. No quotient by a size of up to 2^24 lies that near the middle
    between two float64s, so it is rounded as a division would round it. The high part falls short on purpose: both
    parts are then positive, and an infinite sum stays infinite. The low product underflows only where the narrow
    result is 0.
    """

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        assert divisor is not None and divisor.reciprocal is not None
        k = total.k
        if not k.target.has_fma:
            return total / divisor.value
        high = divisor.reciprocal * (1 - _SHORTFALL)
        low = k.multiply_add(-high, divisor.value, 1) * divisor.reciprocal
        return k.multiply_add(total, high, total * low)
