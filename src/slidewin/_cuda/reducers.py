"""Reductions whose partial results can be merged in any grouping. A partial result is a pair:

| reduction | first                  | second                            |
|-----------|------------------------|-----------------------------------|
| max, min  | the extreme            | its mark, or -1 for no element    |
| avg       | the sum                | unused                            |
| lp        | the largest magnitude  | the sum of (magnitude / first)^p  |

Scaling by the largest magnitude keeps every power within range, for any p.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from slidewin._cuda.values import beats, extreme

_INFINITY = tl.constexpr(float("inf"))


class Reducer(NamedTuple):
    """`limits` are the least and the greatest result of an integer average."""

    reduction: str
    first_type: Any
    second_type: Any
    worst: Any
    marked: bool
    p: float
    limits: Any


@triton.constexpr_function
def empty_second(reduction: str) -> int:
    """The second half of the partial result of no elements. The first is the reducer's `worst`."""
    return 0 if reduction == "lp" else -1


@triton.jit
def empty(shape: tl.constexpr, reducer: Reducer) -> tl.tuple:
    second = tl.full(shape, empty_second(reducer.reduction), reducer.second_type)
    return tl.full(shape, reducer.worst, reducer.first_type), second


@triton.jit
def single(value: tl.tensor, mark: tl.tensor, real: tl.tensor, reducer: Reducer) -> tl.tuple:
    """The partial result of one element, which has been loaded as `worst` where it is not real."""
    value = value.to(reducer.first_type)
    if reducer.reduction == "lp":
        partial = (tl.abs(value), tl.full(value.shape, 1, reducer.second_type))
    else:
        partial = (value, tl.broadcast_to(tl.where(real, mark, -1).to(reducer.second_type), value.shape))
    return partial


@triton.jit
def _power(base: tl.tensor, p: tl.constexpr) -> tl.tensor:
    if p == 1:
        result = base
    elif p == 2:
        result = base * base
    elif p == 0.5:
        result = tl.sqrt_rn(base) if base.dtype == tl.float32 else tl.sqrt(base)
    else:
        result = tl.exp2(tl.full(base.shape, p, base.dtype) * tl.log2(base))
    return result


@triton.jit
def _rescaled(partial: tl.tuple, largest: tl.tensor, p: tl.constexpr) -> tl.tensor:
    return tl.where(partial[0] == largest, partial[1], partial[1] * _power(partial[0] / largest, p))


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple, reducer: Reducer) -> tl.tuple:
    """Two partial results as one. The elements of `later` all come after those of `earlier`."""
    if reducer.reduction == "avg":
        merged = (earlier[0] + later[0], earlier[1])
    elif reducer.reduction == "lp":
        grows = later[0] > earlier[0]
        lesser = (tl.where(grows, earlier[0], later[0]), tl.where(grows, earlier[1], later[1]))
        largest = extreme(earlier[0], later[0], "max")
        merged = (largest, tl.where(grows, later[1], earlier[1]) + _rescaled(lesser, largest, reducer.p))
    elif reducer.marked:
        wins = beats(later[0], earlier[0], reducer.reduction) | (earlier[1] < 0)
        merged = (tl.where(wins, later[0], earlier[0]), tl.where(wins, later[1], earlier[1]))
    else:
        merged = (extreme(earlier[0], later[0], reducer.reduction), earlier[1])
    return merged


@triton.jit
def _extreme_across(values: tl.tensor, reduction: tl.constexpr) -> tl.tensor:
    result = tl.max(values, 0) if reduction == "max" else tl.min(values, 0)
    if values.dtype.is_floating():
        result = tl.where(tl.max((values != values).to(tl.int32), 0) > 0, float("nan"), result)
    return result


@triton.jit
def collapse(partials: tl.tuple, reducer: Reducer) -> tl.tuple:
    """Merge along the first axis, whose partial results may interleave: the marks tell their order."""
    first, second = partials
    if reducer.reduction == "avg":
        merged = (tl.sum(first, 0), tl.max(second, 0))
    elif reducer.reduction == "lp":
        largest = _extreme_across(first, "max")
        merged = (largest, tl.sum(_rescaled(partials, largest[None, :, :], reducer.p), 0))
    else:
        best, mark = _extreme_across(first, reducer.reduction), tl.max(second, 0)
        if reducer.marked:
            first_equal = tl.min(tl.where((first == best[None, :, :]) & (second >= 0), second, mark[None, :, :]), 0)
            mark = tl.where(best != best, tl.max(tl.where(first != first, second, -1), 0), first_equal)
            if first.dtype.is_floating():  # of +0 and -0, the one that the mark names
                best = _extreme_across(tl.where(second == mark[None, :, :], first, reducer.worst), reducer.reduction)
        merged = (best, mark)
    return merged


@triton.jit
def norm(partial: tl.tuple, p: tl.constexpr) -> tl.tensor:
    """The p-norm that a whole window's partial result stands for."""
    value = partial[0]
    if p != _INFINITY:
        value = tl.where(value == 0, 0, value * _power(partial[1], 1 / p))
    return value
