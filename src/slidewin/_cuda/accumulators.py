"""Reductions whose partial results can be merged in any grouping. A partial result is a pair:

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

from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._cuda.formulas import FlatFormula, evaluate, square_root
from slidewin._cuda.values import SUM_UNIT, Combine, beats, extreme

_INFINITY = tl.constexpr(float("inf"))


class Accumulator(NamedTuple):
    """A `Reduction` as a kernel takes it. `identity` is the first half of the partial result of no elements.

    A window that lies wholly in padding combines to `identity` if the reduction `selects`, and else to 0.
    `limits` are the least and the greatest result of an integer sum.
    """

    combine: Combine
    map: FlatFormula | None
    finalize: FlatFormula | None
    selects: bool
    first_type: tl.dtype
    second_type: tl.dtype
    identity: tl.constexpr
    with_argmax: bool
    p: float
    limits: tuple[tl.constexpr, tl.constexpr] | None


@triton.constexpr_function
def empty_second(combine: str) -> int:
    """The second half of the partial result of no elements. The first is the accumulator's `identity`."""
    return 0 if combine in ("norm", "mean") else -1


@triton.jit
def empty(shape: tl.constexpr, accumulator: Accumulator) -> tl.tuple:
    second = tl.full(shape, empty_second(accumulator.combine), accumulator.second_type)
    return tl.full(shape, accumulator.identity, accumulator.first_type), second


@triton.jit
def single(value: tl.tensor, index: tl.tensor, real: tl.tensor, accumulator: Accumulator) -> tl.tuple:
    """The partial result of one element, which has been loaded as `identity` where it is not real."""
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
def merge(earlier: tl.tuple, later: tl.tuple, accumulator: Accumulator) -> tl.tuple:
    """Two partial results as one. The elements of `later` all come after those of `earlier`."""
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
        wins = beats(later[0], earlier[0], accumulator.combine) | (earlier[1] < 0)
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
    """Merge along the first axis, whose partial results may interleave: the argmax tells their order."""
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
def norm(partial: tl.tuple, p: tl.constexpr) -> tl.tensor:
    """The p-norm that a whole window's partial result stands for."""
    value = partial[0]
    if p != _INFINITY:
        value = tl.where(value == 0, 0, value * _power(partial[1], 1 / p))
    return value
