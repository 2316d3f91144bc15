"""The largest or smallest element of a window."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from slidewin._core.dtypes import FLOATS
from slidewin._cpu.jit.builder import Item
from slidewin._cpu.jit.numerics import Divisor
from slidewin._cpu.jit.values import BITS, Scalar, Value, is_float
from slidewin._cpu.reducers.base import Reducer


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
        low, high = (0, 1) if self.dtype == "bool" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return int(low if self.largest else high)

    def map(self, element: Value, parameter: Value) -> Value:
        return super().map(element.k.minimum(element, 1) if self.dtype == "bool" else element, parameter)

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
class ShortFloatExtreme(Extreme):
    """16-bit floats, compared as 16-bit integers at twice the lanes of float32.

    Flipping a negative's magnitude orders the bits. A rotation then carries the NaNs from the losing end of
    that order round to the winning end.
    """

    @property
    def compute(self) -> Scalar:
        return "int16"

    @property
    def identity(self) -> float:
        return -(2**15) if self.largest else 2**15 - 1

    maps_cheaply = False

    @property
    def _rotation(self) -> int:
        nans = 0x3FF if self.dtype == "float16" else 0x7F
        return -nans if self.largest else nans

    def map(self, element: Value, parameter: Value) -> Value:
        return _flip_negative(element.to("int16")) + self._rotation

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        return _flip_negative(total - self._rotation).to(self.dtype)


def _flip_negative(bits: Value) -> Value:
    return bits ^ ((bits >> 15) & 0x7FFF)
