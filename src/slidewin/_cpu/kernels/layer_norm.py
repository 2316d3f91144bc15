"""y = epilogue((x - mean) / sqrt(variance + eps)), with a mean and a variance for each row of x.

It must read x once and write y once: the second pass over a row finds it in the cache. The sums are in float64, and of
the distances from the row's first element, so that a large mean costs the variance no precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core.dtypes import ITEMSIZE, arithmetic_type
from slidewin._core.program import Buffer, Program
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Float, Frame, Int
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Pointer, Value
from slidewin._cpu.loops import rows
from slidewin._cpu.loops.epilogue import Epilogue, Fusion, Output
from slidewin._cpu.loops.grid import Grid

_CYCLES_PER_VECTOR = 6


class LayerNormSchedule(NamedTuple):
    x: Output
    lanes: int
    epilogue: Epilogue


class LayerNormArguments(NamedTuple, Generic[Int, Float]):
    grid: Grid[Int]
    eps: Float
    inverse_length: Float


def layer_norm(k: Builder, frame: Frame, schedule: LayerNormSchedule, args: LayerNormArguments[Value, Value]) -> None:
    x, lanes, epilogue = schedule
    arrays, compute = (*epilogue.outputs, x), arithmetic_type(x.dtype)
    with rows.each_row(k, frame, args.grid, rows.pointers_to(frame, arrays), arrays) as row:
        mean, variance = _moments(k, row.starts[-1], row.length, lanes, args.inverse_length)
        centre = k.value(mean, compute, lanes)
        scale = k.value(1 / k.intrinsic("sqrt", variance + args.eps), compute, lanes)

        def normalised(places: Sequence[Pointer], count: Value | None) -> Value:
            return (widen(access.load(k, places[0], lanes, count), compute) - centre) * scale

        rows.finish_row(k, row, epilogue, lanes, normalised)


def _moments(k: Builder, start: Pointer, length: Value, lanes: int, inverse_length: Value) -> tuple[Value, Value]:
    origin = widen(k.load(start), "float64")
    sums, squares = k.variable(0, "float64", lanes), k.variable(0, "float64", lanes)

    def add(first: Value, count: Value | None) -> None:
        distance = widen(access.load(k, start.at(first), lanes, count), "float64") - origin
        if count is not None:
            distance = k.select(k.first_lanes(count, lanes, "float64"), distance, 0)
        sums.value += distance
        squares.value = k.multiply_add(distance, distance, squares.value)

    access.each_vector(k, length, lanes, add)
    (totals,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(sums.value,), (squares.value,)])
    means = totals * inverse_length
    shift = means.lane(0)
    return origin + shift, k.maximum(0, means.lane(1) - shift * shift)


def lower_layer_norm(
    program: Program[KernelPlan], target: Target, eps: float, x: Buffer, y: Buffer, fusion: Fusion
) -> None:
    """Rows run along the last axis, which must be contiguous in x."""
    arrays, last = [y, *fusion.operands, x], len(y.shape) - 1
    lanes = target.vector_bytes // ITEMSIZE[arithmetic_type(x.dtype)]
    (row,) = rows.loops_in_order(arrays, [last])
    assert row.strides[-1] == ITEMSIZE[x.dtype]
    loops = rows.deepened([*rows.loops_in_order(arrays, range(last)), row], len(arrays))
    cycles = rows.vectors_in(loops, lanes) * (_CYCLES_PER_VECTOR + fusion.cycles_per_vector)
    grid = rows.grid_of_rows(loops, cycles, cuts_rows=False)
    schedule = LayerNormSchedule(Output(x.dtype, "unit"), lanes, rows.epilogue_along(row, fusion.formula, arrays[:-1]))
    arguments = LayerNormArguments(grid, eps, 1 / row.extent)
    program.launch(KernelPlan(target, layer_norm, schedule, arguments, 0, grid.tasks, cycles), *arrays)
