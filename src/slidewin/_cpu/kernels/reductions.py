"""The mathematics of each pool: y = leave(combine(enter(x) for x in the window)). Padding enters as `identity`.

A new pooling operator is a class here, and a line in `reduction_for`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slidewin._core.dtypes import FLOATS
from slidewin._core.operations import Pool
from slidewin._cpu.jit import numerics
from slidewin._cpu.jit.builder import Builder, Item
from slidewin._cpu.jit.values import BITS, Value, is_float


@dataclass(frozen=True)
class Reduction:
    """A plain sum. `parameter` is a run-time float64: the p of a norm. `divisor` is given if it `divides`."""

    dtype: str

    overlap = False
    """Whether combining an element twice does no harm."""
    divides = False
    enters_cheaply = True
    """Whether an element may enter again for each window that holds it."""

    @property
    def compute(self) -> str:
        return numerics.arithmetic_type(self.dtype)

    @property
    def divisor_type(self) -> str:
        return self.compute

    @property
    def identity(self) -> float:
        return 0

    @property
    def loses_nan(self) -> bool:
        """Whether `combine` may drop a NaN unless it is told to be careful."""
        return self.overlap and is_float(self.compute)

    def padding(self, k: Builder) -> Value:
        """A stored element that enters as `identity`."""
        identity = k.value(self.identity, self.compute)
        return (
            numerics.narrow(self.leave(identity, None, identity), self.dtype)
            if self.identity
            else k.value(0, self.dtype)
        )

    def enter(self, element: Value, parameter: Value) -> Value:
        return numerics.widen(element, self.compute)

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return a + b

    def merge(self, a: Item, b: Item, careful: bool = True, ordered: bool = False) -> Item:
        """`combine`, for values that may carry marks."""
        return (self.combine(a[0], b[0], careful),)

    def leave(self, total: Value, divisor: Any, parameter: Value) -> Value:
        return total


@dataclass(frozen=True)
class Extreme(Reduction):
    largest: bool
    marked: bool = False

    overlap = True

    @property
    def compute(self) -> str:
        if self.dtype in FLOATS:
            return super().compute
        return "int32" if self.marked and BITS[self.dtype] < 32 else "uint8" if self.dtype == "bool" else self.dtype

    @property
    def identity(self) -> float:
        if self.dtype in FLOATS:
            return -math.inf if self.largest else math.inf
        low, high = (0, 1) if self.dtype == "bool" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return int(low if self.largest else high)

    def enter(self, element: Value, parameter: Value) -> Value:
        return super().enter(element.k.minimum(element, 1) if self.dtype == "bool" else element, parameter)

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return (a.k.maximum if self.largest else a.k.minimum)(a, b, careful)

    def merge(self, a: Item, b: Item, careful: bool = True, ordered: bool = False) -> Item:
        """Of equals the one with the lowest mark wins, and of NaNs the highest. `ordered` says that is `b`'s."""
        if len(a) == 1:
            return super().merge(a, b, careful)
        wins, nans = b[0] > a[0] if self.largest else b[0] < a[0], careful and is_float(self.compute)
        if ordered:
            wins = wins | b[0].is_nan() if nans else wins
        else:
            lower = b[1] < a[1]
            wins = wins | (b[0].equals(a[0]) & lower)
            wins = wins | (b[0].is_nan() & ~(a[0].is_nan() & lower)) if nans else wins
        return wins.k.select(wins, b[0], a[0]), wins.k.select(wins, b[1], a[1])


@dataclass(frozen=True)
class ShortFloatExtreme(Extreme):
    """16-bit floats, compared as 16-bit integers at twice the lanes of float32.

    Flipping a negative's magnitude orders the bits. A rotation then carries the NaNs from the losing end of
    that order round to the winning end.
    """

    @property
    def compute(self) -> str:
        return "int16"

    @property
    def identity(self) -> float:
        return -(2**15) if self.largest else 2**15 - 1

    enters_cheaply = False

    @property
    def _rotation(self) -> int:
        nans = 0x3FF if self.dtype == "float16" else 0x7F
        return -nans if self.largest else nans

    def enter(self, element: Value, parameter: Value) -> Value:
        return _flip_negative(element.to("int16")) + self._rotation

    def leave(self, total: Value, divisor: Any, parameter: Value) -> Value:
        return _flip_negative(total - self._rotation).to(self.dtype)


def _flip_negative(bits: Value) -> Value:
    return bits ^ ((bits >> 15) & 0x7FFF)


@dataclass(frozen=True)
class Mean(Reduction):
    divides = True

    def leave(self, total: Value, divisor: Any, parameter: Value) -> Value:
        return numerics.divide(total, divisor)


@dataclass(frozen=True)
class IntegerMean(Reduction):
    """The sum is exact. In a float with enough digits, the quotient then rounds to the right integer."""

    accumulator: str
    saturates: bool

    divides = True

    @property
    def compute(self) -> str:
        return self.accumulator

    @property
    def divisor_type(self) -> str:
        return "float32" if BITS[self.accumulator] == 16 else self.accumulator

    def leave(self, total: Value, divisor: Any, parameter: Value) -> Value:
        k, limits = total.k, np.iinfo(self.dtype)
        if self.accumulator == "int128":
            mean = _divide_wide(total, divisor.value)
        else:
            mean = numerics.round_even(numerics.divide(numerics.widen(total, self.divisor_type), divisor, finite=True))
        return k.clamp(mean, int(limits.min), int(limits.max)) if self.saturates else mean


def _divide_wide(total: Value, divisor: Value) -> Value:
    """A 128-bit sum over a divisor below 2^32, to nearest even, by long division in 64 bits."""
    k = total.k
    size, by = abs(total), k.value(abs(divisor), "uint64", total.lanes)
    high = (size >> 32).to("uint64")
    low = ((high % by) << 32) | (size.to("uint64") & 0xFFFFFFFF)
    rounds_up = (low % by) * 2 + ((low // by) & 1) > by
    mean = ((high // by).to("int128") << 32) + (low // by).to("int128") + rounds_up.to("int128")
    return k.select((total < 0) ^ (divisor < 0), -mean, mean)


@dataclass(frozen=True)
class Norm(Reduction):
    p: int | None
    """1, 2, or None for any other, which is raised in float64."""

    enters_cheaply = False

    @property
    def compute(self) -> str:
        return super().compute if self.p else "float64"

    def enter(self, element: Value, parameter: Value) -> Value:
        x = super().enter(element, parameter)
        return x * x if self.p == 2 else abs(x) if self.p == 1 else numerics.power(abs(x), parameter)

    def leave(self, total: Value, divisor: Any, parameter: Value) -> Value:
        return (
            total.k.intrinsic("sqrt", total)
            if self.p == 2
            else total
            if self.p == 1
            else numerics.power(total, 1 / parameter)
        )


@dataclass(frozen=True)
class LargestMagnitude(Reduction):
    overlap = True

    def enter(self, element: Value, parameter: Value) -> Value:
        return abs(super().enter(element, parameter))

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return a.k.maximum(a, b, careful)


def reduction_for(op: Pool, marked: bool) -> Reduction:
    if op.reduction in ("max", "min"):
        kind = ShortFloatExtreme if op.dtype in ("float16", "bfloat16") and not marked else Extreme
        return kind(op.dtype, op.reduction == "max", marked)
    if op.reduction == "lp":
        return LargestMagnitude(op.dtype) if op.p == math.inf else Norm(op.dtype, int(op.p) if op.p in (1, 2) else None)
    if op.dtype in FLOATS:
        return Mean(op.dtype)
    digits = BITS[op.dtype] + max(op.window.taps, abs(op.divisor or 0)).bit_length()
    accumulator = "float32" if digits <= 22 else "float64" if digits <= 51 else "int128"
    if digits <= 16:
        accumulator = op.dtype.replace("8", "16")
    return IntegerMean(op.dtype, accumulator, op.divisor is not None)
