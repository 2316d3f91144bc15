"""What the three kernels for ranks share: the keys that they compare, and the way from keys to a result.

A quantile q of n values lies at the position q (n - 1) among them. So a kernel finds the key at the rank below that,
and unless the position is whole also the next. Where n varies, it also leaves the position's fraction.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

from slidewin._core import FLOATS, DType
from slidewin._core.dtypes import integer_range
from slidewin._cpu.jit import Float, Frame, Int, Pointer, Value
from slidewin._cpu.jit.numerics import cast, rounded_once, widen
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.reducers.extremes import BitwiseExtreme, Extreme
from slidewin._cpu.statistics.tiles import StagedTile, TilePlan


@dataclass(frozen=True)
class FloatKeys(BitwiseExtreme):
    """Floats become integers in the same order. NaNs follow infinity, and only padding has the very largest key."""

    @property
    def infinity(self) -> int:
        return int(self.identity) - 2 * self._nans_of_each_sign

    def map(self, element: Value, parameter: Value) -> Value:
        element = element if element.dtype == self.dtype else widen(element, self.dtype)
        return element.k.minimum(super().map(element, parameter), self.identity - 1)


def keys_of(dtype: DType) -> Extreme:
    return FloatKeys(dtype, largest=False, skips_nan=True) if dtype in FLOATS else Extreme(dtype, largest=False)


class Selection(NamedTuple):
    """This says which keys a kernel finds, and what becomes of them."""

    keys: Extreme
    result: DType
    method: Literal["filter", "median", "quantile"]
    """A filter converts its result as C does. The others round it, and differ in how they interpolate."""
    interpolates: bool = False
    is_counted: bool = False
    """Whether the number of values varies from window to window."""
    skips_nan: bool = False


class Wanted(NamedTuple, Generic[Int, Float]):
    """A window of so many `taps` wants this `rank` and `fraction`. A counted one with enough values follows `q`."""

    taps: Int
    rank: Int
    fraction: Float
    q: Float
    fewest_values: Int


class KeyBuffers(NamedTuple, Generic[Int]):
    """These are offsets in scratch. A buffer that the selection does not need takes no room."""

    lower: Int
    upper: Int
    fractions: Int

    @staticmethod
    def reserved(plan: TilePlan, selection: Selection) -> KeyBuffers[int]:
        itemsizes = plan.itemsize, plan.itemsize * selection.interpolates, 8 * selection.is_counted
        return KeyBuffers(*[plan.reserve(plan.elements * itemsize) for itemsize in itemsizes])


def bytes_per_input(selection: Selection) -> int:
    return BITS[selection.keys.compute] // 8 * (2 + selection.interpolates) + 8 * selection.is_counted


class Found:
    """A kernel leaves its keys here, and then has them written out."""

    def __init__(
        self, frame: Frame, selection: Selection, wanted: Wanted[Value, Value], buffers: KeyBuffers[Value]
    ) -> None:
        self._k, self._selection, self._wanted = frame.k, selection, wanted
        dtypes = selection.keys.compute, selection.keys.compute, "float64"
        places = [(frame.scratch + offset).of(dtype) for offset, dtype in zip(buffers, dtypes, strict=True)]  # type: ignore[arg-type]
        self._buffers: list[Pointer] = places[: 1 + selection.interpolates + selection.is_counted]

    def position_among(self, count: Value) -> tuple[Value, Value]:
        """Returns the rank, in the type of the count, and the fraction. That is NaN if the values are too few."""
        k, values = self._k, count.to("int32")
        position = k.maximum(values - 1, 0).to("float64") * self._wanted.q
        rank = position.to("int32")
        is_enough = values >= self._wanted.fewest_values.to("int32")
        return rank.to(count.dtype), k.select(is_enough, position - rank.to("float64"), math.nan)

    def store(self, offset: Value, *values: Value) -> None:
        """Takes the lower key, and as far as the selection needs them, the upper key and the fraction."""
        for buffer, value in zip(self._buffers, values, strict=True):
            self._k.store(buffer.at(offset), value)

    def raise_by(self, offset: Value, *amounts: Value) -> None:
        """Adds to the keys that have been stored."""
        for buffer, amount in zip(self._buffers, amounts, strict=True):
            buffer[offset] += amount

    def write(self, tile: StagedTile) -> None:
        tile.write(self._buffers, self._result)

    def _result(self, lower: Value, upper: Value | None = None, fraction: Value | None = None) -> Value:
        k, (keys, result, method, *_) = self._k, self._selection
        a = keys.finalize(lower, None, lower)
        if method == "filter":
            return cast(a, result)
        if upper is None:
            return _converted(a, result)
        b = keys.finalize(upper, None, upper)
        fraction = k.value(self._wanted.fraction if fraction is None else fraction, "float64", lower.lanes)
        if result in FLOATS or BITS[a.dtype] < 64:
            between = _between(widen(a, "float64"), widen(b, "float64"), fraction, method == "median")
            if result in FLOATS:
                return rounded_once(between, result)
            rounded = cast(_to_even(k.select(fraction >= 0, between, 0)), a.dtype)
        else:
            rounded = k.select(fraction >= 0, _between_integers(a, b, fraction), 0)
        return _converted(rounded, result)


def _converted(value: Value, result: DType) -> Value:
    """An integer saturates, as an average does."""
    if value.dtype == result or (result == "bool" and value.dtype == "uint8"):
        return value
    if result in FLOATS:
        return rounded_once(widen(value, "float64"), result)
    own, others = integer_range(value.dtype), integer_range(result)  # type: ignore[arg-type]
    return value.k.clamp(value, max(own[0], others[0]), min(own[-1], others[-1])).to(result)


def _between(a: Value, b: Value, fraction: Value, is_median: bool) -> Value:
    """Rounds as NumPy does. Where that overflows, or meets an infinity, the two are weighed apart."""
    k, gap = a.k, b - a
    plain = (a + b) * 0.5 if is_median else k.select(fraction < 0.5, a + gap * fraction, b - gap * (1 - fraction))
    between = k.select(abs(plain) < math.inf, plain, a * (1 - fraction) + b * fraction)
    return k.select(fraction > 0, between, k.select(fraction.equals(0), a, math.nan))


def _between_integers(a: Value, b: Value, fraction: Value) -> Value:
    """A float64 would lose the last bits of these integers, so it holds only their distance from an even one.

    Between 7 and 12 at a half, the even one is 6, the distance 1 + 2.5 rounds to 4, and the result is 10.
    """
    k, odd, gap = a.k, (a & 1).to("uint64"), (b - a).to("uint64")
    share = _to_even(odd.to("float64") + gap.to("float64") * k.select(fraction > 0, fraction, 0))
    rise = k.minimum(k.minimum(share, 2.0**64 - 2.0**11).to("uint64"), k.maximum(gap, gap + odd)) - odd
    halfway = (gap >> 1) + (gap & (odd + (gap >> 1)) & 1)
    return a + k.select(fraction.equals(0.5), halfway, k.select(fraction > 0, rise, 0)).to(a.dtype)


def _to_even(value: Value) -> Value:
    """Rounds to a whole float64. A larger one than 2⁵² is whole already."""
    k, magnitude = value.k, abs(value)
    rounded = k.select(magnitude < 2.0**52, magnitude + 2.0**52 - 2.0**52, magnitude)
    return k.select(value < 0, -rounded, rounded)
