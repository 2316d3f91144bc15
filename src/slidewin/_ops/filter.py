"""SciPy's filters: passes of windows with stride 1, over any number of axes. With no pass, a filter only pads.

    y[o] = Σ_t weight[t] x[o + t - before]

or their mean, or the one of some rank, or the largest or the least of x[o + t - before] + height[t]. The result of each
pass is converted to the type of y as in C, which truncates and wraps round.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from slidewin._core import Axis, DType, Form, Shape, Window
from slidewin._core.borders import Mode
from slidewin._ops.base import Dependence, Operation
from slidewin._ops.formulas import Formula

Kind = Literal["max", "min", "mean", "weighted", "rank"]


class Pass(NamedTuple):
    """A pass slides over these dimensions, which ascend and have no other pass in its term. Its taps are row-major."""

    dims: Shape
    footprint: bytes | None = None
    """This has a bool for each tap. None stands for all the taps of a single dimension."""
    values: bytes | None = None
    """This has a float64 for each tap: its weight or its height."""
    rank: int = 0
    """A rank filter gives the tap that has so many below it."""


class Terms(NamedTuple):
    """A Laplacian is a formula of several terms, each of which is x after some weighted passes of its own.

    The windows are centred, and the formula has the arithmetic of the result's type.
    """

    formula: Formula
    number: int
    """Each term takes an equal share of the filter's passes, in their order."""


@dataclass(frozen=True, slots=True)
class Filter(Operation):
    window: Window
    dtype: DType
    order: Shape
    result: DType
    modes: tuple[Mode, ...]
    """Each axis of the window has its own mode."""
    constant: str
    """`number_in` reads the border's constant from this text."""
    kind: Kind = "max"
    passes: tuple[Pass, ...] = ()
    terms: Terms | None = None

    def inputs(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.window.shape, self.order),)

    def results(self) -> tuple[Form, ...]:
        return (Form(self.result, self.window.out_shape, self.order),)

    def dependence(self, dim: int) -> Dependence:
        border = self.modes[self.window.dims.index(dim)] if dim in self.window.dims else None
        return Dependence(self.window.axis_along(dim), border=border)

    def resized(self, dim: int, axis: Axis) -> Filter:
        return replace(self, window=self.window.resized(dim, axis))


@dataclass(frozen=True, slots=True)
class RankFilter(Filter):
    """It has one pass, over all the dimensions of its window."""


class AxisWindow(NamedTuple):
    """A window of `size` taps slides along a dimension, with so many of them `before` its output."""

    dim: int
    size: int
    before: int
    mode: Mode


class FilterRecipe(NamedTuple):
    """A recipe is a `Filter` for arrays of any shape. Its result has their shape, in C's order."""

    windows: tuple[AxisWindow, ...]
    """Their dimensions ascend."""
    dtype: DType
    result: DType
    constant: str
    kind: Kind
    passes: tuple[Pass, ...]
    terms: Terms | None = None

    def for_shape(self, shape: Shape) -> Filter:
        axes = [
            Axis(shape[dim], shape[dim], size, before=before, after=size - 1 - before)
            for dim, size, before, _ in self.windows
        ]
        window = Window(shape, tuple([each.dim for each in self.windows]), tuple(axes))
        modes, order = tuple([each.mode for each in self.windows]), tuple(range(len(shape)))
        operation = RankFilter if self.kind == "rank" else Filter
        return operation(
            window, self.dtype, order, self.result, modes, self.constant, self.kind, self.passes, self.terms
        )


def number_in(text: str) -> float:
    """An operation holds a constant as its `repr`: as keys, a NaN differs from itself, and -0.0 equals 0."""
    return int(text) if text.lstrip("-").isdigit() else float(text)
