"""A reduction's axes may take several launches. Only the first maps, and only the last finalizes."""

from __future__ import annotations

from dataclasses import dataclass

from slidewin._core import DType
from slidewin._core.dtypes import register
from slidewin._cpu.jit import Builder, Scalar, Value
from slidewin._cpu.jit.numerics import Divisor
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.reducers.base import Reducer


@dataclass(frozen=True)
class PartialReducer(Reducer):
    """This is one launch's share of `whole`, whose identity must be 0."""

    whole: Reducer
    is_first: bool
    is_last: bool

    @property
    def overlap(self) -> bool:
        return self.whole.overlap

    @property
    def divides(self) -> bool:
        return self.is_last and self.whole.divides

    @property
    def compute(self) -> Scalar:
        return self.whole.compute

    @property
    def divisor_type(self) -> Scalar:
        return self.whole.divisor_type

    def padding(self, k: Builder) -> Value:
        return self.whole.padding(k) if self.is_first else super().padding(k)

    def map(self, element: Value, parameter: Value) -> Value:
        return self.whole.map(element, parameter) if self.is_first else element

    def combine(self, a: Value, b: Value, careful: bool) -> Value:
        return self.whole.combine(a, b, careful)

    def finalize(self, total: Value, divisor: Divisor | None, parameter: Value) -> Value:
        return self.whole.finalize(total, divisor, parameter) if self.is_last else total


def between_launches(reducer: Reducer) -> DType:
    """Returns the type of its arithmetic, which may be int128, a type that no other array has."""
    return register(reducer.compute, BITS[reducer.compute] // 8)


def whole_of(reducer: Reducer) -> Reducer:
    return reducer.whole if isinstance(reducer, PartialReducer) else reducer
