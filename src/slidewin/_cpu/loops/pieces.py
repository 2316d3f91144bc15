"""Planning once for all the pieces of a step that differ only in where they lie."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic

from slidewin._core.program import Launch
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._graph.step import Op, Step


class PieceLowering(Generic[Op]):
    """Lowers pieces with the function `lower`. Those that are alike share their plans and their temporaries."""

    def __init__(self, program: CpuProgram, lower: Callable[[CpuProgram, Step[Op]], None]) -> None:
        self._program, self._lower = program, lower
        self._planned: dict[Hashable, tuple[list[Launch[KernelPlan]], dict[int, int]]] = {}

    def __call__(self, step: Step[Op]) -> None:
        program, arrays = self._program, step.reads + step.outputs
        # A constant may have been packed, and the packed copy would not move with it.
        starts = {array.number: 0 if program.is_constant(array) else array.offset for array in arrays}
        key = step.op, *[array._replace(offset=array.offset - starts[array.number]) for array in arrays]
        if key not in self._planned:
            with program.set_aside() as launches:
                self._lower(program, step)
            self._planned[key] = launches, starts
        launches, planned_starts = self._planned[key]
        moves = {number: start - planned_starts[number] for number, start in starts.items()}
        for plan, operands in launches:
            moved = [each and each._replace(offset=each.offset + moves.get(each.number, 0)) for each in operands]
            program.launch(plan, *moved)
