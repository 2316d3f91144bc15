"""Planning once for all the pieces of a step that differ only in where they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic

from slidewin._core.program import Launch
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._graph.step import Op, Step


class PieceLowering(Generic[Op]):
    """Lowers pieces with the function `lower`. Those that are alike share their plans and their temporaries."""

    def __init__(self, program: CpuProgram, lower: Callable[[CpuProgram, Step[Op]], None]) -> None:
        self._program, self._lower = program, lower
        self._keys: list[object] = []
        """There are few kinds of piece. A dict would hash their sizes, which a recording must not."""
        self._planned: list[tuple[list[Launch[KernelPlan]], dict[int, int]]] = []

    def __call__(self, step: Step[Op]) -> None:
        program, arrays = self._program, step.reads + step.outputs
        # A constant may have been packed, and the packed copy would not move with it.
        starts = {array.number: 0 if program.is_constant(array) else array.offset for array in arrays}
        key = *[array._replace(offset=array.offset - starts[array.number]) for array in arrays], step.op
        if key not in self._keys:
            with program.set_aside() as launches:
                self._lower(program, step)
            self._keys.append(key)
            self._planned.append((launches, starts))
        launches, planned_starts = self._planned[self._keys.index(key)]
        moves = {number: start - planned_starts[number] for number, start in starts.items()}
        for plan, operands in launches:
            moved = [each and each._replace(offset=each.offset + moves.get(each.number, 0)) for each in operands]
            program.launch(plan, *moved)
