"""The sums of one or two formulas of some operands, over any of their axes. It must read each operand once.

Each tile gives sums of its own, of a few hundred terms in a lane. Where several tiles share a result, the same kernel
then adds up theirs, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Buffer, DType, Loop, ceil_div, contiguous, round_up
from slidewin._core.loops import loops_of, merged
from slidewin._cpu.jit import LINE, Builder, CpuProgram, Frame, KernelPlan, Pointer, Value, access
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Output, cycles_per_vector
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.rows import walk
from slidewin._cpu.rows.bands import Bands, Column, with_rows
from slidewin._graph.step import Fusion
from slidewin._ops.formulas import Formula, operand, pair, parts_of

_HEIGHT = 16
_WIDEST, _LONGEST = 1024, 4096
"""Columns of a tile, if its rows are added to each other, and if each is added up."""
_TILE_ELEMENTS = 24 << 10
_FEWEST_ROWS, _MOST_ROWS = 64, 1024


class SumsSchedule(NamedTuple):
    compute: DType
    lanes: int
    formulas: tuple[Formula, ...]
    arrays: tuple[Output, ...]
    """A result for each formula, and then the operands."""
    adds_rows: bool
    """To each other, lane by lane. Otherwise each row gives one sum."""


def sums(k: Builder, frame: Frame, schedule: SumsSchedule, args: tuple[Grid[Value]]) -> None:
    compute, lanes, formulas, arrays, adds_rows = schedule
    with each_tile(k, frame, args[0]) as tile:
        height = _HEIGHT if adds_rows else 1
        bands = Bands(tile, walk.pointers_to(frame, arrays), arrays, len(formulas), (compute, lanes), height)
        if adds_rows:
            _add_rows(bands, formulas, [frame.scratch.of(compute).at(_WIDEST * n) for n in range(len(formulas))])
        else:
            _add_up_each_row(bands, formulas)


def _add_rows(bands: Bands, formulas: Sequence[Formula], totals: Sequence[Pointer]) -> None:
    k, lanes = bands.k, bands.lanes
    zeros = k.value(0, bands.compute, lanes)

    def add(column: Column) -> None:
        running = [k.variable(zeros) for _ in formulas]
        _accumulate(column, formulas, running)
        for total, part in zip(totals, running, strict=True):
            k.store(total.at(column.first), k.load(total.at(column.first), lanes) + part.value)

    def write(first: Value, count: Value | None) -> None:
        for total, corner, result, stride in zip(totals, bands.corners, bands.arrays, bands.strides, strict=False):
            value = narrow(k.load(total.at(first), lanes), result.dtype)
            moves.store_each(k, [corner + first * stride], [value], count, result.spacing, stride)

    with k.loop(bands.length, step=lanes) as (first,):
        for total in totals:
            k.store(total.at(first), zeros)
    with bands.each_band() as band:
        bands.each_column(*band, add)
    access.each_vector(k, bands.length, lanes, write)


def _add_up_each_row(bands: Bands, formulas: Sequence[Formula]) -> None:
    k, lanes = bands.k, bands.lanes
    with bands.each_band() as (corners, _):
        running = [k.variable(0, bands.compute, lanes) for _ in formulas]

        def add(column: Column) -> None:
            is_real = None if column.count is None else k.first_lanes(column.count, lanes, bands.compute)
            _accumulate(column, formulas, running, is_real)

        bands.each_column(corners, 1, add)
        for place, part in zip(corners, running, strict=False):
            (total,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(part.value,)])
            k.store(place, narrow(total, place.dtype))


def _accumulate(
    column: Column, formulas: Sequence[Formula], running: Sequence[Variable], is_real: Value | None = None
) -> None:
    with column.each_row() as (_, operands):
        for formula, part in zip(formulas, running, strict=True):
            k, before = part.k, part.value
            if formula.name == "mul":
                a, b = (emit(term, *operands) if isinstance(term, Formula) else term for term in formula.terms)
                after = k.multiply_add(a, b, before)
            else:
                after = before + emit(formula, *operands)
            part.value = after if is_real is None else k.select(is_real, after, before)


def lower_sums(program: CpuProgram, compute: DType, results: Sequence[Buffer], fusion: Fusion) -> None:
    """The results have one element along each axis that is summed. There are two if the formula is a pair."""
    shape = fusion.operands[0].shape
    spread = [each._replace(shape=shape, strides=_broadcast_strides(each)) for each in results]
    _lower(program, compute, spread, fusion)


def _broadcast_strides(array: Buffer) -> tuple[int, ...]:
    return tuple([stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)])


def _lower(program: CpuProgram, compute: DType, results: Sequence[Buffer], fusion: Fusion) -> None:
    """The results have the operands' shape, and stride 0 along each axis that is summed."""
    loops, count = _loops([*results, *fusion.operands], len(results)), len(results)
    is_summed = [loop.strides[0] == 0 for loop in loops]
    adds_rows = not is_summed[-1]
    dims = _tiles(loops, adds_rows)
    within_tile = len(loops) - (2 if adds_rows else 1)
    slots = tuple([dim.tiles if number == within_tile else dim.extent for number, dim in enumerate(dims)])
    is_final = all([size == 1 for size, summed in zip(slots, is_summed, strict=True) if summed])
    written = results
    if not is_final:
        written = [program.temporary(contiguous(compute, slots)) for _ in results]
        dims = [
            _writing_to(dim, written[0].strides[number], count, number == within_tile)
            for number, dim in enumerate(dims)
        ]

    lanes, arrays = program.target.vector_bytes // ITEMSIZE["float32"], [*written, *fusion.operands]
    outputs = walk.outputs_along(Loop(dims[-1].extent, dims[-1].strides), [array.dtype for array in arrays])
    outputs = with_rows(outputs, dims[-2].strides) if adds_rows else outputs
    schedule = SumsSchedule(compute, lanes, parts_of(fusion.formula), outputs, adds_rows)
    cycles = walk.vectors_in(loops, lanes) * cycles_per_vector(fusion)
    grid, scratch = Grid.of(dims, cycles), count * _WIDEST * ITEMSIZE[compute]
    program.launch(KernelPlan(program.target, sums, schedule, (grid,), scratch, grid.tasks, cycles), *arrays)
    if not is_final:
        strides = zip(*[loop.strides for loop in loops], strict=True)
        in_slots = [each._replace(shape=slots, strides=own) for each, own in zip(results, strides, strict=False)]
        _lower(program, "float64", in_slots, Fusion(sum_of_operands(count), tuple(written)))


def sum_of_operands(count: int) -> Formula:
    return operand(0) if count == 1 else pair(operand(0), operand(1))


def _loops(arrays: Sequence[Buffer], results: int) -> list[Loop]:
    """In the order of the largest operand. If the columns are not summed, the rows are the longest loop that is."""

    def elements(number: int) -> int:
        return math.prod([size for size, stride in zip(arrays[0].shape, arrays[number].strides, strict=True) if stride])

    largest = max(range(results, len(arrays)), key=elements)
    loops = loops_of(arrays[0].shape, (), arrays).values()
    unit = Loop(1, (0,) * len(arrays))
    broadcast_first = sorted(loops, key=lambda loop: -(loop.strides[largest] or math.inf))
    *outer, columns = merged(broadcast_first) or [unit]
    if columns.strides[0]:
        summed = [number for number, loop in enumerate(outer) if not loop.strides[0]]
        longest = max(summed, key=lambda number: outer[number].extent, default=None)
        outer.append(unit if longest is None else outer.pop(longest))
    return walk.deepened([*outer, columns], len(arrays))


def _tiles(loops: Sequence[Loop], adds_rows: bool) -> list[Dim[int]]:
    *outer, lines, columns = loops
    pieces = ceil_div(columns.extent, _WIDEST if adds_rows else _LONGEST)
    width = columns.extent if pieces == 1 else round_up(ceil_div(columns.extent, pieces), LINE)
    height = ceil_div(_TILE_ELEMENTS, width)
    if adds_rows:
        height = min(max(height, _FEWEST_ROWS), _MOST_ROWS)
        height = round_up(ceil_div(lines.extent, ceil_div(lines.extent, height)), _HEIGHT)
    return [*map(Dim.cut, outer), Dim.cut(lines, height), Dim.cut(columns, width)]


def _writing_to(dim: Dim[int], stride: int, results: int, is_summed_in_a_tile: bool) -> Dim[int]:
    """The same dimension, with other results."""
    step, advance = (0, stride) if is_summed_in_a_tile else (stride, stride * dim.size)
    return dim._replace(
        advances=(advance,) * results + dim.advances[results:], strides=(step,) * results + dim.strides[results:]
    )
