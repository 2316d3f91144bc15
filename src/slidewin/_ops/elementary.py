"""The plainest operations, which hold a network together: formulas, sums, copies and fills."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from slidewin._core import DType, Form, Shape, with_sizes
from slidewin._ops.base import Dependence, OnShape
from slidewin._ops.formulas import Formula


class _Elementwise(OnShape):
    __slots__ = ()

    def dependence(self, dim: int) -> Dependence:
        return self.index_for_index(dim)


@dataclass(frozen=True, slots=True)
class Pointwise(_Elementwise):
    """It has no inputs, since its step's formula and operands say everything. `elementwise` has such formulas."""

    is_pointwise = True

    def inputs(self) -> tuple[Form, ...]:
        return ()

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class Sum(OnShape):
    """It sums its step's formula along `dims`, which keep one element. A `pair` of formulas has two results."""

    dims: Shape
    count: int = 1
    """This is the number of its results."""

    sums_formula = True

    def inputs(self) -> tuple[Form, ...]:
        return ()

    def results(self) -> tuple[Form, ...]:
        return (Form(self.dtype, with_sizes(self.shape, self.dims, [1] * len(self.dims)), self.order),) * self.count

    def dependence(self, dim: int) -> Dependence:
        return self.index_for_index(dim)._replace(sums=self.count if dim in self.dims else 0)


@dataclass(frozen=True, slots=True)
class Copy(_Elementwise):
    """It moves an array to another of the same shape and dtype."""

    is_copy = True
    output_layouts = "any_lanes"


@dataclass(frozen=True, slots=True)
class Fill(_Elementwise):
    """It gives an array that holds one value throughout."""

    value: float

    def inputs(self) -> tuple[Form, ...]:
        return ()


@dataclass(frozen=True, slots=True)
class Combination(OnShape):
    """It is a formula of so many inputs of one shape and type, in that type's own arithmetic, outside any network."""

    formula: Formula
    count: int

    def inputs(self) -> tuple[Form, ...]:
        return self.results() * self.count
