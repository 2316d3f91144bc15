"""y = formula(operands), where each operand is broadcast against y. It must read each once, and write y once."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core.dtypes import ITEMSIZE, DType
from slidewin._core.program import Buffer, Program
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Value
from slidewin._cpu.loops import rows
from slidewin._cpu.loops.epilogue import Epilogue, Fusion
from slidewin._cpu.loops.grid import Grid


class PointwiseSchedule(NamedTuple):
    compute: DType
    lanes: int
    epilogue: Epilogue


def pointwise(k: Builder, frame: Frame, schedule: PointwiseSchedule, args: tuple[Grid[Value]]) -> None:
    """It is an epilogue and nothing else. The formula's x is 0."""
    compute, lanes, epilogue = schedule
    with rows.each_row(k, frame, args[0], rows.pointers_to(frame, epilogue.outputs), epilogue.outputs) as row:
        rows.finish_row(k, row, epilogue, lanes, lambda *_: k.value(0, compute, lanes))


def lower_pointwise(program: Program[KernelPlan], target: Target, compute: DType, y: Buffer, fusion: Fusion) -> None:
    arrays, lanes = [y, *fusion.operands], target.vector_bytes // ITEMSIZE[compute]
    loops = rows.deepened(rows.loops_in_order(arrays), len(arrays))
    cycles = rows.vectors_in(loops, lanes) * fusion.cycles_per_vector
    grid = rows.grid_of_rows(loops, cycles)
    schedule = PointwiseSchedule(compute, lanes, rows.epilogue_along(loops[-1], fusion.formula, arrays))
    program.launch(KernelPlan(target, pointwise, schedule, (grid,), 0, grid.tasks, cycles), *arrays)
