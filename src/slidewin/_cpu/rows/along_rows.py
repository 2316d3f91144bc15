"""The launch of any kernel whose operation is `AlongRows`, such as layer norm and softmax."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core import ITEMSIZE, arithmetic_type, views
from slidewin._core.loops import loops_of
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.loops.epilogue import Epilogue, Output, cycles_per_vector
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.rows.walk import deepened, epilogue_along, grid_of_rows, loops_in_order, vectors_in
from slidewin._graph.step import Step
from slidewin._ops.base import AlongRows


class RowSchedule(NamedTuple):
    x: Output
    lanes: int
    epilogue: Epilogue

    @property
    def arrays(self) -> tuple[Output, ...]:
        return *self.epilogue.outputs, self.x


def lower_along_rows(
    program: CpuProgram, step: Step[AlongRows], kernel: Generator, cycles: int, *numbers: float
) -> None:
    """Launches a kernel that takes each row whole, at so many `cycles` for a vector.

    The kernel gets a `RowSchedule`, and as its arguments the grid and these `numbers`. x is the last of its arrays.
    """
    (x,), y, dim = step.inputs, step.output, step.op.contiguous_dim
    if not views.is_contiguous_along(x, dim):
        source, x = x, program.temporary(step.op.inputs()[0])
        lower_copy(program, source, x)
    arrays, lanes = [y, *step.operands, x], program.target.vector_bytes // ITEMSIZE[arithmetic_type(x.dtype)]
    others = loops_of(y.shape, (), arrays)
    row = others.pop(dim)
    loops = deepened([*loops_in_order(arrays, list(others)), row], len(arrays))
    all_cycles = vectors_in(loops, lanes) * (cycles + cycles_per_vector(step.fusion))
    grid = grid_of_rows(loops, all_cycles, program.target.threads, cuts_rows=False)
    schedule = RowSchedule(Output(x.dtype, "unit"), lanes, epilogue_along(row, step.formula, arrays[:-1]))
    program.launch(KernelPlan(program.target, kernel, schedule, (grid, *numbers), 0, grid.tasks, all_cycles), *arrays)
