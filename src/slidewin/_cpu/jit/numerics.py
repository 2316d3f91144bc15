"""Conversions and elementary functions, written out so that no kernel needs a symbol from a library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Final, NamedTuple

import numpy as np

from slidewin._cpu.jit.values import BITS, Operand, Scalar, Value, ir_type, is_float, same_width_integer


class _Format(NamedTuple):
    mantissa: int
    bias: int
    exp_polynomial: list[float]
    """It serves magnitudes up to ln(2) / 2. That of float32 has the least relative error for its degree: 9.5e-8."""
    tail_terms: int


_FORMATS = {
    "float32": _Format(23, 127, [1, 0.999999707, 0.499991492, 0.166676366, 0.0418979777, 0.00829030718], 10),
    "float64": _Format(52, 1023, [1 / math.factorial(n) for n in range(14)], 23),
}
PAIR: Final = "uint32"
"""A pair is two bfloat16s in one word, with the first in its low half."""
_TAIL_KNEE, _TAIL_END = 4.0, 37.0
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
"""These add up to ln(2). The first is short, so that its product with an exponent is exact."""


def widen(value: Value, dtype: Scalar) -> Value:
    """Returns a stored element as `dtype`. Any byte but 0 is a true bool, which counts as 1."""
    if value.dtype == "bool":
        value = value.k.minimum(value.to("uint8"), 1)
    if value.dtype == "bfloat16":
        value = (value.to("uint32") << 16).bits_as("float32")
    elif value.dtype == "float16":
        value = _from_float16(value)
    elif is_float(dtype) and BITS[value.dtype] < 32:
        value = value.to("int32")
    return value.to(dtype)


def narrow(value: Value, dtype: Scalar) -> Value:
    """Returns `value` as it is stored in `dtype`. Floats round to nearest, ties to even."""
    if value.dtype == dtype:
        return value
    if dtype == "bfloat16":
        # Every NaN here is a bfloat16's or the CPU's own. Its low bits are zero, so rounding leaves it a NaN.
        bits = value.to("float32").bits_as("uint32")
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(dtype)
    if dtype == "float16":
        return _to_float16(value.to("float32"))
    if is_float(value.dtype) and BITS[dtype] < 32:
        value = value.to("int32")
    return value.to(dtype)


def rounded_once(value: Value, dtype: Scalar) -> Value:
    """Rounds a float64 to any float. On the way to 16 bits, an inexact float32 is made odd, so that it is no tie."""
    if BITS[dtype] > 16:
        return value.to(dtype)
    near = value.to("float32")
    back = near.to("float64")
    towards_zero = near.bits_as("uint32") - (abs(back) > abs(value)).to("uint32")
    return narrow(with_plain_nans((towards_zero | back.differs(value).to("uint32")).bits_as("float32")), dtype)


def with_plain_nans(value: Value) -> Value:
    """Clears the low bits of NaNs, which `narrow` could carry into the sign as it rounds to bfloat16."""
    return value.k.select(value.is_nan(), math.nan, value)


def cast(value: Value, dtype: Scalar) -> Value:
    """Converts as `narrow` does, and into integers as C does on x86: truncated and wrapped. What is not 0 is true."""
    if value.dtype in ("float16", "bfloat16") and dtype != value.dtype:
        value = widen(value, "float32")
    if dtype == "bool":
        return cast(value, "uint8").differs(0).to("uint8")
    if is_float(value.dtype) and dtype == "bfloat16":
        value = with_plain_nans(value)
    if is_float(value.dtype) and dtype == "uint64":
        return value.k.select(value < 0, value.to("int64"), value.to("uint64"))
    if is_float(value.dtype) and dtype == "uint32":
        value = value.to("int64")
    return narrow(value, dtype)


def as_pairs(first: Value, second: Value) -> Value:
    """Returns each two floats as the bfloat16s of a `PAIR`."""
    return cast(first, "bfloat16").to(PAIR) | cast(second, "bfloat16").to(PAIR) << 16


def terms_of_pairs(pairs: Value) -> tuple[Value, Value]:
    """Returns the first and the second bfloat16 of each `PAIR`, in float32."""
    return (pairs << 16).bits_as("float32"), (pairs & 0xFFFF_0000).bits_as("float32")


def dot_pairs(a: Value, b: Value, sums: Value) -> Value:
    """Adds the products of two pairs' terms to each float32 sum. The CPUs' own instructions take denormals for 0."""
    k, intrinsic = sums.k, sums.k.target.dot_of_pairs
    if intrinsic is None:
        for a_term, b_term in zip(terms_of_pairs(a), terms_of_pairs(b), strict=True):
            sums = k.multiply_add(a_term, b_term, sums)
        return sums
    halves = f"<{2 * sums.lanes} x bfloat>"
    operands = [f"{halves} {k.assign(f'bitcast {each} to {halves}')}" for each in (a, b)]
    return k.compute(k.call(sums.type, intrinsic, sums, *operands), sums.dtype, sums.lanes)


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _from_float16(value: Value) -> Value:
    k, half = value.k, _half_type(value.lanes)
    if k.target.converts_float16:
        halves = k.assign(f"bitcast {value} to {half}")
        return k.compute(f"fpext {half} {halves} to {ir_type('float32', value.lanes)}", "float32", value.lanes)
    bits = value.to("int32")
    shifted = (bits & 0x7FFF) << 13
    normal = shifted + k.select(shifted >= 0x7C00 << 13, k.value(224 << 23, "int32"), 112 << 23)
    subnormal = ((bits & 0x3FF).to("float32") * 2.0**-24).bits_as("int32")
    return (k.select(shifted < 0x400 << 13, subnormal, normal) | ((bits & 0x8000) << 16)).bits_as("float32")


def _to_float16(value: Value) -> Value:
    k, half = value.k, _half_type(value.lanes)
    if k.target.converts_float16:
        halves = k.assign(f"fptrunc {value} to {half}")
        return k.compute(f"bitcast {half} {halves} to {ir_type('float16', value.lanes)}", "float16", value.lanes)
    magnitude = abs(value)
    bits = magnitude.bits_as("int32")
    normal = k.minimum((bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13, 0x7C00)
    subnormal = (magnitude + 0.5).bits_as("int32") - (126 << 23)  # in [0.5, 1) a float32's last place is 2^-24
    result = k.select(value.is_nan(), 0x7E00, k.select(magnitude < 2.0**-14, subnormal, normal))
    return (result | ((value.bits_as("int32") >> 16) & 0x8000)).to("float16")


def _rounding_constant(dtype: Scalar) -> float:
    """Returns the float whose sum with a small number is rounded to an integer, which its low bits then hold."""
    return 1.5 * 2.0 ** _FORMATS[dtype].mantissa


def round_even(value: Value, is_small: bool = False) -> Value:
    """Returns the nearest integer, for magnitudes below 2^22 in float32 and 2^51 in float64.

    The integer is as wide as the float, or an int32 if it `is_small`.
    """
    integer, constant = same_width_integer(value.dtype), value.k.value(_rounding_constant(value.dtype), value.dtype)
    if is_small and integer != "int32":
        return (value + constant - constant).to("int32")
    return (value + constant).bits_as(integer) - constant.bits_as(integer)


def small_integer_as_float(value: Value) -> Value:
    """Converts an int64 below 2^51 in magnitude. Only AVX-512 and NEON could convert a vector of any."""
    constant = value.k.value(_rounding_constant("float64"), "float64")
    return (value + constant.bits_as("int64")).bits_as("float64") - constant


class Divisor(NamedTuple):
    """With a `reciprocal` that is right to a few units in the last place, a division takes three multiplications."""

    value: Value
    reciprocal: Value | None = None
    needs_no_correction: bool = False


def divide(total: Value, divisor: Divisor, finite: bool = False) -> Value:
    """Returns the quotient: exact if it can be, and otherwise rounded to nearest in all but rare near-ties."""
    k = total.k
    if divisor.reciprocal is None or not (k.target.has_fma or divisor.needs_no_correction):
        return total / divisor.value
    guess = total * divisor.reciprocal
    if divisor.needs_no_correction:
        return guess
    error = k.multiply_add(guess, -divisor.value, total)
    better = k.multiply_add(error, divisor.reciprocal, guess)
    return better if finite else k.select(error.is_nan(), guess, better)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total = x.k.value(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.multiply_add(x, total, coefficient)
    return total


def exp(x: Value, most_digits: int | None = None) -> Value:
    """Returns e^x to about 2 units in the last place, and twice that at the ends of its range.

    It is 0 or inf in the lowest and highest half binade, unless `most_digits` stops it at 2 to the power of ± that.
    """
    k, form = x.k, _FORMATS[x.dtype]
    lowest, highest = (-form.bias, form.bias + 1) if most_digits is None else (-most_digits, most_digits)
    x = k.clamp(x, lowest * math.log(2), highest * math.log(2))
    offset = _rounding_constant(x.dtype) + form.bias  # which leaves the result's exponent in the low bits
    shifted = k.multiply_add(x, 1 / math.log(2), offset)
    power = shifted - offset
    if x.dtype == "float32" and k.target.has_fma:  # ln(2) happens to be within 2e-9 of a float32
        rest = k.multiply_add(power, -math.log(2), x)
    else:
        rest = k.multiply_add(power, -_LN2_LOW, k.multiply_add(power, -_LN2_HIGH, x))
    scale = (shifted.bits_as(same_width_integer(x.dtype)) << form.mantissa).bits_as(x.dtype)
    return _polynomial(rest, form.exp_polynomial) * scale


def normal_cdf(x: Value) -> Value:
    """The tail beyond |x| is exp(-x² / 2) times a smooth function of t = 1 / (|x| + knee), so it is precise far out."""
    k, t = x.k, 1 / (abs(x) + _TAIL_KNEE)
    factor = _polynomial(k.multiply_add(t, 2 * _TAIL_KNEE, -1), _tail_coefficients(_FORMATS[x.dtype].tail_terms))
    tail = exp(x * x * -0.5) * (factor * t)
    return k.select(x > 0, 1 - tail, tail)


def _tail_coefficients(terms: int) -> list[float]:
    """Returns that smooth function over t, as a polynomial in 2 knee t - 1, fitted at Chebyshev's points."""

    def factor(point: float) -> float:
        t = (point + 1) / (2 * _TAIL_KNEE)
        z = (1 / t - _TAIL_KNEE) / math.sqrt(2)
        lost_in_squaring = float(Fraction(z) ** 2 - Fraction(z * z))
        return math.erfc(z) / 2 * math.exp(z * z) * (1 + lost_in_squaring) / t

    lowest = 2 * _TAIL_KNEE / (_TAIL_END + _TAIL_KNEE) - 1
    points = [lowest + (1 - lowest) * math.sin(math.pi * (n + 0.5) / (8 * terms)) ** 2 for n in range(4 * terms)]
    wanted, polynomial = np.array(list(map(factor, points)), np.float64), np.polynomial.Polynomial([0.0])
    for _ in range(2):  # the second fit takes up what the first lost to rounding
        missing = wanted - polynomial(np.array(points, np.float64))
        fitted = np.polynomial.Chebyshev.fit(points, missing, terms - 1, domain=[lowest, 1])
        polynomial += fitted.convert(kind=np.polynomial.Polynomial, domain=[-1, 1])
    return list(polynomial.coef)


def _series(x: Value, coefficient: Callable[[int], float], terms: tuple[int, int]) -> Value:
    """Sums a power series, with the first number of `terms` for float32 and the second for float64."""
    return _polynomial(x, list(map(coefficient, range(terms[x.dtype == "float64"]))))


def expm1(x: Value) -> Value:
    near_zero = x * _series(x, lambda n: 1 / math.factorial(n + 1), terms=(8, 15))
    return x.k.select(abs(x) < 0.5, near_zero, exp(x) - 1)


def erf(x: Value) -> Value:
    def coefficient(n: int) -> float:
        return 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))

    near_zero = x * _series(x * x, coefficient, terms=(7, 13))
    return x.k.select(abs(x) < 0.5, near_zero, x.k.multiply_add(normal_cdf(x * math.sqrt(2)), 2, -1))


def _log_of_positive(x: Value) -> Value:
    """Returns the logarithm of a finite x, from its exponent and the series of 2 atanh((m - 1) / (m + 1))."""
    k, form, integer = x.k, _FORMATS[x.dtype], same_width_integer(x.dtype)
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = k.select(is_tiny, x * 2.0**form.mantissa, x).bits_as(integer)
    binade = (bits - k.value(math.sqrt(0.5), x.dtype).bits_as(integer)) >> form.mantissa
    mantissa = (bits - (binade << form.mantissa)).bits_as(x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = binade.to("int32").to(x.dtype) - k.select(is_tiny, k.value(form.mantissa, x.dtype), 0)
    return k.multiply_add(whole, math.log(2), ratio * _series(ratio * ratio, lambda n: 2 / (2 * n + 1), terms=(5, 11)))


def log(x: Value) -> Value:
    k = x.k
    special = k.select(x.equals(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), _log_of_positive(x), special)


def power(x: Value, exponent: Operand, most_digits: int | None = None) -> Value:
    """Returns x^exponent, for a float64 x ≥ 0 and a positive exponent. `most_digits` means what it does in `exp`."""
    return x.k.select((x > 0) & (x < math.inf), exp(_log_of_positive(x) * exponent, most_digits), x)


def ones_where_nan(bits: Value, floats: Sequence[Value]) -> Value:
    """Returns the integers with all bits set in the lanes where any float is NaN. One comparison looks at two."""
    for first in range(0, len(floats), 2):
        pair = floats[first : first + 2]
        bits = bits.k.select(~pair[0].is_ordered_with(pair[-1]), -1, bits)
    return bits
