"""The tiled and the looped pools reduce by merging partial results, in any grouping. A partial result is a pair:

| combine  | first                  | second                            |
|----------|------------------------|-----------------------------------|
| max, min | the extreme            | its argmax, or -1 for no element  |
| sum      | the sum                | unused                            |
| mean     | the sum                | the sum in `SUM_UNIT`s            |
| norm     | the largest magnitude  | the sum of (magnitude / first)^p  |

"norm" stands in for the formulas of the p-norms. Scaling by the largest magnitude keeps every power within range.
"mean" stands in for the sum of an average, if that may overflow.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
import triton
import triton.language as tl

from slidewin._core import FLOATS, ITEMSIZE, DType
from slidewin._cuda.axes import DivisorRule, average, divisor_for, real_taps
from slidewin._cuda.formulas import FlatFormula, evaluate, flattened, square_root
from slidewin._cuda.launch import fixed
from slidewin._cuda.values import beats, extreme, sum_dtype
from slidewin._ops.pool import Pool
from slidewin._ops.reductions import NORMS

Combine = Literal["sum", "max", "min", "norm", "mean"]

SUM_UNIT = tl.constexpr(2.0**40)
"""An average of floats also adds its elements in this unit, in which no window's sum overflows."""
STEEPEST_POWER = 2**20
"""A greater finite p takes float64. A GPU's float32 quotient is off by up to 2 ulp, and the error is raised to p."""
_INFINITY = tl.constexpr(float("inf"))


class Accumulator(NamedTuple):
    """A kernel takes a pool's `Reduction` in this form."""

    divides: bool
    """Whether there is a `divisor`. Triton 3.6 cannot compare a tuple that holds a string with None."""
    divisor: DivisorRule | None
    combine: Combine
    map: FlatFormula | None
    finalize: FlatFormula | None
    selects: bool
    """Whether a window that lies wholly in padding combines to `identity`, and not to 0."""
    first_type: tl.dtype
    second_type: tl.dtype
    identity: tl.constexpr
    """Padding reads as this value, which never changes a result."""
    with_argmax: bool
    p: float
    limits: tuple[tl.constexpr, tl.constexpr] | None
    """These are the least and the greatest result of an integer sum."""


def _combine_for(op: Pool) -> Combine:
    if op.reduction in NORMS:
        return "norm"
    return "mean" if op.reduction == "avg" and op.sums_may_overflow else op.definition.combine


def _value_range(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -math.inf, math.inf
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def partial_dtypes(op: Pool, is_long: bool = False, index: DType = "int32") -> tuple[DType, DType]:
    """Returns the types of the two halves of a partial result. A sum that `is_long` takes float64."""
    combine = _combine_for(op)
    if combine in ("norm", "mean"):
        is_delicate = combine == "norm" and (op.p < 1 or STEEPEST_POWER < op.p < math.inf)
        dtype = sum_dtype(op.dtype, is_long or is_delicate)
        return dtype, dtype
    if combine == "sum" or op.dtype in FLOATS:
        return sum_dtype(op.dtype, op.definition.in_float64 or (is_long and combine == "sum")), index
    return "int32" if ITEMSIZE[op.dtype] < 4 else op.dtype, index


def accumulator_for(op: Pool, dtypes: tuple[DType, DType]) -> Accumulator:
    reduction, combine = op.definition, _combine_for(op)
    lowest, highest = _value_range(op.dtype)
    return Accumulator(
        divides=reduction.divides,
        divisor=divisor_for(op),
        combine=combine,
        map=None if combine == "norm" else flattened(reduction.map, op.p),
        finalize=None if combine == "norm" else flattened(reduction.finalize, op.p),
        selects=reduction.selects,
        first_type=getattr(tl, dtypes[0]),
        second_type=getattr(tl, dtypes[1]),
        identity=fixed({"max": lowest, "min": highest}.get(combine, 0)),
        with_argmax=op.argmax is not None,
        p=op.p,
        limits=fixed((lowest, highest)) if combine == "sum" and op.dtype not in FLOATS else None,
    )


@triton.constexpr_function
def empty_second(combine: str) -> int:
    """Returns the second half of the partial result of no elements. The first is the accumulator's `identity`."""
    return 0 if combine in ("norm", "mean") else -1


@triton.jit
def empty(shape: tl.constexpr, accumulator: Accumulator) -> tl.tuple:
    second = tl.full(shape, empty_second(accumulator.combine), accumulator.second_type)
    return tl.full(shape, accumulator.identity, accumulator.first_type), second


@triton.jit
def single(value: tl.tensor, index: tl.tensor, real: tl.tensor, accumulator: Accumulator) -> tl.tuple:
    """Returns the partial result of one element, which has been loaded as `identity` where it is not real."""
    value = value.to(accumulator.first_type)
    if accumulator.map is not None:
        value = tl.where(real, evaluate(accumulator.map, value, None), accumulator.identity)
    if accumulator.combine == "norm":
        partial = (tl.abs(value), tl.full(value.shape, 1, accumulator.second_type))
    elif accumulator.combine == "mean":
        partial = (value, value * (1 / SUM_UNIT))
    else:
        partial = (value, tl.broadcast_to(tl.where(real, index, -1).to(accumulator.second_type), value.shape))
    return partial


@triton.jit
def _power(base: tl.tensor, p: tl.constexpr) -> tl.tensor:
    if p == 1:
        result = base
    elif p == 2:
        result = base * base
    elif p == 0.5:
        result = square_root(base)
    else:
        result = tl.exp2(tl.full(base.shape, p, base.dtype) * tl.log2(base))
    return result


@triton.jit
def _rescaled(partial: tl.tuple, largest: tl.tensor, p: tl.constexpr) -> tl.tensor:
    return tl.where(partial[0] == largest, partial[1], partial[1] * _power(partial[0] / largest, p))


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple, accumulator: Accumulator, may_be_empty: tl.constexpr) -> tl.tuple:
    """Returns two partial results as one. The elements of `later` all come after those of `earlier`.

    If `earlier` `may_be_empty`, its argmax of -1 gives way even to an element that equals the identity.
    """
    if accumulator.combine == "sum":
        merged = (earlier[0] + later[0], earlier[1])
    elif accumulator.combine == "mean":
        merged = (earlier[0] + later[0], earlier[1] + later[1])
    elif accumulator.combine == "norm":
        grows = later[0] > earlier[0]
        lesser = (tl.where(grows, earlier[0], later[0]), tl.where(grows, earlier[1], later[1]))
        largest = extreme(earlier[0], later[0], "max")
        merged = (largest, tl.where(grows, later[1], earlier[1]) + _rescaled(lesser, largest, accumulator.p))
    elif accumulator.with_argmax:
        wins = beats(later[0], earlier[0], accumulator.combine)
        if may_be_empty:
            wins |= earlier[1] < 0
        merged = (tl.where(wins, later[0], earlier[0]), tl.where(wins, later[1], earlier[1]))
    else:
        merged = (extreme(earlier[0], later[0], accumulator.combine), earlier[1])
    return merged


@triton.jit
def _extreme_of_rows(values: tl.tensor, combine: tl.constexpr) -> tl.tensor:
    result = tl.max(values, 0) if combine == "max" else tl.min(values, 0)
    if values.dtype.is_floating():
        result = tl.where(tl.max((values != values).to(tl.int32), 0) > 0, float("nan"), result)
    return result


@triton.jit
def collapse(partials: tl.tuple, accumulator: Accumulator) -> tl.tuple:
    """Merges along the first axis, whose partial results may interleave: the argmax tells their order."""
    first, second = partials
    if accumulator.combine == "sum":
        merged = (tl.sum(first, 0), tl.max(second, 0))
    elif accumulator.combine == "mean":
        merged = (tl.sum(first, 0), tl.sum(second, 0))
    elif accumulator.combine == "norm":
        largest = _extreme_of_rows(first, "max")
        merged = (largest, tl.sum(_rescaled(partials, largest[None, :, :], accumulator.p), 0))
    else:
        best, index = _extreme_of_rows(first, accumulator.combine), tl.max(second, 0)
        if accumulator.with_argmax:
            first_equal = tl.min(tl.where((first == best[None, :, :]) & (second >= 0), second, index[None, :, :]), 0)
            index = tl.where(best != best, tl.max(tl.where(first != first, second, -1), 0), first_equal)
            if first.dtype.is_floating():  # of +0 and -0, the one that the argmax names
                best = _extreme_of_rows(
                    tl.where(second == index[None, :, :], first, accumulator.identity), accumulator.combine
                )
        merged = (best, index)
    return merged


@triton.jit
def finish(partial: tl.tuple, output: tl.tuple, window: tl.tuple, accumulator: Accumulator) -> tl.tensor:
    """Returns the value of the output with these coordinates, from the partial result of its whole window."""
    value = partial[0]
    if accumulator.combine == "norm":
        if accumulator.p != _INFINITY:
            value = tl.where(value == 0, 0, value * _power(partial[1], 1 / accumulator.p))
    elif accumulator.combine == "mean":
        is_finite = tl.abs(value) < _INFINITY
        mean = average(tl.where(is_finite, value, partial[1]), output, window, accumulator.divisor)
        value = tl.where(is_finite, mean, mean * SUM_UNIT)
    elif accumulator.divides:
        value = average(value, output, window, accumulator.divisor)
    elif accumulator.combine == "max" and not accumulator.selects:
        for axis in tl.static_range(3):
            value = tl.where(real_taps(output[axis], window[axis])[1] > 0, value, 0)
    value = evaluate(accumulator.finalize, value, None)
    if accumulator.limits is not None:
        lowest, highest = [tl.full(value.shape, limit, value.dtype) for limit in accumulator.limits]
        value = tl.minimum(tl.maximum(value, lowest), highest)
    return value
