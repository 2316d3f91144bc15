"""Turns the indices that a pool found in a piece of its padded input into indices of the whole input, in place.

An index becomes -1 where it names a constant, and where a pool that skips NaNs gave one.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import Buffer, Layout, Shape, Window, arithmetic_type, borders
from slidewin._core.memory import dense_strides
from slidewin._core.window import counting
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Table, Value, access
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import round_even, widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Output
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.rows import walk
from slidewin._graph.cutter import Piece
from slidewin._ops.bordered import Bordered
from slidewin._ops.pool import Pool

INDICES, Y, BASE = range(3)
"""BASE is no array. Its offsets are the share of an index that comes from axes that do nothing."""

_CYCLES_PER_AXIS = 12
_WHOLE_FLOATS = 2.0**52
"""From here up to twice that, a float64's low bits count in ones."""


class ReindexedAxis(NamedTuple, Generic[Int, Table]):
    piece_length: Int
    start: Int
    length: Int
    index_step: Int
    before: Int
    padding: Table
    """This table has the element at each position before the axis, an unused one, and that at each after it."""


class ReindexArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    base: Int
    axes: tuple[ReindexedAxis[Int, Table], ...]
    """The innermost axis comes first."""


def reindex(
    k: Builder, frame: Frame, schedule: tuple[tuple[Output, ...], bool], args: ReindexArguments[Value, Pointer]
) -> None:
    (arrays, skips_nan), lanes = schedule, k.target.vector_bytes // 8
    starts = [*walk.pointers_to(frame, arrays[:BASE]), Pointer(args.base, "int64")]
    with walk.each_row(k, frame, args.grid, starts, arrays) as row:

        def one_vector(first: Value, count: Value | None) -> None:
            places = [start + first * stride for start, stride in zip(row.starts, row.strides, strict=True)]

            def load(array: int) -> Value:
                return moves.load_each(k, [places[array]], lanes, count, arrays[array].spacing, row.strides[array])[0]

            found = load(INDICES)
            is_none = found < 0
            if skips_nan:
                is_none |= widen(load(Y), arithmetic_type(arrays[Y].dtype)).is_nan()
            if count is not None:
                is_none |= ~k.first_lanes(count, lanes, "int64")
            rest, index = k.select(is_none, 0, found), k.iota(lanes, "int64") * row.strides[BASE] + places[BASE].address
            for axis in args.axes:
                above = _quotient(rest, axis.piece_length)
                element = _element_at(k, axis, rest - above * axis.piece_length + axis.start)
                rest, index, is_none = above, index + element * axis.index_step, is_none | (element < 0)
            indices = k.select(is_none, -1, index)
            moves.store_each(k, places[:1], [indices], count, arrays[INDICES].spacing, row.strides[INDICES])

        access.each_vector(k, row.length, lanes, one_vector)


def _quotient(numbers: Value, divisor: Value) -> Value:
    """Divides in float64, since no target divides vectors of integers."""
    offset = numbers.k.value(_WHOLE_FLOATS, "float64")
    as_floats, by = (numbers | offset.bits_as("int64")).bits_as("float64") - offset, divisor.to("float64")
    return round_even((as_floats - (by - 1) * 0.5) * (1 / by))


def _element_at(k: Builder, axis: ReindexedAxis[Value, Pointer], positions: Value) -> Value:
    is_outside = positions.to("uint64") >= axis.length

    def looked_up() -> list[Value]:
        entries = k.minimum(positions, 0) + k.maximum(positions - axis.length + 1, 0) + axis.before
        return [k.select(is_outside, access.gather(k, axis.padding, entries * 8), positions)]

    return k.branch(~k.any(is_outside), lambda: [positions], looked_up, likely=True)[0]


def lower_reindex(
    program: CpuProgram, window: Window, piece: Piece[Pool | Bordered], dims: Shape, skips_nan: bool
) -> None:
    """The piece's indices count through its own padded input, along `dims`, which are among those of the `window`."""
    op, (y, indices), starts = piece.step.op, piece.step.outputs, piece.origin
    padded, mode = (op.on_padded.window, op.mode) if isinstance(op, Bordered) else (op.window, "edge")
    if isinstance(op, Bordered):
        starts = tuple([start - op.window.axis_along(dim).before for dim, start in enumerate(starts)])
    lengths = tuple([axis.length for axis in window.axes])
    steps = dict(zip(window.dims, dense_strides(lengths, tuple(range(len(lengths)))), strict=True))
    idle = {dim: step for dim, step in steps.items() if dim not in dims}
    base = Layout("int64", y.shape, tuple([idle.get(dim, 0) for dim in range(len(y.shape))]))
    arrays: list[Buffer | Layout] = [indices, y, base]
    loops = walk.deepened(walk.loops_in_order(arrays), len(arrays))
    axes: list[ReindexedAxis[int, Numbers]] = []
    for dim in reversed(dims):
        axis, length, start = padded.axis_along(dim), window.shape[dim], starts[dim]
        before, end = max(0, -start), max(length, start + axis.length)
        padding = borders.sources(np.append(counting(-before, 1), counting(length, end)), length, mode)
        axes.append(ReindexedAxis(axis.length, start, length, steps[dim], before, padding))
    cycles = walk.vectors_in(loops, program.target.vector_bytes // 8) * _CYCLES_PER_AXIS * len(axes)
    grid = walk.grid_of_rows(loops, cycles, program.target.threads)
    outputs = *walk.outputs_along(loops[-1], [indices.dtype, y.dtype]), Output("int64", "any")
    arguments = ReindexArguments(grid, sum([starts[dim] * step for dim, step in idle.items()]), tuple(axes))
    plan = KernelPlan(program.target, reindex, (outputs, skips_nan), arguments, 0, grid.tasks, cycles)
    program.launch(plan, indices, y)
