"""Over fixed windows, an average's divisor is one number, or a factor for each axis that is less near its ends."""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core import FLOATS
from slidewin._cpu.jit import Builder, Float, Int, Pointer, Scalar, Table, Value
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import Divisor
from slidewin._cpu.jit.values import is_float
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.partial import PartialReducer
from slidewin._cpu.window.pool.profiles import Profile, plan_profiles, read_profiles
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.schedule import Position
from slidewin._ops.pool import Pool, TapCounting


class Divisors(NamedTuple, Generic[Int, Float, Table]):
    value: Int
    reciprocal: Float
    factors: tuple[Profile[Int, Table], ...] | None
    """Where the divisor varies, each axis has a factor. Dividing is then cheaper than building a reciprocal."""


def divisor_at(
    k: Builder,
    divisors: Divisors[Value, Value, Pointer],
    dtype: Scalar,
    needs_no_correction: bool,
    position: Position,
    lanes: int,
    *within: int,
) -> Divisor:
    """The last arguments are those of `read_profiles`."""
    if divisors.factors is None:
        value = divisors.value.to(dtype)
        reciprocal = divisors.reciprocal.to(dtype) if is_float(dtype) else None
        return Divisor(value, reciprocal, needs_no_correction)
    depth, rows, columns = (factor.to(dtype) for factor in read_profiles(k, divisors.factors, position, lanes, *within))
    return Divisor(depth * columns * rows)


def plan_divisors(
    plan: StencilPlan, op: Pool, reducer: Reducer, divides_elements: bool
) -> tuple[Divisors[int, float, Numbers], bool]:
    """Returns the divisors of staged elements or else of sums, and whether their reciprocal needs no correction."""
    factors = None
    if op.divisor_varies:
        if isinstance(reducer, PartialReducer):  # the launch slides along one axis, but divides for them all
            plan = plan.with_axes_of(op.window)
        dtype = "int64" if reducer.divisor_type == "int128" else reducer.divisor_type
        spans_pixels = plan.scratch.inputs[0].dense if divides_elements else plan.traversal.flat
        factors = plan_profiles(plan.placement, TapCounting.counts, [op.tap_counting] * 3, dtype, spans_pixels)
    value = op.divisor or op.window.taps
    # A power of two has an exact reciprocal, and an integer over an odd number is never near a tie.
    needs_no_correction = value.bit_count() == 1 or (op.result_type not in FLOATS and value % 2 == 1)
    return Divisors(value, 1 / value, factors), needs_no_correction
