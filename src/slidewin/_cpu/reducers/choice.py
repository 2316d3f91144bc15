"""Which reducer serves a pool."""

from __future__ import annotations

from slidewin._core.dtypes import FLOATS
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.extremes import Extreme, ShortFloatExtreme
from slidewin._cpu.reducers.mapped import Mapped
from slidewin._cpu.reducers.means import Mean, integer_mean
from slidewin._ops.pool import Pool


def reducer_for(op: Pool) -> Reducer:
    reduction, with_argmax = op.definition, op.argmax is not None
    if reduction.selects:
        is_short = op.dtype in ("float16", "bfloat16") and not with_argmax
        return (ShortFloatExtreme if is_short else Extreme)(op.dtype, reduction.combine == "max", with_argmax)
    if reduction.is_plain and reduction.divides:
        return Mean(op.dtype) if op.dtype in FLOATS else integer_mean(op)
    return Mapped(op.dtype, reduction)
