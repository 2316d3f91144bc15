"""This is all that the kernels ask of a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from slidewin._core import DType, arithmetic_type
from slidewin._cpu.jit import Builder, Scalar, Value, numerics
from slidewin._cpu.jit.builder import Item
from slidewin._cpu.jit.values import is_float, same_width_integer


@dataclass(frozen=True)
class Reducer:
    """By default it is a plain sum. `parameter` is a norm's p, at run time, and `divisor` is given if it `divides`."""

    dtype: DType

    @property
    def overlap(self) -> bool:
        """Whether combining an element twice does no harm."""
        return False

    @property
    def divides(self) -> bool:
        return False

    @property
    def maps_cheaply(self) -> bool:
        """Whether an element may be mapped again for each window that holds it."""
        return True

    @property
    def compute(self) -> Scalar:
        return arithmetic_type(self.dtype)

    @property
    def divisor_type(self) -> Scalar:
        return self.compute

    @property
    def identity(self) -> float:
        return 0

    @property
    def loses_nan(self) -> bool:
        """Whether `combine` may drop a NaN unless it is told to be careful."""
        return self.overlap and is_float(self.compute)

    def padding(self, k: Builder) -> Value:
        """Returns a stored element that maps to `identity`."""
        if not self.identity:
            return k.value(0, self.dtype)
        identity = k.value(self.identity, self.compute)
        return numerics.narrow(self.finalize(identity, None, identity), self.dtype)

    def map(self, element: Value, parameter: Value) -> Value:
        return numerics.widen(element.k.minimum(element, 1) if self.dtype == "bool" else element, self.compute)

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return a + b

    def combine_staged(self, values: Sequence[Value], are_real: Sequence[Value | None]) -> Value:
        """Combines them all, and keeps any NaN. One that is not real repeats another, and must not count again."""
        if not self.overlap:
            values = list(map(_zero_unless, are_real, values))
        total = reduce(partial(self.combine, careful=False), values)
        if self.loses_nan and not total.k.target.max_keeps_nan:  # x86's max keeps a NaN only in its second operand
            bits = total.bits_as(same_width_integer(total.dtype))
            return numerics.ones_where_nan(bits, values[:-1]).bits_as(total.dtype)
        return total

    def merge(self, a: Item, b: Item, careful: bool = True, ordered: bool = False) -> Item:
        """Combines values that may carry an argmax."""
        return (self.combine(a[0], b[0], careful),)

    def finalize(self, total: Value, divisor: numerics.Divisor | None, parameter: Value) -> Value:
        return total


def _zero_unless(condition: Value | None, vector: Value) -> Value:
    """Masks the bits, since choosing by one condition for all lanes would take a branch."""
    if condition is None:
        return vector
    bits = vector.bits_as(same_width_integer(vector.dtype)) if is_float(vector.dtype) else vector
    return (bits & -condition.to(bits.dtype)).bits_as(vector.dtype)
