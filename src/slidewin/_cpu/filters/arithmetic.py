"""The types in which a launch computes: the narrowest that give SciPy's integers exactly, and floats to rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core.dtypes import FLOATS, ITEMSIZE, DType, integer_range
from slidewin._core.window import Integers
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.reducers.extremes import BitwiseExtreme, Extreme
from slidewin._cpu.reducers.partial import PartialReducer, between_launches
from slidewin._cpu.reducers.sums import Count, Mean, Sum, truncated_mean
from slidewin._ops.filter import Filter, Pass, number_in
from slidewin._ops.pool import Pool

Method = Literal["combine", "fused", "unfused", "checked", "heights"]
"""How a step joins its taps. The middle three weigh them: with multiply-adds, with SciPy's own roundings, or with
multiply-adds in float32 and again in SciPy's way wherever that could truncate to another integer."""
Floats = NDArray[np.float64]

_FLOAT32_EPSILON = 2.0**-24
_MOST_TOLERANCE = 0.01
"""With more, too many vectors would be computed twice."""
_FLOAT32_SCALE = 1e20
"""Weights and constants within this factor of 1 leave float32 room for the data."""


class Arithmetic(NamedTuple):
    reducer: Reducer
    source: DType
    result: DType
    constant: float | None = None
    """What a constant border holds, as an element of `constant_type`. None is the reduction's identity."""
    constant_type: DType = "float64"
    constant_terms: int = 1
    """How often earlier launches have added it up."""
    method: Method = "combine"
    divisor: int = 1
    rounds_passes: bool = False
    """Whether each pass is divided by its own size and converted to the result's type, and not only the last."""
    chains: bool = True
    """Whether it is right for more than one pass."""


def of_pool(op: Pool, constant: float | None, earlier_taps: int, is_first: bool, is_last: bool) -> Arithmetic:
    reducer, source, result = reducer_for(op), op.dtype, op.result_type
    if op.definition.selects and op.dtype in FLOATS:
        reducer = BitwiseExtreme(op.dtype, op.definition.combine == "max", skips_nan=op.skips_nan)
    elif isinstance(reducer, Count) and result == "uint16":
        reducer = replace(reducer, accumulator=result)
    if not (op.definition.selects or (is_first and is_last)):
        between = between_launches(reducer)
        source, result = source if is_first else between, result if is_last else between
        reducer = PartialReducer(source, reducer, is_first, is_last)
    terms = 1 if reducer.overlap else earlier_taps
    return Arithmetic(reducer, source, result, constant, op.dtype, terms, divisor=op.divisor or op.window.taps)


def of_filter(op: Filter, passes: Sequence[Pass], source: DType) -> Arithmetic:
    dims = [dim for each in passes for dim in each.dims]
    modes = [mode for dim, mode in zip(op.window.dims, op.modes, strict=True) if dim in dims or not passes]
    constant = number_in(op.constant) if "constant" in modes else None
    if not passes:  # any reducer that keeps elements as they are
        return Arithmetic(Extreme(source, largest=True), source, op.result, constant, source)
    if op.kind == "weighted":
        return _weighted(source, op.result, constant, [np.frombuffer(each.values or b"") for each in passes])
    if op.kind == "mean":
        return _mean(source, op.result, constant, [axis.size for axis in op.window.along(dims).axes])
    return _extreme(source, op.result, constant, op.kind == "max", passes[0])


def holds(dtype: DType, number: float | None) -> bool:
    """Whether it is exactly a value of the type, or there is no number."""
    if number is None or dtype == "float64":
        return True
    if dtype in FLOATS:
        (element,) = as_elements([number], dtype)
        if dtype == "bfloat16":
            element = np.uint32(int(cast(int, element)) << 16).view(np.float32)
        return math.isnan(number) or element.item() == number
    return math.isfinite(number) and number == int(number) and int(number) in integer_range(dtype)


def as_elements(numbers: Sequence[float] | Floats, dtype: DType) -> NDArray[np.generic]:
    """A table for a kernel. NumPy lacks bfloat16, which comes as its bits."""
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return np.array(numbers, "uint8" if dtype == "bool" else dtype)
        bits = np.array(numbers, np.float32).view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def _extreme(source: DType, result: DType, constant: float | None, largest: bool, first: Pass) -> Arithmetic:
    if constant is not None and source == result and source not in FLOATS and not math.isnan(constant):
        values = integer_range(source)
        if first.footprint is None:  # each window then holds an element, which beats a constant beyond its range
            constant = max(constant, values[0]) if largest else min(constant, values[-1])
        constant = int(constant) if math.isfinite(constant) else constant
    is_native = holds(source, constant) or (source == result and source in FLOATS)
    dtype: DType = source if is_native else "float64"
    method: Method = "combine" if first.values is None else "heights"
    is_bitwise = is_native and source in FLOATS and method == "combine"
    reducer = (BitwiseExtreme if is_bitwise else Extreme)(dtype, largest)
    return Arithmetic(reducer, source, result, constant, dtype, method=method, chains=is_native and source == result)


def _float_type(source: DType, result: DType, constant: float | None) -> DType:
    is_narrow = result in FLOATS and ITEMSIZE[result] <= 4 and (ITEMSIZE[source] <= 2 or source == "float32")
    is_huge = constant is not None and _FLOAT32_SCALE < abs(constant) < math.inf
    return "float32" if is_narrow and not is_huge else "float64"


def _mean(source: DType, result: DType, constant: float | None, sizes: Sequence[int]) -> Arithmetic:
    if result not in FLOATS and source not in FLOATS and holds(source, constant):
        reducer = truncated_mean(source, max(sizes))
        return Arithmetic(reducer, source, result, constant, source, rounds_passes=True, chains=source == result)
    compute = _float_type(source, result, constant)
    of_floats = Arithmetic(Mean(compute, compute, compute), source, result, constant, chains=result in FLOATS)
    if result == "float64":  # whose users compare it, bit for bit, with one axis after the other
        return of_floats._replace(rounds_passes=True)
    return of_floats._replace(divisor=math.prod(sizes))


def _weighted(source: DType, result: DType, constant: float | None, weights: Sequence[Floats]) -> Arithmetic:
    """A pass would change any constant but 0, which the next one must find as it was."""
    scales = [float(np.abs(each).max(initial=0)) for each in weights]
    if result in FLOATS:
        is_moderate = all([scale == 0 or 1 / _FLOAT32_SCALE < scale < _FLOAT32_SCALE for scale in scales])
        compute = _float_type(source, result, constant) if is_moderate else "float64"
        return Arithmetic(Sum(compute, compute), source, result, constant, method="fused", chains=not constant)
    is_whole = all([scale < 2**63 for scale in scales]) and not any([(each % 1).any() for each in weights])
    is_short = source not in FLOATS and ITEMSIZE[source] <= 2
    method: Method = "unfused"
    compute = "float64"
    if source in ("int64", "uint64") and is_whole and holds(source, constant):
        compute = source
    elif is_short and holds(source, constant) and max([tolerance(source, each) for each in weights]) <= _MOST_TOLERANCE:
        compute, method = "float32", "checked"
    chains = source == result and not constant
    constant_type: DType = compute if compute == source else "float64"
    return Arithmetic(
        Sum(compute, compute), source, result, constant, constant_type, method=method, rounds_passes=True, chains=chains
    )


def tolerance(dtype: DType, weights: Floats, taps: Integers | int = 1) -> float:
    """The most by which a weighted sum of integers is off in float32, in this order and with so many taps a weight."""
    largest, sizes = max(-integer_range(dtype)[0], integer_range(dtype)[-1]), np.abs(weights) * taps
    bound = largest * float(sizes.sum())
    if not bound < 2**24:
        return math.inf
    finest = 2.0 ** (24 - math.frexp(max(bound, 1))[1])
    if not (weights * finest % 1).any():  # every partial sum is a float32
        return 0.0
    return _FLOAT32_EPSILON * (largest * float(np.cumsum(sizes).sum()) + 4 * bound)
