"""Every kernel shares this arithmetic."""

from __future__ import annotations

import triton
import triton.language as tl

from slidewin._core import FLOATS, DType, arithmetic_type

LONG_SUM = 64
"""A pool or its gradient sums in float64 if a thread adds more terms than this, so that errors do not pile up."""


def sum_dtype(dtype: DType, is_long: bool = False) -> DType:
    """Returns the type in which a thread adds up values of `dtype`."""
    if dtype not in FLOATS:
        return "int64"
    return "float64" if is_long else arithmetic_type(dtype)


def sum_type(dtype: DType, is_long: bool = False) -> tl.dtype:
    """Returns `sum_dtype` as a type of Triton's."""
    return getattr(tl, sum_dtype(dtype, is_long))


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Returns `value` in a type of at least 32 bits."""
    if value.dtype.primitive_bitwidth < 32:
        value = value.to(tl.float32 if value.dtype.is_floating() else tl.int32)
    return value


@triton.constexpr_function
def _is_packed_wrongly(fill: float, dtype: tl.dtype) -> bool:
    """Whether `tl.load` may spoil this `other`.

    Triton packs copies of a narrow integer into a word by shifting and or-ing, after extending its top bit. That bit
    then floods the copies above the first, which is harmless only if all their bits were ones already.
    """
    if dtype.is_floating() or dtype.primitive_bitwidth >= 32:
        return False
    all_ones = 2**dtype.primitive_bitwidth - 1
    return all_ones // 2 < (int(fill) & all_ones) < all_ones


@triton.jit
def masked_load(pointers: tl.tensor, mask: tl.tensor, fill: tl.constexpr) -> tl.tensor:
    """Returns the values at `pointers`, widened, and `fill` where `mask` is false. Every fill but 0 needs this."""
    if _is_packed_wrongly(fill, pointers.dtype.element_ty):
        # Widening comes first, or Triton would fold the selection back into the load.
        values = tl.where(mask, widen(tl.load(pointers, mask, 0)), fill)
    else:
        values = widen(tl.load(pointers, mask, fill))
    return values


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns `value` rounded to nearest. The GPUs before Hopper cannot turn float64 into bfloat16 in one step."""
    if dtype == tl.bfloat16:
        value = value.to(tl.float32)
    return value.to(dtype)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """This is one operation and not two, which matters: compile time grows with the square of their number."""
    return tl.fma(a.to(total.dtype), tl.broadcast_to(b.to(total.dtype), total.shape), total)


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Multiplies by the reciprocal and corrects by the remainder: a true division's accuracy, with no branch."""
    estimate = dividend * reciprocal
    corrected = multiply_add(multiply_add(-estimate, divisor, dividend), reciprocal, estimate)
    return tl.where(corrected == corrected, corrected, estimate)


@triton.jit
def rounded_quotient(total: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Returns the integer nearest to total / divisor, ties to even. An empty window's 0 / 0 is 0."""
    size, by = tl.abs(total), tl.maximum(tl.abs(divisor), 1)
    quotient = size // by
    quotient += (2 * (size - quotient * by) + (quotient & 1) > by).to(quotient.dtype)
    return tl.where((total < 0) != (divisor < 0), -quotient, quotient)


@triton.jit
def extreme(a: tl.tensor, b: tl.tensor, combine: tl.constexpr) -> tl.tensor:
    """Returns the larger or the smaller, or NaN if either is."""
    if a.dtype != tl.float32:
        result = tl.where(beats(b, a, combine), b, a)
    elif combine == "max":
        result = tl.maximum(a, b, tl.PropagateNan.ALL)
    else:
        result = tl.minimum(a, b, tl.PropagateNan.ALL)
    return result


@triton.jit
def beats(later: tl.tensor, earlier: tl.tensor, combine: tl.constexpr) -> tl.tensor:
    """Whether a later element takes the argmax: the first of equals keeps it, and the last NaN gets it."""
    return (later > earlier if combine == "max" else later < earlier) | (later != later)
