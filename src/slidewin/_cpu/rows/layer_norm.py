"""y = epilogue((x - mean) / sqrt(variance + eps)), with a mean and a variance for each row of x.

It must read x once and write y once: the second pass over a row finds it in the cache. The sums are in float64, and of
the distances from the row's first element, so that a large mean costs the variance no precision.
"""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core import arithmetic_type
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Pointer, Value, access
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.rows import walk
from slidewin._cpu.rows.along_rows import RowSchedule, lower_along_rows
from slidewin._graph.step import Step
from slidewin._ops.layer_norm import LayerNorm

_CYCLES_PER_VECTOR = 6


def layer_norm(k: Builder, frame: Frame, schedule: RowSchedule, args: tuple[Grid[Value], Value, Value]) -> None:
    grid, eps, inverse_length = args
    x, lanes, epilogue, _ = schedule
    compute = arithmetic_type(x.dtype)
    with walk.each_row(k, frame, grid, walk.pointers_to(frame, schedule.arrays), schedule.arrays) as row:
        mean, variance = _moments(k, row.starts[-1], row.length, lanes, inverse_length)
        centre = k.value(mean, compute, lanes)
        scale = k.value(1 / k.intrinsic("sqrt", variance + eps), compute, lanes)

        def normalised(places: Sequence[Pointer], count: Value | None) -> Value:
            return (widen(access.load(k, places[0], lanes, count), compute) - centre) * scale

        walk.finish_row(k, row, epilogue, lanes, normalised)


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


def lower_layer_norm(program: CpuProgram, step: Step[LayerNorm]) -> None:
    lower_along_rows(program, step, layer_norm, _CYCLES_PER_VECTOR, step.op.eps, 1 / step.op.shape[-1])
