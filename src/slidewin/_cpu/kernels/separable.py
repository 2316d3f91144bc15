"""A huge window, one axis at a time, since a tile that held all of it would take too much scratch.

    combine over (h, w) of map(x[h, w]) = combine over h of (combine over w of map(x[h, w]))

Each axis is a launch of `pool`. Only the first maps, and only the last divides and finalizes. Between them lie
temporaries in the type of the arithmetic, so nothing is rounded early. The gradient of an average divides first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.memory import contiguous
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Axis, Shape
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.pool import plan_pool
from slidewin._cpu.loops.problem import Loop, Problem, Slide
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.reducers.partial import PartialReducer, between_launches
from slidewin._cpu.stencil.planner import StencilPlan
from slidewin._cpu.stencil.traversal import Requirements
from slidewin._ops.pool import Pool

_PIECE_BYTES = 32 << 20
"""Of the temporaries, unless a single step of the outer loops takes more."""


class SeparablePool:
    """A pool without an argmax, or the gradient of an average, over a fixed window of two or three axes."""

    def __init__(self, target: Target, problem: Problem, op: Pool) -> None:
        self._target, self._problem, self._op = target, problem, op
        self._reducer = Reducer(op.dtype) if problem.backward else reducer_for(op)
        self._dtype = op.dtype if op.definition.selects else between_launches(self._reducer)

        read = [slide.axis.length for slide in problem.slides]
        written = [slide.axis.outputs for slide in problem.slides]
        if problem.backward:
            read, written = written, read
        moving = [number for number, slide in enumerate(problem.slides) if not slide.is_identity]
        self._order = sorted(moving, key=lambda number: written[number] / read[number])
        """The slide of each launch. Those that shrink go first, so that no temporary outgrows both arrays."""
        self._planes = [tuple(read)]
        """The sizes along the slides, before the first launch and after each."""
        for number in self._order:
            read[number] = written[number]
            self._planes.append(tuple(read))

        step_bytes = sum(map(math.prod, self._planes[1:-1])) * problem.inner.extent * ITEMSIZE[self._dtype]
        self._pieces = list(_pieces(problem.outer, max(1, _PIECE_BYTES // step_bytes)))
        largest, _ = self._pieces[0]
        self._temporaries = [contiguous(self._dtype, self._shape(largest, plane)) for plane in self._planes[1:-1]]
        self.temporary_bytes = sum(form.nbytes for form in self._temporaries)

    def lower(self, program: Program[KernelPlan], source: Buffer, result: Buffer) -> None:
        temporaries = list(map(program.temporary, self._temporaries))
        plans: dict[tuple[Loop, ...], list[KernelPlan]] = {}
        for outer, (read, written) in self._pieces:
            if outer not in plans:
                plans[outer] = [self._plan(outer, launch) for launch in range(len(self._order))]
            first, last = source._replace(offset=source.offset + read), result._replace(offset=result.offset + written)
            for plan, *operands in zip(plans[outer], [first, *temporaries], [*temporaries, last], strict=True):
                program.launch(plan, *operands)

    def _shape(self, outer: Sequence[Loop], plane: Shape) -> Shape:
        return *(loop.extent for loop in outer), *plane, self._problem.inner.extent

    def _plan(self, outer: Sequence[Loop], launch: int) -> KernelPlan:
        op, reducer, is_first, is_last = self._op, self._reducer, launch == 0, launch == len(self._order) - 1
        problem = self._problem_of(outer, launch, is_first, is_last)
        if not op.definition.selects:
            reducer = PartialReducer(problem.dtypes[0], reducer, is_first, is_last)
        plan = StencilPlan(self._target, problem, Requirements(reducer.compute, overlap=reducer.overlap))
        return plan_pool(plan, op, reducer, divides_elements=problem.backward and is_first, is_one_axis=True)

    def _problem_of(self, outer: Sequence[Loop], launch: int, is_first: bool, is_last: bool) -> Problem:
        """The other slides do nothing, but stay slides, along which a divisor can vary."""
        whole, planes = self._problem, self._planes[launch : launch + 2]
        read, written = (contiguous(self._dtype, self._shape(outer, plane)).layout().strides for plane in planes)
        axes: list[Loop | Slide] = [*outer, *whole.slides, whole.inner]
        own_read, own_written = zip(*[axis.strides for axis in axes], strict=True)
        strides = zip(own_read if is_first else read, own_written if is_last else written, strict=True)
        loops = tuple(Loop(loop.extent, next(strides)) for loop in outer)
        slides = tuple(
            slide._replace(
                axis=slide.axis if number == self._order[launch] else Axis(size, size), strides=next(strides)
            )
            for number, (slide, size) in enumerate(zip(whole.slides, planes[0], strict=True))
        )
        dtypes = whole.dtypes[0] if is_first else self._dtype, whole.dtypes[1] if is_last else self._dtype
        return Problem(dtypes, loops, slides, Loop(whole.inner.extent, next(strides)), whole.backward)


def _pieces(loops: tuple[Loop, ...], room: int) -> Iterator[tuple[tuple[Loop, ...], Shape]]:
    """The loops in pieces of at most `room` steps, the largest first, each with its offsets in both arrays."""
    steps = math.prod(loop.extent for loop in loops)
    if steps <= room:
        yield loops, (0, 0)
        return
    extent, strides = loops[0]
    size = max(1, room * extent // steps)
    for start in range(0, extent, size):
        for inside, (read, written) in _pieces(loops[1:], room):
            offsets = read + start * strides[0], written + start * strides[1]
            yield (Loop(min(size, extent - start), strides), *inside), offsets
