"""The opcodes whose operands and result all have one type, as functions of NumPy arrays.

An approximate instruction is inexact here too, within the error that PTX allows, but not with a GPU's very bits.
"""

import numpy as np

INTEGER = r"[su](16|32|64)"
BITS = r"(pred|b16|b32|b64)"
FLOAT = r"(b?f16(x2)?|f32|f64)"
NUMBER = rf"({INTEGER}|[su]16x2|{FLOAT})"


def flush_subnormals(values):
    """What `.ftz` does to operands and results."""
    return np.where(abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def truncated_quotient(dividend, divisor):
    return (dividend - np.fmod(dividend, divisor)) // divisor


def high_product(a, b):
    exact = a.astype(object) * b.astype(object)
    return exact >> (8 * a.itemsize)


def maximum(a, b):
    """Ignores a NaN, and puts +0 above -0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def minimum(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b))


def keeping_nan(extreme):
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), a + b, extreme(a, b))


def _split(values):
    """A float64 as the sum of two that have half as many digits, so that their products are not rounded."""
    high = (values.view(np.int64) & -(2**27)).view(np.float64)
    return high, values - high


def fused_multiply_add(a, b, c):
    """a * b + c, with the product unrounded. The sum is rounded twice, which matters only next to a tie."""
    if a.dtype != np.float64:
        return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)
    # Dekker's product and Knuth's sum each recover what their rounding lost.
    product = a * b
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    product_error = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    c_share = total - product
    sum_error = (product - (total - c_share)) + (c - c_share)
    error = product_error + sum_error
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def approximate_quotient(dividend, divisor):
    """A GPU multiplies by a scaled reciprocal, so the quotient is rounded twice."""
    top, top_exponent = np.frexp(dividend)
    bottom, bottom_exponent = np.frexp(divisor)
    return np.ldexp(top * (1 / bottom), top_exponent - bottom_exponent)


def approximately(function):
    """`function` of a float32, rounded towards zero: off by up to a whole unit in the last place, and biased."""

    def approximate(values):
        exact = function(values.astype(np.float64))
        nearest = exact.astype(np.float32)
        rounded_away = np.isfinite(nearest) & (abs(nearest) > abs(exact))
        return np.where(rounded_away, np.nextafter(nearest, np.float32(0)), nearest)

    return approximate


def coarse_reciprocal(values):
    """The approximate reciprocal of a float64 reads and writes only the upper 32 bits."""

    def upper_half(values):
        return (values.view(np.int64) & -(2**32)).view(np.float64)

    return upper_half(1 / upper_half(values))


FUNCTIONS = {
    rf"add(\.rn)?(\.ftz)?\.{NUMBER}": np.add,
    rf"sub(\.rn)?(\.ftz)?\.{NUMBER}": np.subtract,
    rf"neg\.{NUMBER}": np.negative,
    rf"abs(\.ftz)?\.{NUMBER}": np.abs,
    rf"max\.{NUMBER}": maximum,
    rf"min\.{NUMBER}": minimum,
    rf"max\.NaN\.{FLOAT}": keeping_nan(maximum),
    rf"min\.NaN\.{FLOAT}": keeping_nan(minimum),
    rf"and\.{BITS}": np.bitwise_and,
    rf"or\.{BITS}": np.bitwise_or,
    rf"xor\.{BITS}": np.bitwise_xor,
    rf"not\.{BITS}": np.invert,
    rf"mul\.lo\.{INTEGER}": np.multiply,
    rf"mul\.hi\.{INTEGER}": high_product,
    rf"mad\.lo\.{INTEGER}": lambda a, b, c: a * b + c,
    rf"div\.{INTEGER}": truncated_quotient,
    rf"rem\.{INTEGER}": np.fmod,
    rf"mul(\.rn)?(\.ftz)?\.{FLOAT}": np.multiply,
    rf"fma\.rn(\.ftz)?\.{FLOAT}": fused_multiply_add,
    r"div\.rn\.f(32|64)": np.divide,
    r"rcp\.rn\.f(32|64)": np.reciprocal,
    r"sqrt\.rn(\.ftz)?\.f(32|64)": np.sqrt,
    r"div\.full\.f32": approximate_quotient,
    r"ex2\.approx(\.ftz)?\.f32": approximately(np.exp2),
    r"rcp\.approx\.ftz\.f64": coarse_reciprocal,
}
