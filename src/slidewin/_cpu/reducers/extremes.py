"""These reducers give the largest or smallest element of a window."""

from __future__ import annotations

import math
from dataclasses import dataclass

from slidewin._core import FLOATS, DType, arithmetic_type
from slidewin._core.dtypes import integer_range
from slidewin._cpu.jit import Scalar, Value
from slidewin._cpu.jit.builder import Item
from slidewin._cpu.jit.numerics import Divisor, widen
from slidewin._cpu.jit.values import BITS, is_float, same_width_integer
from slidewin._cpu.reducers.base import Reducer

_MANTISSA_BITS: dict[DType, int] = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


@dataclass(frozen=True)
class Extreme(Reducer):
    largest: bool
    with_argmax: bool = False

    overlap = True

    @property
    def compute(self) -> Scalar:
        if self.dtype in FLOATS:
            return super().compute
        if self.with_argmax and BITS[self.dtype] < 32:
            return "int32"
        return "uint8" if self.dtype == "bool" else self.dtype

    @property
    def identity(self) -> float:
        if self.dtype in FLOATS:
            return -math.inf if self.largest else math.inf
        return integer_range(self.dtype)[0 if self.largest else -1]

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return (a.k.maximum if self.largest else a.k.minimum)(a, b, careful)

    def merge(self, a: Item, b: Item, careful: bool = True, ordered: bool = False) -> Item:
        """Of equals the one with the lowest argmax wins, and of NaNs the highest. `ordered` says that is `b`'s."""
        if len(a) == 1:
            return super().merge(a, b, careful)
        wins = b[0] > a[0] if self.largest else b[0] < a[0]
        minds_nan = careful and is_float(self.compute)
        if not ordered:
            lower = b[1] < a[1]
            wins |= b[0].equals(a[0]) & lower
            if minds_nan:
                wins |= b[0].is_nan() & ~(a[0].is_nan() & lower)
        elif minds_nan:
            wins |= b[0].is_nan()
        return wins.k.select(wins, b[0], a[0]), wins.k.select(wins, b[1], a[1])


@dataclass(frozen=True)
class BitwiseExtreme(Extreme):
    """Floats are compared as integers. That needs no care for NaNs, and 16-bit ones have twice the lanes of float32.

    Flipping a negative's magnitude orders the bits, with NaNs at both ends. A rotation then carries them all to the
    winning end, or to the losing end if they are skipped.
    """

    skips_nan: bool = False

    maps_cheaply = False

    @property
    def _float(self) -> DType:
        """This is the float whose bits are compared. An argmax needs lanes of 32 bits or more."""
        return arithmetic_type(self.dtype) if self.with_argmax else self.dtype

    @property
    def compute(self) -> DType:
        return same_width_integer(self._float)

    @property
    def identity(self) -> float:
        return integer_range(self.compute)[0 if self.largest else -1]

    @property
    def _nans_of_each_sign(self) -> int:
        return 2 ** _MANTISSA_BITS[self._float] - 1

    @property
    def _rotation(self) -> int:
        return self._nans_of_each_sign if self.largest == self.skips_nan else -self._nans_of_each_sign

    def map(self, element: Value, parameter: Value) -> Value:
        if self.with_argmax:
            element = widen(element, self._float) + 0.0  # so that the two zeros tie
        return _flip_negative(element.bits_as(self.compute)) + self._rotation

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        bits = _flip_negative(total - self._rotation)
        if self.skips_nan:  # the identity would be a signalling NaN
            magnitude = integer_range(self.compute)[-1]
            infinity = magnitude - self._nans_of_each_sign
            quiet_nan = infinity + (self._nans_of_each_sign + 1) // 2
            bits = total.k.select((bits & magnitude) > infinity, quiet_nan, bits)
        return bits.bits_as(self._float)


def _flip_negative(bits: Value) -> Value:
    sign_bit = BITS[bits.dtype] - 1
    magnitude = 2**sign_bit - 1
    return bits ^ ((bits >> sign_bit) & magnitude)
