"""y = formula(operands), where each operand is broadcast against y. It must read each once, and write y once."""

from __future__ import annotations

from slidewin._core import ITEMSIZE, Buffer, DType
from slidewin._cpu.jit import Builder, CpuProgram, Frame, KernelPlan, Value
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import cycles_per_vector
from slidewin._cpu.loops.grid import Grid, each_tile
from slidewin._cpu.rows import walk
from slidewin._cpu.rows.bands import BandSchedule, BandWalk, Column, with_rows
from slidewin._graph.step import Fusion

_HEIGHT = 8
"""A band has this many rows if some operand is a row that all rows share. Otherwise it has one."""


def pointwise(k: Builder, frame: Frame, schedule: BandSchedule, args: tuple[Grid[Value]]) -> None:
    """The formula's x is 0."""
    (formula,), y = schedule.formulas, schedule.arrays[0]
    with each_tile(k, frame, args[0]) as tile:
        bands = BandWalk(frame, tile, schedule)

        def write(column: Column) -> None:
            with bands.each_row(column) as (places, operands):
                value = narrow(emit(formula, *operands, x=k.value(0, schedule.compute, schedule.lanes)), y.dtype)
                moves.store_each(k, places[:1], [value], column.count, y.spacing, bands.strides[0])

        with bands.each_band() as band:
            bands.each_column(*band, write)


def lower_pointwise(program: CpuProgram, compute: DType, y: Buffer, fusion: Fusion) -> None:
    arrays, lanes = [y, *fusion.operands], program.target.vector_bytes // ITEMSIZE[compute]
    loops = walk.deepened(walk.loops_in_order(arrays), len(arrays))
    cycles = walk.vectors_in(loops, lanes) * cycles_per_vector(fusion)
    outputs = walk.outputs_along(loops[-1], [array.dtype for array in arrays])
    pitches, height = loops[-2].strides, 1
    if pitches[0] and any([stride and not pitch for pitch, stride in zip(pitches, loops[-1].strides, strict=True)]):
        outputs, height = with_rows(outputs, pitches), _HEIGHT
    grid = walk.grid_of_rows(loops, cycles, program.target.threads, least_rows=height)
    schedule = BandSchedule(compute, lanes, height, (fusion.formula,), outputs)
    program.launch(KernelPlan(program.target, pointwise, schedule, (grid,), 0, grid.tasks, cycles), *arrays)
