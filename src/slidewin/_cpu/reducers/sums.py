"""These reducers give the sum, the count or the average of a window."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from slidewin._core import DType
from slidewin._core.dtypes import integer_range
from slidewin._cpu.jit import Builder, Scalar, Value, numerics
from slidewin._cpu.jit.frame import fail
from slidewin._cpu.jit.values import BITS, is_signed
from slidewin._cpu.reducers.base import Reducer

_ROUNDED_DIGITS = {"float32": 22, "float64": 51}
"""`numerics.round_even` holds up to so many binary digits."""
_TRUNCATED_DIGITS = {"float32": 20, "float64": 49}
"""`TruncatedMean` is exact up to so many."""
_COMMON_TERM_DIGITS = 8
"""All windows whose number of terms fits in so many binary digits share a kernel."""


@dataclass(frozen=True)
class PlainSum(Reducer):
    accumulator: Scalar
    becomes_bfloat16: bool = field(default=False, kw_only=True)
    """Whether floats of another type are summed into bfloat16, whose rounding could lose one of their NaNs."""

    @property
    def compute(self) -> Scalar:
        return self.accumulator

    def map(self, element: Value, parameter: Value) -> Value:
        term = super().map(element, parameter)
        return numerics.with_plain_nans(term) if self.becomes_bfloat16 else term


@dataclass(frozen=True)
class SkippingSum(PlainSum):
    def map(self, element: Value, parameter: Value) -> Value:
        term = super().map(element, parameter)
        return term.k.select(term.is_nan(), 0, term)


@dataclass(frozen=True)
class Count(PlainSum):
    """It counts the floats that are not NaN."""

    def padding(self, k: Builder) -> Value:
        return numerics.narrow(k.value(math.nan, "float32"), self.dtype)

    def map(self, element: Value, parameter: Value) -> Value:
        number = Reducer(self.dtype).map(element, parameter)
        return number.k.select(number.is_nan(), number.k.value(0, self.compute), 1)


@dataclass(frozen=True)
class Mean(PlainSum):
    quotient: Scalar
    """The sum is divided in this type."""

    divides = True

    @property
    def divisor_type(self) -> Scalar:
        return self.quotient

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        assert divisor is not None
        return numerics.divide(numerics.widen(total, divisor.value.dtype), divisor)


@dataclass(frozen=True)
class RoundedMean(Mean):
    """The sum of integers is exact. In a float with enough digits, the quotient then rounds to the right integer."""

    saturates_to: DType | None

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        assert divisor is not None
        if self.quotient == "int128":
            mean = _divide_wide(total, divisor.value, rounds=True)
        else:
            quotient = numerics.divide(numerics.widen(total, self.quotient), divisor, finite=True)
            mean = numerics.round_even(quotient, is_small=self.accumulator == "int32")
        if self.saturates_to is None:
            return mean
        values, bound = integer_range(self.saturates_to), 2 ** (BITS[mean.dtype] - 1)
        return total.k.clamp(mean, max(values[0], -bound), min(values[-1], bound - 1))


@dataclass(frozen=True)
class SmallValuesMean(RoundedMean):
    """It averages 64-bit integers of at most so many binary `digits`, usually 43. Any other makes its launch fail."""

    digits: int

    def map(self, element: Value, parameter: Value) -> Value:
        k, number = element.k, element.to("int64")
        excess = (number + 2**self.digits) >> (self.digits + 1) if is_signed(self.dtype) else element >> self.digits
        with k.when(~k.are_equal(excess, k.value(0, excess.dtype, excess.lanes))):
            fail(k)
        return number

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        return super().finalize(numerics.small_integer_as_float(total), divisor, parameter)


@dataclass(frozen=True)
class TruncatedMean(Mean):
    """It rounds a mean of integers toward zero. A slightly raised reciprocal lifts only exact quotients."""

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        assert divisor is not None
        if divisor.reciprocal is None:
            return _divide_wide(total, divisor.value, rounds=False)
        excess = 2.0 ** -(_TRUNCATED_DIGITS[self.quotient] + 1)
        return numerics.widen(total, self.quotient) * (divisor.reciprocal * (1 + excess))


def _divide_wide(total: Value, divisor: Value, rounds: bool) -> Value:
    """Divides a 128-bit sum by less than 2^32, to nearest even or else toward zero. Most sums fit a float64."""
    k, size = total.k, abs(total)

    def in_floats() -> list[Value]:
        quotient = total.to("int64").to("float64") / divisor.to("int64").to("float64")
        return [(numerics.round_even(quotient) if rounds else quotient.to("int64")).to("int128")]

    def by_long_division() -> list[Value]:
        by, high = k.value(abs(divisor), "uint64", total.lanes), (size >> 32).to("uint64")
        low = ((high % by) << 32) | (size.to("uint64") & 0xFFFFFFFF)
        mean = ((high // by).to("int128") << 32) + (low // by).to("int128")
        if rounds:
            twice_remainder, is_odd = (low % by) * 2, (low // by) & 1
            mean += (twice_remainder + is_odd > by).to("int128")
        return [k.select((total < 0) ^ (divisor < 0), -mean, mean)]

    is_large = size >= 2 ** _TRUNCATED_DIGITS["float64"]
    return k.branch(~(k.any(is_large) if total.lanes > 1 else is_large), in_floats, by_long_division, likely=True)[0]


def digits_of_sum(dtype: DType, terms: int) -> int:
    return BITS[dtype] + terms.bit_length()


def exact_accumulator(dtype: DType, digits: int) -> Scalar | None:
    """Returns the narrowest integer of at most 32 bits that holds a sum."""
    if digits <= 16:
        return "int16" if is_signed(dtype) else "uint16"
    return "int32" if digits <= 31 else None


def _quotient_type(digits: int, most_digits: dict[str, int]) -> Scalar:
    if digits <= most_digits["float32"]:
        return "float32"
    return "float64" if digits <= most_digits["float64"] else "int128"


def rounded_mean(dtype: DType, terms: int, saturates_to: DType | None) -> RoundedMean:
    digits = digits_of_sum(dtype, terms)
    quotient = _quotient_type(digits, _ROUNDED_DIGITS)
    return RoundedMean(dtype, exact_accumulator(dtype, digits) or quotient, quotient, saturates_to)


def small_values_mean(dtype: DType, terms: int, saturates_to: DType | None) -> SmallValuesMean:
    digits = _ROUNDED_DIGITS["float64"] - max(terms.bit_length(), _COMMON_TERM_DIGITS)
    return SmallValuesMean(dtype, "int64", "float64", saturates_to, digits)


def truncated_mean(dtype: DType, terms: int) -> TruncatedMean:
    digits = digits_of_sum(dtype, terms)
    quotient = _quotient_type(digits, _TRUNCATED_DIGITS)
    return TruncatedMean(dtype, exact_accumulator(dtype, digits) or quotient, quotient)
