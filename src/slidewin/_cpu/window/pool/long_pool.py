"""Pools a few very large boxes whole, in two steps, so that every thread has a share and reads memory in order.

The box kernel reduces pieces of each box into a small temporary, and then those. Partial sums are kept in float64.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from slidewin._core import FLOATS, ITEMSIZE, Axis, Buffer, Loop, ceil_div, contiguous, minimum
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.loops.problem import Problem
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.reducers.sums import Mean, PlainSum
from slidewin._cpu.window.pool.box_pool import plan_box_pool
from slidewin._cpu.window.pool.boxes import is_whole, join_whole_axes
from slidewin._ops.pool import Pool

_LEAST_PIECES = 4
_MOST_PIECES = 64
_ENOUGH_PLANES = 256
"""Channels-first, threads can share so many planes without cutting them."""
_LEAST_PIECE_BYTES = 64 << 10
_LEAST_PIECE_TAPS = 64
_MOST_TEMPORARY_BYTES = 1 << 20


def pieces_of_long_pool(problem: Problem, op: Pool) -> int:
    """Returns how many pieces each box is worth cutting into, or 0."""
    if op.argmax or not problem.slides or not all([is_whole(slide.axis) for slide in problem.slides]):
        return 0
    sums_floats = op.reduction in ("avg", "sum", "count") and op.dtype in FLOATS
    if not (sums_floats or op.reduction in ("max", "min", "linf")):
        return 0
    if problem.planar and problem.planes >= _ENOUGH_PLANES:
        return 0
    box_bytes = math.prod(slide.axis.length for slide in problem.slides) * problem.inner.extent * ITEMSIZE[op.dtype]
    pieces = reduce(
        minimum,
        [
            _MOST_PIECES,
            join_whole_axes(problem).slides[0].axis.length,
            box_bytes // _LEAST_PIECE_BYTES,
            op.window.taps // _LEAST_PIECE_TAPS,
            _MOST_TEMPORARY_BYTES // (ITEMSIZE["float64"] * problem.planes),
        ],
    )
    return pieces if pieces >= _LEAST_PIECES else 0


def lower_long_pool(program: CpuProgram, problem: Problem, op: Pool, pieces: int, x: Buffer, y: Buffer) -> None:
    problem, reducer = join_whole_axes(problem), reducer_for(op)
    top, *others = problem.slides
    size = ceil_div(top.axis.length, pieces)
    pieces = ceil_div(top.axis.length, size)
    shape = (*(loop.extent for loop in problem.outer), pieces, problem.inner.extent)
    partials = program.temporary(contiguous(op.dtype if reducer.overlap else "float64", shape))
    *outer_strides, piece_stride, inner_stride = partials.strides
    outer = list(zip(problem.outer, outer_strides, strict=True))

    into_partials = Problem(
        (x.dtype, partials.dtype),
        tuple(Loop(loop.extent, (loop.strides[0], stride)) for loop, stride in outer),
        (top._replace(axis=Axis(top.axis.length, pieces, size, size), strides=(top.strides[0], piece_stride)), *others),
        Loop(problem.inner.extent, (problem.inner.strides[0], inner_stride)),
        backward=False,
    )
    program.launch(plan_box_pool(program.target, into_partials, replace(op, divisor=1), reducer), x, partials)

    from_partials = Problem(
        (partials.dtype, y.dtype),
        tuple(Loop(loop.extent, (stride, loop.strides[1])) for loop, stride in outer),
        (top._replace(axis=Axis(pieces, 1, pieces), strides=(piece_stride, top.strides[1])),),
        Loop(problem.inner.extent, (inner_stride, problem.inner.strides[1])),
        backward=False,
    )
    dividing = replace(op, divisor=op.divisor or op.window.taps)
    merging = reducer
    if not reducer.overlap:
        merging = Mean("float64", "float64", "float64") if reducer.divides else PlainSum("float64", "float64")
    program.launch(plan_box_pool(program.target, from_partials, dividing, merging), partials, y)
