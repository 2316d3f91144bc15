"""The launch of any kernel whose operation is `AlongRows`, such as layer norm and softmax."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core import ITEMSIZE, arithmetic_type, views
from slidewin._core.loops import loops_of, merged
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.loops.epilogue import Epilogue, Output, cycles_per_vector
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.rows.walk import TILE_ELEMENTS, deepened, epilogue_along, grid_of_rows, loops_in_order, vectors_in
from slidewin._graph.step import Step
from slidewin._ops.base import AlongRows

_COLUMNS = 256
"""A tile has so many, if each runs across the rows."""


class RowSchedule(NamedTuple):
    x: Output
    lanes: int
    epilogue: Epilogue
    variant: str
    """A kernel that has several learns here which it is."""

    @property
    def arrays(self) -> tuple[Output, ...]:
        return *self.epilogue.outputs, self.x


def lower_along_rows(
    program: CpuProgram,
    step: Step[AlongRows],
    kernel: Generator,
    cycles: int,
    *numbers: float,
    variant: str = "",
    across: int | None = None,
) -> None:
    """Launches a kernel that takes each row whole, at so many `cycles` for a vector.

    The kernel gets a `RowSchedule`, and as its arguments the grid and these `numbers`. x is the last of its arrays.
    If it goes `across` the rows along a dimension, the grid leaves that out and may cut the rows. The dimension's
    length and strides then follow the grid.
    """
    (x,), y, dim = step.inputs, step.output, step.op.contiguous_dim
    if not views.is_contiguous_along(x, dim):
        source, x = x, program.temporary(step.op.inputs()[0])
        lower_copy(program, source, x)
    arrays, lanes = [y, *step.operands, x], program.target.vector_bytes // ITEMSIZE[arithmetic_type(x.dtype)]
    others = loops_of(y.shape, (), arrays)
    row, inner = others.pop(dim), None if across is None else others.pop(across)
    loops = [*loops_in_order(arrays, list(others)), row]
    loops = deepened(merged(loops) or loops if inner else loops, len(arrays))
    all_cycles = vectors_in(loops, lanes) * (cycles + cycles_per_vector(step.fusion)) * (inner.extent if inner else 1)
    grid = grid_of_rows(
        loops, all_cycles, program.target.threads, bool(inner), elements=_COLUMNS if inner else TILE_ELEMENTS
    )
    epilogue = epilogue_along(loops[-1], step.formula, arrays[:-1])
    schedule, arguments = (
        RowSchedule(Output(x.dtype, "unit"), lanes, epilogue, variant),
        (grid, *(inner or ()), *numbers),
    )
    program.launch(KernelPlan(program.target, kernel, schedule, arguments, 0, grid.tasks, all_cycles), *arrays)
