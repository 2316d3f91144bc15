"""y = epilogue((x - mean) / sqrt(variance + eps)), with a mean and a variance for each row of x.

It must read x once and write y once: the second pass over a row finds it in the cache. The sums are in float64, and of
the distances from the row's first element, so that a large mean costs the variance no precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, arithmetic_type
from slidewin._cpu.jit import Builder, CpuProgram, Float, Frame, Int, KernelPlan, Pointer, Value, access
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.epilogue import Epilogue, Output, cycles_per_vector
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.rows import walk
from slidewin._graph.step import Step
from slidewin._ops.layer_norm import LayerNorm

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
    with walk.each_row(k, frame, args.grid, walk.pointers_to(frame, arrays), arrays) as row:
        mean, variance = _moments(k, row.starts[-1], row.length, lanes, args.inverse_length)
        centre = k.value(mean, compute, lanes)
        scale = k.value(1 / k.intrinsic("sqrt", variance + args.eps), compute, lanes)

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
    (x,), y, fusion = step.inputs, step.output, step.fusion
    arrays, last = [y, *fusion.operands, x], len(y.shape) - 1
    lanes = program.target.vector_bytes // ITEMSIZE[arithmetic_type(x.dtype)]
    (row,) = walk.loops_in_order(arrays, [last])
    assert row.strides[-1] == ITEMSIZE[x.dtype]
    loops = walk.deepened([*walk.loops_in_order(arrays, range(last)), row], len(arrays))
    cycles = walk.vectors_in(loops, lanes) * (_CYCLES_PER_VECTOR + cycles_per_vector(fusion))
    grid = walk.grid_of_rows(loops, cycles, cuts_rows=False)
    schedule = LayerNormSchedule(Output(x.dtype, "unit"), lanes, walk.epilogue_along(row, fusion.formula, arrays[:-1]))
    arguments = LayerNormArguments(grid, step.op.eps, 1 / row.extent)
    program.launch(KernelPlan(program.target, layer_norm, schedule, arguments, 0, grid.tasks, cycles), *arrays)
