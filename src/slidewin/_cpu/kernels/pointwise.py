"""y = formula(operands), where each operand is broadcast against y. It must read each once, and write y once."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core.dtypes import ITEMSIZE, DType
from slidewin._core.program import Buffer, Program
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Value
from slidewin._cpu.loops import moves, rows
from slidewin._cpu.loops.bands import Bands, Column, with_rows
from slidewin._cpu.loops.epilogue import Epilogue, Fusion
from slidewin._cpu.loops.grid import Grid, each_tile

_HEIGHT = 8
"""Of a band, if some operand is a row that all rows share."""


class PointwiseSchedule(NamedTuple):
    compute: DType
    lanes: int
    height: int
    epilogue: Epilogue


def pointwise(k: Builder, frame: Frame, schedule: PointwiseSchedule, args: tuple[Grid[Value]]) -> None:
    """The formula's x is 0."""
    compute, lanes, height, (formula, arrays) = schedule
    y = arrays[0]
    with each_tile(k, frame, args[0]) as tile:
        bands = Bands(tile, rows.pointers_to(frame, arrays), arrays, 1, (compute, lanes), height)

        def write(column: Column) -> None:
            with column.each_row() as (places, operands):
                value = narrow(emit(formula, *operands, x=k.value(0, compute, lanes)), y.dtype)
                moves.store_each(k, places, [value], column.count, y.spacing, bands.strides[0])

        with bands.each_band() as band:
            bands.each_column(*band, write)


def lower_pointwise(program: Program[KernelPlan], target: Target, compute: DType, y: Buffer, fusion: Fusion) -> None:
    arrays, lanes = [y, *fusion.operands], target.vector_bytes // ITEMSIZE[compute]
    loops = rows.deepened(rows.loops_in_order(arrays), len(arrays))
    cycles = rows.vectors_in(loops, lanes) * fusion.cycles_per_vector
    formula, outputs = rows.epilogue_along(loops[-1], fusion.formula, arrays)
    pitches, height = loops[-2].strides, 1
    if pitches[0] and any([stride and not pitch for pitch, stride in zip(pitches, loops[-1].strides, strict=True)]):
        outputs, height = with_rows(outputs, pitches), _HEIGHT
    grid = rows.grid_of_rows(loops, cycles, least_rows=height)
    schedule = PointwiseSchedule(compute, lanes, height, Epilogue(formula, outputs))
    program.launch(KernelPlan(target, pointwise, schedule, (grid,), 0, grid.tasks, cycles), *arrays)
