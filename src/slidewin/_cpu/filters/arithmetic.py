"""The types and the method with which a launch computes.

SciPy sums in float64, and converts each pass to the result's type. A filter here does the same, and takes a narrower
type only where that provably gives the same result. A pool keeps the arithmetic that its other kernels have.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core import FLOATS, ITEMSIZE, DType
from slidewin._core.dtypes import integer_range
from slidewin._core.window import Integers
from slidewin._cpu.filters.nested_runs import chains_of
from slidewin._cpu.filters.schedule import Completion, Method
from slidewin._cpu.jit import Value
from slidewin._cpu.jit.numerics import Divisor
from slidewin._cpu.jit.values import BITS, is_float
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.reducers.extremes import BitwiseExtreme, Extreme
from slidewin._cpu.reducers.partial import PartialReducer, between_launches
from slidewin._cpu.reducers.sums import Count, Mean, PlainSum, digits_of_sum, truncated_mean
from slidewin._ops.filter import Filter, Pass, Terms, number_in
from slidewin._ops.pool import Pool

Floats = NDArray[np.float64]

_FLOAT32_DIGITS = 24
_FLOAT32_EPSILON = 2.0**-_FLOAT32_DIGITS
_MOST_TOLERANCE = 0.01
"""With a larger bound on float32's error, too many vectors would be computed twice."""
_FLOAT64_DIGITS = 53
_CANCELLED = 2.0**-20
"""Where weights add up to less than this share of their magnitudes, a flat area leaves little but rounding."""
_SHORTFALL = 2.0**-30
_LEAST_SAVING = 2.5
"""A footprint of equal weights is added up by nested runs if it has so many times more taps than they take steps."""


class Arithmetic(NamedTuple):
    reducer: Reducer
    source: DType
    result: DType
    constant: float | None = None
    """A constant border holds this, as an element of `constant_type`. None is the reduction's identity."""
    constant_type: DType = "float64"
    constant_terms: int = 1
    """Earlier launches have added the constant up so many times."""
    method: Method = "combine"
    divisor: int = 1
    rounds_passes: bool = False
    """Whether each pass is divided by its own size and converted to the result's type, and not only the last."""
    chains: bool = True
    """Whether this arithmetic is right for more than one pass in a launch."""
    parameter: float = 0.0
    counts_inside: bool = False
    """Whether the divisor is each window's number of taps inside the input."""
    completion: Completion | None = None
    adds_runs: bool = False
    """Whether the one pass has equal weights, and is added up by `nested_runs`."""
    terms: Terms | None = None

    @property
    def adds_integers(self) -> bool:
        """Whether taps may be subtracted again, which loses nothing only in a plain sum of integers."""
        return self.method == "combine" and not self.reducer.overlap and not is_float(self.reducer.compute)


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


def of_pool(op: Pool, constant: float | None, earlier_taps: int, is_first: bool, is_last: bool) -> Arithmetic:
    """Floats are compared as integers, so that NaNs cost nothing, whether they win or are skipped."""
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
    divisor = op.divisor or op.window.taps
    return Arithmetic(reducer, source, result, constant, op.dtype, terms, divisor=divisor, parameter=op.p)


def of_filter(op: Filter, passes: Sequence[Pass], source: DType) -> Arithmetic:
    dims = [dim for each in passes for dim in each.dims]
    modes = [mode for dim, mode in zip(op.window.dims, op.modes, strict=True) if dim in dims or not passes]
    constant = number_in(op.constant) if "constant" in modes else None
    if not passes:  # any reducer that keeps elements as they are
        return Arithmetic(Extreme(source, largest=True), source, op.result, constant, source)
    if op.kind == "weighted" and (by_runs := _by_runs(op, constant)):
        return by_runs
    if op.kind == "weighted":
        weighted = _weighted_floats if op.result in FLOATS else _weighted_integers
        return weighted(source, op.result, constant, passes)._replace(terms=op.terms)
    if op.kind == "mean":
        return _mean(source, op.result, constant, [axis.size for axis in op.window.along(dims).axes])
    return _extreme(source, op.result, constant, op.kind == "max", passes[0])


def holds(dtype: DType, number: float | None) -> bool:
    """Whether the number is exactly a value of the type, or there is no number."""
    if number is None or dtype == "float64":
        return True
    if dtype in FLOATS:
        (element,) = as_elements([number], dtype)
        if dtype == "bfloat16":
            element = np.uint32(int(cast(int, element)) << 16).view(np.float32)
        return math.isnan(number) or element.item() == number
    return math.isfinite(number) and number == int(number) and int(number) in integer_range(dtype)


def as_elements(numbers: Sequence[float] | Floats, dtype: DType) -> NDArray[np.generic]:
    """Returns a table for a kernel. NumPy lacks bfloat16, which comes as its bits."""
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


def _mean(source: DType, result: DType, constant: float | None, sizes: Sequence[int]) -> Arithmetic:
    """The constant border that a later pass finds has been through the earlier ones, so the result must hold it."""
    if result not in FLOATS and source not in FLOATS and holds(source, constant):
        truncated = truncated_mean(source, max(sizes))
        return Arithmetic(truncated, source, result, constant, source, rounds_passes=True, chains=source == result)
    reducer = Mean("float64", "float64", "float64")
    if result in FLOATS and result != "float64":
        is_short = len(sizes) == 1 and _is_short(source, constant)
        is_exact = is_short and digits_of_sum(source, sizes[0]) <= _FLOAT32_DIGITS
        reducer = Mean("float32", "float32", "float32") if is_exact else NarrowMean("float64", "float64", "float64")
    chains = result in FLOATS and holds(result, constant)
    return Arithmetic(reducer, source, result, constant, rounds_passes=True, chains=chains)


def _is_short(source: DType, constant: float | None) -> bool:
    """Whether every element, the border's included, is an integer of at most 16 bits."""
    return source not in FLOATS and ITEMSIZE[source] <= 2 and holds(source, constant)


def _weights_of(each: Pass) -> Floats:
    return np.frombuffer(each.values or b"")


def _by_runs(op: Filter, constant: float | None) -> Arithmetic | None:
    """Returns the arithmetic for a large footprint of equal weights, as in the mean over a disk."""
    only, source, result = op.passes[0], op.dtype, op.result
    sizes = [axis.size for axis in op.window.axes if axis.size > 1]
    if only.footprint is None or len(sizes) < 2:
        return None
    mask = np.frombuffer(only.footprint, np.bool_)
    weights = _weights_of(only)[mask]
    taps = len(weights)
    bound = max(abs(weights[0]), 1) * taps * 2.0 ** BITS[source]
    is_checkable = _is_short(source, constant) and bound < 2**31
    if not ((weights == weights[0]).all() and math.isfinite(weights[0]) and (result in FLOATS or is_checkable)):
        return None
    if taps < _LEAST_SAVING * len(chains_of(np.argwhere(mask.reshape(sizes)), len(sizes) - 1).buffers):
        return None
    method: Method = "fused" if result in FLOATS else "checked"
    compute: DType = (
        "float32" if method == "checked" and BITS[source] == 8 and bound < 2**_FLOAT32_DIGITS else "float64"
    )
    return Arithmetic(PlainSum(compute, compute), source, result, constant, method=method, adds_runs=True)


def _weighted_floats(source: DType, result: DType, constant: float | None, passes: Sequence[Pass]) -> Arithmetic:
    """A pass would change any constant but 0, which the next one must find as it was."""
    first, *later = passes
    compute: DType = "float64"
    method: Method = "fused"
    if not later and _is_short(source, constant) and tolerance(source, _weights_of(first)) == 0:
        compute = "float32"
    elif _fusing_shows(first, source) or any([_fusing_shows(each, result) for each in later]):
        method = "unfused"
    reducer = PlainSum(compute, compute)
    return Arithmetic(reducer, source, result, constant, method=method, rounds_passes=True, chains=not constant)


def _fusing_shows(each: Pass, source: DType) -> bool:
    """Whether multiply-adds could leave a residue on a flat area, where SciPy's rounded products cancel to 0.

    They leave none if the products are exact, or if the taps are subtracted in pairs before they are weighed.
    """
    weights = _weights_of(each)
    with np.errstate(over="ignore", invalid="ignore"):
        cancels = abs(weights.sum()) < _CANCELLED * np.abs(weights).sum()
    if not cancels:
        return False
    mantissas, _ = np.frexp(weights)
    spare_digits = max(1, _FLOAT64_DIGITS - BITS[source])
    are_products_exact = not (np.ldexp(mantissas, spare_digits) % 1).any()
    is_odd_line = each.footprint is None and len(weights) % 2 == 1 and np.array_equal(weights, -weights[::-1])
    return not (are_products_exact or is_odd_line)


def _weighted_integers(source: DType, result: DType, constant: float | None, passes: Sequence[Pass]) -> Arithmetic:
    """SciPy's truncation depends on the last bits of a float64 sum. So only short integers try float32 first.

    Flat areas that are not 0 all fail that check. With 16 bits, few weights but exact ones stay within the tolerance.
    """
    weights = list(map(_weights_of, passes))
    scales = [float(np.abs(each).max(initial=0)) for each in weights]
    is_whole = all([scale < 2**63 for scale in scales]) and not any([(each % 1).any() for each in weights])
    method: Method = "unfused"
    compute: DType = "float64"
    if source in ("int64", "uint64") and is_whole and holds(source, constant):
        compute = source
    elif _is_short(source, constant) and max([tolerance(source, each) for each in weights]) <= _MOST_TOLERANCE:
        compute, method = "float32", "checked"
    chains = source == result and not constant
    constant_type: DType = compute if compute == source else "float64"
    return Arithmetic(
        PlainSum(compute, compute),
        source,
        result,
        constant,
        constant_type,
        method=method,
        rounds_passes=True,
        chains=chains,
    )


def tolerance_of_runs(arithmetic: Arithmetic, weights: Floats) -> float:
    """Returns the most by which an exact sum, weighed once, differs from SciPy's. Whole weights round nothing."""
    digits = _FLOAT32_DIGITS if arithmetic.reducer.compute == "float32" else _FLOAT64_DIGITS
    share = 4 * 2.0**-digits + 2 * len(weights) * 2.0**-_FLOAT64_DIGITS
    return share * 2.0 ** BITS[arithmetic.source] * float(np.abs(weights).sum()) if (weights % 1).any() else 0.0


def tolerance(dtype: DType, weights: Floats, taps: Integers | int = 1) -> float:
    """Returns the most by which a weighted sum of integers is off in float32, with so many taps to a weight."""
    largest, sizes = max(-integer_range(dtype)[0], integer_range(dtype)[-1]), np.abs(weights) * taps
    bound = largest * float(sizes.sum())
    if not bound < 2**24:
        return math.inf
    finest = 2.0 ** (24 - math.frexp(max(bound, 1))[1])
    if not (weights * finest % 1).any():  # every partial sum is a float32
        return 0.0
    return _FLOAT32_EPSILON * (largest * float(np.cumsum(sizes).sum()) + 4 * bound)
