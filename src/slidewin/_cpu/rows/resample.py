"""Resampling along one axis, which serves interpolation and the padding that repeats elements.

    y[.., o, ..] = epilogue(Σ_t weight[t, o] x[.., index[t, o], ..])

It must read x once and write y once. The tables are walked like two more arrays, which move only with that axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core import ITEMSIZE, Buffer, DType, Layout, arithmetic_type, opaque, with_sizes
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Table, Value, access
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Epilogue, Output, cycles_per_vector
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.rows import walk
from slidewin._graph.step import Step
from slidewin._ops.resample import Resample, Taps

X, OFFSETS, WEIGHTS = range(-3, 0)
"""These are the last arrays of the walk. y and the epilogue's operands come first."""

_CYCLES_PER_TAP = 2


class ResampleSchedule(NamedTuple):
    sources: tuple[Output, ...]
    """The sources are x, the table of offsets and the table of weights."""
    lanes: int
    taps: int
    is_weighted: bool
    """Whether there is more to do than to copy one tap."""
    gathers: bool
    """Whether the lanes run along the resampled axis."""
    epilogue: Epilogue


class ResampleArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    outputs: Int
    offsets: Table
    weights: Table


def resample(k: Builder, frame: Frame, schedule: ResampleSchedule, args: ResampleArguments[Value, Pointer]) -> None:
    (x, *_), lanes, taps, is_weighted, gathers, epilogue = schedule
    arrays, compute = (*epilogue.outputs, *schedule.sources), args.weights.dtype
    starts = [*walk.pointers_to(frame, arrays[:OFFSETS]), args.offsets, args.weights]
    with walk.each_row(k, frame, args.grid, starts, arrays) as row:

        def entries(table: Pointer, count: Value | None = None) -> list[Value]:
            places = [table.at(args.outputs * tap) for tap in range(taps)]
            return access.load_each(k, places, lanes if gathers else 1, count, None)

        of_row = None if gathers else [entries(table) for table in row.starts[OFFSETS:]]

        def weighted_sum(places: Sequence[Pointer], count: Value | None) -> Value:
            offsets, weights = of_row or [entries(table, count) for table in places[1:]]
            if gathers:  # a lane past the count has offset 0
                values = [access.gather(k, places[0], offset) for offset in offsets]
            else:
                moved = [places[0] + offset.to("int64") for offset in offsets]
                values = moves.load_each(k, moved, lanes, count, x.spacing, row.strides[X])
            values = [widen(value, compute) for value in values]
            total = values[0] * weights[0] if is_weighted else values[0]
            for value, weight in zip(values[1:], weights[1:], strict=True):
                total = k.multiply_add(value, weight, total)
            return total

        walk.finish_row(k, row, epilogue, lanes, weighted_sum)


@opaque
def _tables(taps: Taps, stride: int, compute: DType) -> tuple[NDArray[np.generic], NDArray[np.generic], bool]:
    """Returns the offsets and the weights, and whether there is more to do than to copy one tap."""
    offsets, is_weighted = taps.indices * stride, taps.terms > 1 or bool((taps.weights != 1).any())
    return offsets.astype("int32" if offsets.max() < 1 << 31 else "int64"), taps.weights.astype(compute), is_weighted


def lower_resample(program: CpuProgram, step: Step[Resample]) -> None:
    op, (x,), y, fusion = step.op.taps, step.inputs, step.output, step.fusion
    compute, dim = arithmetic_type(x.dtype), (op.dim,)
    lanes, taps = program.target.vector_bytes // ITEMSIZE[compute], op.terms
    offsets, weights, is_weighted = _tables(op, x.strides[op.dim], compute)
    offset_type = cast(DType, offsets.dtype.name)

    def table(dtype: DType) -> Layout:
        return Layout(dtype, y.shape, with_sizes((0,) * len(y.shape), dim, [ITEMSIZE[dtype]]))

    sources = [Layout(x.dtype, y.shape, with_sizes(x.strides, dim, [0])), table(offset_type), table(compute)]
    arrays: list[Buffer | Layout] = [y, *fusion.operands, *sources]
    loops = walk.deepened(walk.loops_in_order(arrays), len(arrays))
    gathers = loops[-1].strides[WEIGHTS] != 0
    per_tap = _CYCLES_PER_TAP * (lanes // 2 if gathers else 1)
    cycles = walk.vectors_in(loops, lanes) * (taps * per_tap + cycles_per_vector(fusion))
    grid = walk.grid_of_rows(loops, cycles, program.target.threads)
    along = walk.outputs_along(loops[-1], [array.dtype for array in arrays])
    schedule = ResampleSchedule(along[X:], lanes, taps, is_weighted, gathers, Epilogue(fusion.formula, along[:X]))
    arguments = ResampleArguments(grid, op.outputs, offsets, weights)
    program.launch(
        KernelPlan(program.target, resample, schedule, arguments, 0, grid.tasks, cycles), y, *fusion.operands, x
    )
