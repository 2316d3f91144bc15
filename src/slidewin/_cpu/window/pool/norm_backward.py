"""A p-norm's gradient is that of a sum, with one pointwise step before it and one after:

    share = dy / y^(p - 1)        dx = sign(x) |x|^(p - 1) times the sum of the shares of the windows that hold x

Either factor may leave its range where their product does not. An infinity then takes its place, and marks the
elements of dx that `mend` must compute again. So does an infinite element, whose gradient is NaN if a window holds it.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

from slidewin._core import Buffer, DType
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.rows.number import number_like
from slidewin._cpu.rows.pointwise import lower_pointwise
from slidewin._graph.step import Fusion
from slidewin._ops.formulas import Formula, equals, exp, log, operand, where
from slidewin._ops.reductions import SMALL_POWERS

_SAFE_RANGE = {"float32": (2.0**-124, 2.0**90), "float64": (2.0**-1020, 2.0**980)}
"""A factor must lie in this range, whose upper end leaves room for any sum of shares."""
_EXPONENT = operand(2)


def lower_shares(program: CpuProgram, p: float, dy: Buffer, y: Buffer, shares: Buffer) -> None:
    """Computes in the dtype of y, which may be wider than that of the shares."""
    gradient, norm = operand(0), operand(1)
    power = _power(norm, p)
    share = gradient / power
    is_unsafe = _is_unsafe(abs(share), shares.dtype)
    if p != 2:
        is_unsafe |= _is_unsafe(power, y.dtype)
    marked = where(is_unsafe, where(equals(gradient, 0), 0, math.inf), share)
    formula = where(equals(norm, 0), 0, where(equals(norm, math.inf), 0 if p > 1 else math.inf, marked))
    lower_pointwise(program, y.dtype, shares, Fusion(formula, (dy, y, *_exponents(program, p, y.dtype, y))))


def lower_slopes(program: CpuProgram, p: float, compute: DType, dx: Buffer, x: Buffer) -> None:
    """Turns the sums of the shares, which lie in dx, into the gradient."""
    total, element = operand(0), operand(1)
    if p == 2:
        product = total * element
    else:
        power = _power(abs(element), p)
        product = where(_is_unsafe(power, compute), math.inf, total * where(element < 0, -power, power))
    formula = where(equals(abs(element), math.inf), math.inf, where(equals(total, 0) | equals(element, 0), 0, product))
    lower_pointwise(program, compute, dx, Fusion(formula, (dx, x, *_exponents(program, p, compute, x))))


def _power(magnitude: Formula, p: float) -> Formula:
    """Returns the magnitude to the power of p - 1."""
    return reduce(operator.mul, [magnitude] * int(p - 1)) if p in SMALL_POWERS else exp(log(magnitude) * _EXPONENT)


def _is_unsafe(magnitude: Formula, dtype: DType) -> Formula:
    lowest, highest = _SAFE_RANGE[dtype]
    return (magnitude < lowest) | (magnitude > highest)


def _exponents(program: CpuProgram, p: float, dtype: DType, like: Buffer) -> tuple[Buffer, ...]:
    """Returns the exponent as an operand, so that every p but the smallest shares one kernel."""
    return () if p in SMALL_POWERS else (number_like(program, p - 1, dtype, like),)
