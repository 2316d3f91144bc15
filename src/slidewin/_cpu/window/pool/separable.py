"""Reduces a huge window one axis at a time, since a tile that held all of it would take too much scratch.

    combine over (h, w) of map(x[h, w]) = combine over h of (combine over w of map(x[h, w]))

Each axis is a launch of `pool`. Only the first maps, and only the last divides and finalizes. Between them lie
temporaries in the type of the arithmetic, so nothing is rounded early. The gradient of an average divides first.
"""

from __future__ import annotations

from itertools import pairwise

from slidewin._core import Axis, Buffer, Loop, Shape, contiguous
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.problem import Problem, Slide
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.reducers.partial import PartialReducer, between_launches
from slidewin._cpu.window.pool.kernel import plan_pool
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.traversal import Requirements
from slidewin._ops.pool import Pool


class SeparablePool:
    """This is a pool without an argmax, or the gradient of an average, over a fixed window of two or three axes."""

    def __init__(self, problem: Problem, op: Pool) -> None:
        self._problem, self._op = problem, op
        self._reducer = Reducer(op.dtype) if problem.backward else reducer_for(op)
        self._dtype = op.dtype if op.definition.selects else between_launches(self._reducer)

        read = [slide.axis.length for slide in problem.slides]
        written = [slide.axis.outputs for slide in problem.slides]
        if problem.backward:
            read, written = written, read
        moving = [number for number, slide in enumerate(problem.slides) if not slide.is_identity]
        self._order = sorted(moving, key=lambda number: written[number] / read[number])
        """Each launch has its slide here. Those that shrink go first, so that no temporary outgrows both arrays."""
        self._planes = [tuple(read)]
        """These are the sizes along the slides, before the first launch and after each."""
        for number in self._order:
            read[number] = written[number]
            self._planes.append(tuple(read))

        self._temporaries = [contiguous(self._dtype, self._shape(plane)) for plane in self._planes[1:-1]]
        self.temporary_bytes = sum(form.nbytes for form in self._temporaries)

    def lower(self, program: CpuProgram, source: Buffer, result: Buffer) -> None:
        arrays = source, *map(program.temporary, self._temporaries), result
        for launch, operands in enumerate(pairwise(arrays)):
            program.launch(self._plan(program.target, launch), *operands)

    def _shape(self, plane: Shape) -> Shape:
        return *(loop.extent for loop in self._problem.outer), *plane, self._problem.inner.extent

    def _plan(self, target: Target, launch: int) -> KernelPlan:
        op, reducer, is_first, is_last = self._op, self._reducer, launch == 0, launch == len(self._order) - 1
        problem = self._problem_of(launch, is_first, is_last)
        if not op.definition.selects:
            reducer = PartialReducer(problem.dtypes[0], reducer, is_first, is_last)
        plan = StencilPlan(target, problem, Requirements(reducer.compute, overlap=reducer.overlap))
        return plan_pool(plan, op, reducer, divides_elements=problem.backward and is_first)

    def _problem_of(self, launch: int, is_first: bool, is_last: bool) -> Problem:
        """The other slides do nothing, but stay slides, along which a divisor can vary."""
        whole, planes = self._problem, self._planes[launch : launch + 2]
        read, written = (contiguous(self._dtype, self._shape(plane)).layout().strides for plane in planes)
        axes: list[Loop | Slide] = [*whole.outer, *whole.slides, whole.inner]
        own_read, own_written = zip(*[axis.strides for axis in axes], strict=True)
        strides = zip(own_read if is_first else read, own_written if is_last else written, strict=True)
        loops = tuple(Loop(loop.extent, next(strides)) for loop in whole.outer)
        slides = tuple(
            slide._replace(
                axis=slide.axis if number == self._order[launch] else Axis(size, size), strides=next(strides)
            )
            for number, (slide, size) in enumerate(zip(whole.slides, planes[0], strict=True))
        )
        dtypes = whole.dtypes[0] if is_first else self._dtype, whole.dtypes[1] if is_last else self._dtype
        return Problem(dtypes, loops, slides, Loop(whole.inner.extent, next(strides)), whole.backward)
