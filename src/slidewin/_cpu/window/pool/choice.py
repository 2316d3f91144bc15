"""Chooses the kernel for a pool without a border, for an unpooling, and for their gradients.

Windows that overlap go to the tile engine (`kernel`, `max_backward`), and those that barely do are read as `boxes`.
Either runs on `transposed` planes where rows are short. `long_pool` and `separable` take two launches or more.
A gradient whose window has many taps or large strides is `spread` along one axis at a time, or goes to `scatter`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from slidewin._core import ITEMSIZE, Array, Loop, arithmetic_type, ceil_div, minimum, views
from slidewin._cpu.jit import LINE, CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._cpu.loops.problem import Problem, axes_of, canonical
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.window.groups import BUSY_LANES, Groups, grouped
from slidewin._cpu.window.pool.argmax import MOST_TAP_NUMBER
from slidewin._cpu.window.pool.box_backward import plan_box_backward
from slidewin._cpu.window.pool.box_pool import plan_box_pool
from slidewin._cpu.window.pool.epilogue import PoolEpilogue
from slidewin._cpu.window.pool.gather import lower_gather
from slidewin._cpu.window.pool.kernel import plan_pool
from slidewin._cpu.window.pool.long_pool import lower_long_pool, pieces_of_long_pool
from slidewin._cpu.window.pool.max_backward import plan_max_backward
from slidewin._cpu.window.pool.mend import lower_mend, mending
from slidewin._cpu.window.pool.norm_backward import lower_shares, lower_slopes
from slidewin._cpu.window.pool.scatter import plan_scatter, scatter, scatter_cycles
from slidewin._cpu.window.pool.separable import SeparablePool
from slidewin._cpu.window.pool.spread import spread
from slidewin._cpu.window.pool.spread_plan import SpreadPlan
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.tile_search import MOST_SCRATCH
from slidewin._cpu.window.stencil.traversal import MOST_BAND_UPSAMPLING, MOST_SHUFFLED_STRIDE, Requirements
from slidewin._cpu.window.transposed import plan_transposed
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops.pool import Pool, PoolGradient, Winners
from slidewin._ops.reductions import NORMS
from slidewin._ops.unpool import Unpool, UnpoolGradient

_PIECE_BYTES = 32 << 20
"""A pool that goes one axis at a time has temporaries of about this size, unless a single plane takes more."""
_MOST_TEMPORARIES_PER_SCRATCH = 8
"""One axis at a time must take less memory than so many threads' tiles, which for a vast plane it does not.

Such a plane, a single huge axis and a pool with an argmax therefore keep tiles that may exceed `MOST_SCRATCH`.
"""
_MOST_NARROW_REREADS = 4
_MOST_ARGMAX_REREADS = 3
_MOST_MAPPED_REREADS = 2
"""Staging pays beyond so many reads of an element: in vectors under a cache line, with an argmax, or with a map."""
_CYCLES_PER_BOX = 20
_CYCLES_PER_BOX_TAP = 0.25
_FAR_SCATTER_SLOWDOWN = 2
"""Channels-last, each value of a large sample goes to a cache line of its own."""

# These bounds say where boxes are preferred. "Sharing" is the number of windows that hold an element.
_MOST_BOX_SHARING = 2
_MOST_STRIDED_BOX_SHARING = 16
_LEAST_BOX_TAPS = 16
_LEAST_PLANAR_BOX_TAPS = 32
_LEAST_PLANAR_BOX_WIDTH = 8


class PoolProblem:
    """This is a pool or its gradient on some arrays: the one that is read, the one that is written, and any others."""

    def __init__(self, op: Pool, arrays: Sequence[Array], backward: bool) -> None:
        self.op, self.arrays, self.backward = op, arrays, backward
        loops, slides = axes_of(op.window, arrays)
        self.whole = self.moving = canonical(loops.values(), slides, arrays, backward=backward)
        """In `moving`, an axis whose window does nothing is a loop."""
        if idle := [slide for slide in slides if slide.is_identity]:
            loops |= {slide.dim: Loop(slide.axis.length, slide.strides) for slide in idle}
            moving = [slide for slide in slides if not slide.is_identity]
            self.moving = canonical(loops.values(), moving, arrays, backward=backward)


Planner = Callable[[Target, PoolProblem], KernelPlan]


def lower_dense_pool(program: CpuProgram, step: Step[Pool]) -> None:
    """The pool has no border. Its sums and powers may leave their range, which the caller mends."""
    problem = _problem_of(step)
    if pieces := pieces_of_long_pool(problem.moving, step.op):
        lower_long_pool(program, problem.moving, step.op, pieces, step.inputs[0], step.output)
    else:
        _launch_in_bounded_scratch(program, _plan_forward, problem, step)


def plan_fused_pool(target: Target, step: Step[Pool], epilogue: PoolEpilogue) -> KernelPlan | None:
    """Returns one kernel of x, y and the epilogue's operands, or None if the pool is better run in another way."""
    problem = PoolProblem(step.op, (step.inputs[0], step.output, *step.operands), backward=False)
    if pieces_of_long_pool(problem.moving, step.op) or _groups_to_transpose(target, problem, problem.arrays[:2]):
        return None
    plan = _plan_forward(target, problem, epilogue)
    return plan if plan.scratch <= MOST_SCRATCH else None


def lower_pool_gradient(program: CpuProgram, step: Step[PoolGradient]) -> None:
    op, dx = step.op.pool, step.output
    if op.reduction not in NORMS:
        with mending(program, op, step.inputs[0], dx, backward=True):
            planner = _plan_max_gradient if op.argmax else _plan_average_gradient
            _launch_in_bounded_scratch(program, planner, _problem_of(step), step)
        return
    (dy, y, x), shares = step.inputs, program.temporary(step.op.inputs()[0])
    summing = Step(PoolGradient(replace(op.as_sum(), result=None)), (shares,), (dx,))
    lower_shares(program, op.p, dy, y, shares)
    _launch_in_bounded_scratch(program, _plan_average_gradient, _problem_of(summing), summing)
    lower_slopes(program, op.p, y.dtype, dx, x)
    lower_mend(program, op, "slopes", (dy, dx, y, x), program.launches[-1].kernel.tasks, backward=True)


def lower_unpool(program: CpuProgram, step: Step[Unpool]) -> None:
    """The kernel fails if an index is out of range."""
    arrays = step.inputs[0], step.output, step.inputs[1]
    program.launch(plan_scatter(program.target, arrays, step.op.dims, window=None, adds=False), *arrays)


def lower_unpool_gradient(program: CpuProgram, step: Step[UnpoolGradient]) -> None:
    lower_gather(program, step.inputs[0], step.inputs[1], step.output, step.op.unpool.dims, window=None)


def lower_winners(program: CpuProgram, step: Step[Winners]) -> None:
    lower_gather(program, step.inputs[0], step.inputs[1], step.output, step.op.pool.window.dims, step.op.pool.window)


def _problem_of(step: Step[Pool | PoolGradient]) -> PoolProblem:
    arrays = step.inputs[0], *step.outputs, *step.inputs[1:]
    if isinstance(step.op, PoolGradient):
        return PoolProblem(step.op.pool, arrays, backward=True)
    return PoolProblem(step.op, arrays, backward=False)


def _launch_in_bounded_scratch(
    program: CpuProgram, planner: Planner, problem: PoolProblem, step: Step[Pool | PoolGradient]
) -> None:
    """A tile holds whole windows. Where it would be too large, a pool without an argmax runs one axis at a time."""
    plan = _transposing_if_faster(planner, program.target, problem)
    if plan.scratch > MOST_SCRATCH and problem.op.argmax is None and len(problem.moving.slides) > 1:
        outer = [dim for dim in views.order_of(step.inputs[0]) if dim not in problem.op.window.dims]
        room = cutter.elements_read(step) * _PIECE_BYTES // _separable(step).temporary_bytes
        pieces = [piece.step for piece in cutter.bounded(cutter.whole(step), outer, room)]
        if _separable(pieces[0]).temporary_bytes <= _MOST_TEMPORARIES_PER_SCRATCH * plan.scratch:
            lower = PieceLowering(program, _lower_separable)
            for piece in pieces:
                lower(piece)
            return
    program.launch(plan, step.inputs[0], *step.outputs, *step.inputs[1:])


def _separable(step: Step[Pool | PoolGradient]) -> SeparablePool:
    problem = _problem_of(step)
    return SeparablePool(problem.whole, problem.op)


def _lower_separable(program: CpuProgram, step: Step[Pool | PoolGradient]) -> None:
    _separable(step).lower(program, step.inputs[0], step.output)


def _groups_to_transpose(target: Target, problem: PoolProblem, arrays: Sequence[Array]) -> Groups | None:
    window = problem.op.window
    last = window.axes[-1]
    run = problem.arrays[1].shape[window.dims[-1]]
    if _prefers_boxes(target, problem.moving) and not _spreads_average(target, problem):
        run = last.size if last.outputs > 1 else window.taps
    reads_once = not problem.backward and (last.adaptive or last.size <= last.stride)  # so transposing weighs double
    return grouped(target, window, arrays, run, BUSY_LANES / 2 if reads_once else BUSY_LANES)


def _transposing_if_faster(planner: Planner, target: Target, problem: PoolProblem) -> KernelPlan:
    groups = _groups_to_transpose(target, problem, problem.arrays)
    if groups is not None:
        op = replace(problem.op, window=groups.window)
        inner = planner(target, PoolProblem(op, groups.arrays, problem.backward))
        if inner.generator is not scatter:  # it gains nothing from lanes, and groups that overlap would add twice
            plan = plan_transposed(groups, inner, written=(1,) if problem.backward else (1, 2))
            if inner.generator is not spread:
                return plan
            return min(plan, planner(target, problem), key=lambda each: each.cycles)
    return planner(target, problem)


def _plan_forward(target: Target, problem: PoolProblem, epilogue: PoolEpilogue | None = None) -> KernelPlan:
    op, with_argmax = problem.op, problem.op.argmax is not None
    reducer = reducer_for(op)
    boxes = problem.whole if with_argmax else problem.moving
    last_tap = sum([slide.index_step * (slide.axis.extent - 1) for slide in boxes.slides]) if with_argmax else 0
    if not _prefers_boxes(target, boxes) and last_tap < MOST_TAP_NUMBER:
        requirements = Requirements(
            reducer.compute,
            outputs=tuple(range(1, len(problem.arrays))),
            with_argmax=with_argmax,
            overlap=reducer.overlap,
            rereads=_rereads(target, reducer, with_argmax),
            folds=not with_argmax,
            sizes_vary=op.sizes_vary,
            streamed=(1, 2) if with_argmax else (1,),
        )
        plan = StencilPlan(target, problem.whole, requirements)
        if _beats_boxes(plan):
            return plan_pool(plan, op, reducer, epilogue=epilogue)
    return plan_box_pool(target, boxes, op, reducer, epilogue)


def _plan_average_gradient(target: Target, problem: PoolProblem) -> KernelPlan:
    op, compute = problem.op, arithmetic_type(problem.op.dtype)
    if spreading := _spreads_average(target, problem):
        return spreading.kernel_plan()
    undilated = all(axis.dilation == 1 for axis in op.window.axes)
    if not (op.window.adaptive or (undilated and _has_large_cells(target, problem.moving))):
        rereads = 0 if op.divisor_varies else math.inf
        requirements = Requirements(compute, rereads=rereads, folds=not op.divisor_varies, streamed=(1,))
        plan = StencilPlan(target, problem.whole, requirements)
        if not undilated or _beats_boxes(plan):  # staging divides each element; in place, the sums are divided
            if plan.traversal.in_place or any(plan.traversal.folded):
                return plan_pool(plan, op, reducer_for(op))
            return plan_pool(plan, op, Reducer(op.dtype), divides_elements=True)
    return plan_box_backward(target, problem.moving, op)


def _spreads_average(target: Target, problem: PoolProblem) -> SpreadPlan | None:
    """Returns a plan for an average's gradient whose boxes would cut each row of a plane into several short stores."""
    op, moving = problem.op, problem.moving
    if not problem.backward or op.argmax or not moving.planar or len(moving.slides) < 2:
        return None
    if moving.slides[-1].axis.outputs == 1 or not _has_large_cells(target, moving):
        return None
    plan = SpreadPlan(target, moving, op)
    return plan if plan.is_possible else None


def _has_large_cells(target: Target, problem: Problem) -> bool:
    """Returns whether a gradient is the same over large boxes. The tile engine would stage rows of zeros for those."""
    skips_rows = any([slide.axis.stride > MOST_BAND_UPSAMPLING for slide in problem.slides[:-1]])
    return skips_rows or _prefers_boxes(target, problem)


def _plan_max_gradient(target: Target, problem: PoolProblem) -> KernelPlan:
    """The tile engine compares every tap for a vector of inputs. A scatter takes a few cycles for each output."""
    op, window, spreading = problem.op, problem.op.window, SpreadPlan(target, problem.moving, problem.op)
    scattering = scatter_cycles(math.prod(op.out_shape), math.prod(window.shape), op.dtype, _may_collide(op))
    plane_bytes = math.prod([axis.length for axis in window.axes]) * problem.moving.inner.extent * ITEMSIZE[op.dtype]
    if not problem.moving.planar and plane_bytes > target.cache_bytes:
        scattering *= _FAR_SCATTER_SLOWDOWN
    spreads = spreading.is_possible and spreading.cycles < scattering
    is_narrow = op.argmax == "uint8" and not window.adaptive
    if is_narrow and all(axis.stride <= MOST_SHUFFLED_STRIDE for axis in window.axes):
        compute = arithmetic_type(op.dtype)
        requirements = Requirements(compute, inputs=(0, 2), weighted=True, rereads=math.inf, streamed=(1,))
        plan = StencilPlan(target, problem.whole, requirements)
        if plan.busy_cycles < (spreading.cycles if spreads else scattering) and plan.scratch.nbytes <= MOST_SCRATCH:
            return plan_max_backward(plan)
    if spreads:
        return spreading.kernel_plan()
    return plan_scatter(target, problem.arrays, window.dims, window, adds=_may_collide(op))


def _may_collide(op: Pool) -> bool:
    """Returns whether two gradients may go to one place. Indices can name any, but a tap lies in its own window."""
    overlaps = [axis.adaptive or (axis.outputs > 1 and axis.extent > axis.stride) for axis in op.window.axes]
    return op.argmax == "int64" or any(overlaps)


def _rereads(target: Target, reducer: Reducer, with_argmax: bool) -> float:
    if with_argmax:
        return _MOST_ARGMAX_REREADS
    if not reducer.maps_cheaply:
        return _MOST_MAPPED_REREADS
    return math.inf if target.vector_bytes == LINE else _MOST_NARROW_REREADS


def _prefers_boxes(target: Target, problem: Problem) -> bool:
    """Returns whether the windows share few elements, and are large enough to pay for a box's run-time bounds."""
    sharing = taps = 1
    for slide in problem.slides:
        axis = slide.axis
        if axis.adaptive:
            return True
        sharing *= minimum(axis.outputs, ceil_div(axis.extent, axis.stride))
        taps *= axis.size
    if not problem.slides:
        return False
    columns = problem.slides[-1].axis
    if problem.planar:
        strided = columns.stride > MOST_SHUFFLED_STRIDE or (columns.outputs <= 2 and columns.size >= 4)
        is_large = columns.size >= _LEAST_PLANAR_BOX_WIDTH and taps >= _LEAST_PLANAR_BOX_TAPS
        return (strided and sharing <= _MOST_STRIDED_BOX_SHARING) or (is_large and sharing <= _MOST_BOX_SHARING)
    is_shuffled = columns.stride <= MOST_SHUFFLED_STRIDE < columns.outputs
    few_channels = problem.inner.extent * 8 < target.vector_bytes and is_shuffled
    return sharing <= _MOST_BOX_SHARING and taps >= _LEAST_BOX_TAPS and not few_channels


def _beats_boxes(plan: StencilPlan) -> bool:
    """Returns whether the tile engine is faster. A huge tile may be mostly padding or gaps, which boxes skip."""
    if plan.scratch.nbytes <= MOST_SCRATCH:
        return True
    axes = [slide.axis for slide in plan.problem.slides]
    boxes = plan.problem.planes * math.prod(axis.outputs for axis in axes)
    real_taps = math.prod(min(axis.size, ceil_div(axis.length, axis.dilation)) for axis in axes)
    return plan.busy_cycles < boxes * (_CYCLES_PER_BOX + real_taps * _CYCLES_PER_BOX_TAP)
