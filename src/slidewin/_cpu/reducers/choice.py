"""Chooses the reducer for a pool."""

from __future__ import annotations

from slidewin._core import FLOATS, DType
from slidewin._cpu.reducers import sums
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.extremes import BitwiseExtreme, Extreme
from slidewin._cpu.reducers.mapped import Mapped, SmallPowers, WidePowers, powers_may_leave_range
from slidewin._ops.pool import Pool
from slidewin._ops.reductions import SMALL_POWERS

_FLOAT32_DIGITS = 24


def reducer_for(op: Pool) -> Reducer:
    """Where NaNs are skipped, the reducer only leaves them out. Counting the other values is a pool of its own."""
    reduction, with_argmax = op.definition, op.argmax is not None
    if reduction.selects:
        largest, is_half = reduction.combine == "max", op.dtype in ("float16", "bfloat16")
        if op.skips_nan or (is_half and not with_argmax):
            return BitwiseExtreme(op.dtype, largest, with_argmax, op.skips_nan)
        return Extreme(op.dtype, largest, with_argmax)
    if not reduction.is_plain:
        if powers_may_leave_range(op):
            return WidePowers(op.dtype, reduction)
        has_small_power = op.reduction == "lp" and op.p in SMALL_POWERS
        return SmallPowers(op.dtype, reduction, int(op.p)) if has_small_power else Mapped(op.dtype, reduction)
    if op.dtype not in FLOATS:
        return _of_integers(op)
    compute = op.float_arithmetic
    if op.reduction == "count":
        return sums.Count(op.dtype, compute)
    becomes_bfloat16 = op.result == "bfloat16"
    if reduction.divides:
        return sums.Mean(op.dtype, accumulator=compute, quotient=compute, becomes_bfloat16=becomes_bfloat16)
    return (sums.SkippingSum if op.skips_nan else sums.PlainSum)(op.dtype, compute, becomes_bfloat16=becomes_bfloat16)


def _of_integers(op: Pool) -> Reducer:
    result, terms = op.result_type, max(op.window.taps, abs(op.divisor or 0))
    digits = sums.digits_of_sum(op.dtype, terms)
    exact = sums.exact_accumulator(op.dtype, digits)
    if not op.definition.divides:
        widest: DType = "float64" if result in FLOATS else "int64"
        return sums.PlainSum(op.dtype, exact or widest)
    if result in FLOATS:
        quotient: DType = op.float_arithmetic if digits <= _FLOAT32_DIGITS else "float64"
        return sums.Mean(op.dtype, accumulator=exact or "float64", quotient=quotient)
    mean = sums.small_values_mean if op.assumes_small_values else sums.rounded_mean
    return mean(op.dtype, terms, saturates_to=result if op.divisor or op.result else None)
