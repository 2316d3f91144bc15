"""The sums of one or two formulas of some operands, over any of their axes. It must read each operand once.

Each tile gives sums of its own, of a few hundred terms in a lane. Where several tiles share a result, each has a slot
in a temporary, and the same kernel then adds up the slots in float64. The shapes alone decide the order of the terms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from slidewin._core import (
    ITEMSIZE,
    Buffer,
    DType,
    Loop,
    as_float,
    ceil_div,
    contiguous,
    maximum,
    minimum,
    round_up,
    select,
    views,
)
from slidewin._core.loops import loops_of, merged
from slidewin._cpu.jit import LINE, Builder, CpuProgram, Frame, KernelPlan, Pointer, Value, access
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.balance import Span, finer_cut
from slidewin._cpu.loops.epilogue import cycles_per_vector
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.rows import walk
from slidewin._cpu.rows.bands import BandSchedule, BandWalk, Column, with_rows
from slidewin._graph.step import Fusion
from slidewin._ops.formulas import Formula, operand, pair, parts_of
from slidewin._runtime.machine import FEW_THREADS

_HEIGHT = 16
"""So many rows are added to each other in registers, before their sum goes to the totals in scratch."""
_WIDEST, _LONGEST = 1024, 4096
"""A tile has at most so many columns: the first if its rows are added to each other, the second if each is added up."""
_TILE_ELEMENTS = 24 << 10
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
"""With fewer rows to add to each other the slots would be large, and with more a sum in float32 would lose digits."""


def sums(k: Builder, frame: Frame, schedule: BandSchedule, args: tuple[Grid[Value], Value]) -> None:
    """Bands of several rows are added to each other, lane by lane. A band of one row gives one sum."""
    grid, factor = args
    with each_tile(k, frame, grid) as tile:
        bands = BandWalk(frame, tile, schedule)
        if schedule.height > 1:
            _add_rows(bands, frame.scratch.of(schedule.compute), factor)
        else:
            _add_up_each_row(bands, factor)


def _add_rows(bands: BandWalk, scratch: Pointer, factor: Value) -> None:
    k, (compute, lanes, _, formulas, arrays) = bands.k, bands.schedule
    totals = [scratch.at(_WIDEST * number) for number in range(len(formulas))]
    zeros = k.value(0, compute, lanes)

    def add(column: Column) -> None:
        running = [k.variable(zeros) for _ in formulas]
        _accumulate(bands, column, running)
        for total, part in zip(totals, running, strict=True):
            k.store(total.at(column.first), k.load(total.at(column.first), lanes) + part.value)

    def write(first: Value, count: Value | None) -> None:
        for total, corner, result, stride in zip(totals, bands.corners, arrays, bands.strides, strict=False):
            value = narrow(k.load(total.at(first), lanes) * factor, result.dtype)
            moves.store_each(k, [corner + first * stride], [value], count, result.spacing, stride)

    with k.loop(bands.length, step=lanes) as (first,):
        for total in totals:
            k.store(total.at(first), zeros)
    with bands.each_band() as band:
        bands.each_column(*band, add)
    access.each_vector(k, bands.length, lanes, write)


def _add_up_each_row(bands: BandWalk, factor: Value) -> None:
    k, (compute, lanes, _, formulas, _) = bands.k, bands.schedule
    with bands.each_band() as (corners, rows):
        running = [k.variable(0, compute, lanes) for _ in formulas]

        def add(column: Column) -> None:
            is_real = None if column.count is None else k.first_lanes(column.count, lanes, compute)
            _accumulate(bands, column, running, is_real)

        bands.each_column(corners, rows, add)
        for place, part in zip(corners, running, strict=False):
            (total,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(part.value,)])
            k.store(place, narrow(total * factor, place.dtype))


def _accumulate(bands: BandWalk, column: Column, running: Sequence[Variable], is_real: Value | None = None) -> None:
    """Adds each formula's terms in a column to its running sum, in all lanes or where `is_real`."""
    with bands.each_row(column) as (_, operands):
        for formula, part in zip(bands.schedule.formulas, running, strict=True):
            before = part.value
            if formula.name == "mul":
                a, b = (emit(term, *operands) if isinstance(term, Formula) else term for term in formula.terms)
                after = bands.k.multiply_add(a, b, before)
            else:
                after = before + emit(formula, *operands)
            part.value = after if is_real is None else bands.k.select(is_real, after, before)


def lower_sums(
    program: CpuProgram, compute: DType, results: Sequence[Buffer], fusion: Fusion, factor: float = 1
) -> None:
    """Each result is broadcast against the operands along the axes that are summed. A pair of formulas has two.

    The sums are multiplied by `factor`, which is no part of the kernel's code, so means of all sizes share a kernel.
    """
    results, count = [views.broadcast(result, fusion.operands[0].shape) for result in results], len(results)
    loops = _loops(results, fusion.operands)
    adds_rows = loops[-1].strides[0] != 0
    lanes = program.target.vector_bytes // ITEMSIZE["float32"]
    cycles = walk.vectors_in(loops, lanes) * cycles_per_vector(fusion)
    dims = _tiles(loops, adds_rows)
    if program.target.threads > FEW_THREADS:
        dims = _for_many_threads(program.target.threads, cycles, loops, dims, adds_rows)
    within_tile = len(loops) - (2 if adds_rows else 1)
    slots = tuple([dim.tiles if number == within_tile else dim.extent for number, dim in enumerate(dims)])
    needs_slots = any([size > 1 and not loop.strides[0] for size, loop in zip(slots, loops, strict=True)])
    written = results
    if needs_slots:
        written = [program.temporary(contiguous(compute, slots)) for _ in results]
        dims = [
            _writing_to(dim, written[0].strides[number], count, number == within_tile)
            for number, dim in enumerate(dims)
        ]

    arrays = [*written, *fusion.operands]
    outputs = walk.outputs_along(Loop(dims[-1].extent, dims[-1].strides), [array.dtype for array in arrays])
    outputs = with_rows(outputs, dims[-2].strides) if adds_rows else outputs
    schedule = BandSchedule(compute, lanes, _HEIGHT if adds_rows else 1, parts_of(fusion.formula), outputs)
    grid, scratch = Grid.of(dims, cycles, program.target.threads), count * _WIDEST * ITEMSIZE[compute]
    arguments = grid, 1.0 if needs_slots else as_float(factor)
    program.launch(KernelPlan(program.target, sums, schedule, arguments, scratch, grid.tasks, cycles), *arrays)
    if needs_slots:
        strides = zip(*[loop.strides for loop in loops], strict=True)
        totals = [result._replace(shape=slots, strides=own) for result, own in zip(results, strides, strict=False)]
        lower_sums(program, "float64", totals, Fusion(sum_of_operands(count), tuple(written)), factor)


def sum_of_operands(count: int) -> Formula:
    """Returns the formula with which `lower_sums` adds up one array, or each of two."""
    return operand(0) if count == 1 else pair(operand(0), operand(1))


def _loops(results: Sequence[Buffer], operands: Sequence[Buffer]) -> list[Loop]:
    """Returns loops in the order of the largest operand. If columns are not summed, rows are the longest that is."""
    arrays = [*results, *operands]
    largest = arrays.index(max(operands, key=views.distinct_elements))
    loops = loops_of(results[0].shape, (), arrays).values()
    unit = Loop(1, (0,) * len(arrays))
    broadcast_first = sorted(loops, key=lambda loop: (loop.strides[largest] != 0, -loop.strides[largest]))
    *outer, columns = merged(broadcast_first) or [unit]
    if columns.strides[0]:
        summed = [number for number, loop in enumerate(outer) if not loop.strides[0]]
        longest = max(summed, key=lambda number: outer[number].extent, default=None)
        outer.append(unit if longest is None else outer.pop(longest))
    return walk.deepened([*outer, columns], len(arrays))


def _tiles(loops: Sequence[Loop], adds_rows: bool) -> list[Dim[int]]:
    *outer, rows, columns = loops
    pieces = ceil_div(columns.extent, _WIDEST if adds_rows else _LONGEST)
    width = select(pieces == 1, columns.extent, round_up(ceil_div(columns.extent, pieces), LINE))
    height = ceil_div(_TILE_ELEMENTS, width)
    if adds_rows:
        height = minimum(maximum(height, _FEWEST_ROWS), _MOST_ROWS)
        height = round_up(ceil_div(rows.extent, ceil_div(rows.extent, height)), _HEIGHT)
    return [*map(Dim.cut, outer), Dim.cut(rows, height), Dim.cut(columns, width)]


def _for_many_threads(
    threads: int, cycles: float, loops: Sequence[Loop], dims: Sequence[Dim[int]], adds_rows: bool
) -> list[Dim[int]]:
    """Cuts tiles further along the one of their two dimensions that they do not sum."""
    dims, (free, unit, overhead) = list(dims), (-1, LINE // 2, LINE // 4) if adds_rows else (-2, 1, 0)
    others = math.prod([dim.tiles for dim in dims]) // dims[free].tiles
    _, (size,) = finer_cut(threads, cycles, [Span(dims[free].extent, dims[free].size, unit, overhead)], others)
    dims[free] = Dim.cut(loops[free], size)
    return dims


def _writing_to(dim: Dim[int], stride: int, results: int, is_summed_in_a_tile: bool) -> Dim[int]:
    """Returns the same dimension, but its first arrays are slots that lie `stride` apart along it."""
    step, advance = (0, stride) if is_summed_in_a_tile else (stride, stride * dim.size)
    return dim._replace(
        advances=(advance,) * results + dim.advances[results:], strides=(step,) * results + dim.strides[results:]
    )
