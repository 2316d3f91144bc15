"""Which kernels run a pool, an unpooling, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from slidewin._core import Array, Buffer, Form, Loop, Shape, Window, arithmetic_type, ceil_div, views
from slidewin._cpu.jit import LINE, CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.problem import Problem, axes_of, canonical
from slidewin._cpu.loops.replay import PieceLowering
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.window.groups import BUSY_LANES, Groups, grouped
from slidewin._cpu.window.pool.argmax import MOST_TAP_NUMBER
from slidewin._cpu.window.pool.box_backward import plan_box_backward
from slidewin._cpu.window.pool.box_pool import plan_box_pool
from slidewin._cpu.window.pool.epilogue import PoolEpilogue
from slidewin._cpu.window.pool.gather import plan_gather
from slidewin._cpu.window.pool.kernel import plan_pool
from slidewin._cpu.window.pool.long_pool import lower_long_pool, pieces_of_long_pool
from slidewin._cpu.window.pool.max_backward import plan_max_backward
from slidewin._cpu.window.pool.mend import lower_mend_of_norm_gradient, mending
from slidewin._cpu.window.pool.norm_backward import lower_shares, lower_slopes
from slidewin._cpu.window.pool.scatter import plan_scatter, scatter, scatter_cycles
from slidewin._cpu.window.pool.separable import SeparablePool
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.tile_search import MOST_SCRATCH
from slidewin._cpu.window.stencil.traversal import MOST_SHUFFLED_STRIDE, Requirements
from slidewin._cpu.window.transposed import plan_transposed
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops.pool import Pool, PoolGradient, Winners
from slidewin._ops.reductions import NORMS
from slidewin._ops.unpool import Unpool, UnpoolGradient

_PIECE_BYTES = 32 << 20
"""A pool that goes one axis at a time has temporaries of about this size, unless a single plane takes more."""
_MOST_TEMPORARIES_PER_SCRATCH = 8
"""One axis at a time must take less memory than so many threads' tiles, which for a vast plane it does not."""
_MOST_NARROW_REREADS = 4
"""For vectors that are narrower than a cache line."""
_MOST_ARGMAX_REREADS = 3
_MOST_MAPPED_REREADS = 2
_CYCLES_PER_BOX = 20
_CYCLES_PER_BOX_TAP = 0.25

# Where boxes are preferred. "Sharing" is the number of windows that hold an element.
_MOST_BOX_SHARING = 2
_MOST_STRIDED_BOX_SHARING = 16
_LEAST_BOX_TAPS = 16
_LEAST_PLANAR_BOX_TAPS = 32
_LEAST_PLANAR_BOX_WIDTH = 8


class PoolProblem:
    """A pool or its gradient on these arrays: the one that is read, the one that is written, and any argmax."""

    def __init__(self, op: Pool, arrays: Sequence[Array], backward: bool) -> None:
        self.op, self.arrays, self.backward = op, arrays, backward
        loops, slides = axes_of(op.window, arrays)
        self.whole = self.moving = canonical(loops.values(), slides, arrays, backward=backward)
        """In `moving`, an axis whose window does nothing is a loop."""
        if idle := [slide for slide in slides if slide.is_identity]:
            loops |= {slide.dim: Loop(slide.axis.length, slide.strides) for slide in idle}
            moving = [slide for slide in slides if slide not in idle]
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


def _problem_of(step: Step[Pool | PoolGradient]) -> PoolProblem:
    arrays = step.inputs[0], *step.outputs, *step.inputs[1:]
    if isinstance(step.op, PoolGradient):
        return PoolProblem(step.op.pool, arrays, backward=True)
    return PoolProblem(step.op, arrays, backward=False)


def lower_pool_gradient(program: CpuProgram, step: Step[PoolGradient]) -> None:
    op = step.op.pool
    if op.reduction in NORMS:
        _lower_norm_gradient(program, op, *step.inputs, dx=step.output)
        return
    with mending(program, op, step.inputs[0], step.output, backward=True):
        _lower_linear_gradient(program, step)


def _lower_linear_gradient(program: CpuProgram, step: Step[PoolGradient]) -> None:
    planner = _plan_max_gradient if step.op.pool.argmax else _plan_average_gradient
    _launch_in_bounded_scratch(program, planner, _problem_of(step), step)


def _lower_norm_gradient(program: CpuProgram, op: Pool, dy: Buffer, y: Buffer, x: Buffer, *, dx: Buffer) -> None:
    shares = program.temporary(op.results()[0])
    lower_shares(program, op.p, dy, y, shares)
    _lower_linear_gradient(program, Step(PoolGradient(replace(op, reduction="avg", divisor=1)), (shares,), (dx,)))
    lower_slopes(program, op.p, dx, x, dx)
    lower_mend_of_norm_gradient(program, op, dy, dx, y, x)


def lower_unpool(program: CpuProgram, step: Step[Unpool]) -> None:
    """The kernel fails if an index is out of range."""
    op, arrays = step.op, (step.inputs[0], step.output, step.inputs[1])
    program.launch(plan_scatter(program.target, op.shape, op.dims, op.sizes, arrays, window=None), *arrays)


def lower_unpool_gradient(program: CpuProgram, step: Step[UnpoolGradient]) -> None:
    _lower_gather(program, step.op.unpool.dims, step.inputs, step.output, window=None)


def lower_winners(program: CpuProgram, step: Step[Winners]) -> None:
    _lower_gather(program, step.op.pool.window.dims, step.inputs, step.output, step.op.pool.window)


def _lower_gather(program: CpuProgram, dims: Shape, inputs: Sequence[Buffer], y: Buffer, window: Window | None) -> None:
    x, argmax = inputs
    sizes = tuple([x.shape[dim] for dim in dims])
    if plan := plan_gather(program.target, y.shape, dims, sizes, (y, x, argmax), window):
        program.launch(plan, y, x, argmax)
        return
    order = *[dim for dim in range(len(x.shape)) if dim not in dims], *dims
    in_planes = program.temporary(Form(x.dtype, x.shape, order))
    lower_copy(program, x, in_planes)
    _lower_gather(program, dims, (in_planes, argmax), y, window)


def _launch_in_bounded_scratch(
    program: CpuProgram, planner: Planner, problem: PoolProblem, step: Step[Pool | PoolGradient]
) -> None:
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
    if _prefers_boxes(target, problem.moving):
        run = last.size if last.outputs > 1 else window.taps
    is_light = not problem.backward and (last.adaptive or last.size <= last.stride)  # transposing weighs twice as much
    return grouped(target, window, arrays, run, BUSY_LANES / (1 + is_light))


def _transposing_if_faster(planner: Planner, target: Target, problem: PoolProblem) -> KernelPlan:
    groups = _groups_to_transpose(target, problem, problem.arrays)
    if groups is not None:
        op = replace(problem.op, window=groups.window)
        inner = planner(target, PoolProblem(op, groups.arrays, problem.backward))
        if inner.generator is not scatter:  # it gains nothing from lanes, and groups that overlap would add twice
            return plan_transposed(groups, inner, written=(1,) if problem.backward else (1, 2))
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
    op = problem.op
    undilated = all(axis.dilation == 1 for axis in op.window.axes)
    if not (op.window.adaptive or (undilated and _prefers_boxes(target, problem.moving))):
        requirements = Requirements(
            arithmetic_type(op.dtype),
            rereads=0 if op.divisor_varies else math.inf,
            folds=not op.divisor_varies,
            streamed=(1,),
        )
        plan = StencilPlan(target, problem.whole, requirements)
        if not undilated or _beats_boxes(plan):  # staging divides each element; in place, the sums are divided
            if plan.traversal.in_place or any(plan.traversal.folded):
                return plan_pool(plan, op, reducer_for(op))
            return plan_pool(plan, op, Reducer(op.dtype), divides_elements=True)
    return plan_box_backward(target, problem.moving, op)


def _plan_max_gradient(target: Target, problem: PoolProblem) -> KernelPlan:
    op, window = problem.op, problem.op.window
    is_narrow = op.argmax == "uint8" and not window.adaptive
    if is_narrow and all(axis.stride <= MOST_SHUFFLED_STRIDE for axis in window.axes):
        # The tile engine compares every tap for a vector of inputs. A scatter takes a few cycles for each output.
        requirements = Requirements(
            arithmetic_type(op.dtype),
            inputs=(0, 2),
            weighted=True,
            rereads=math.inf,
            streamed=(1,),
        )
        plan = StencilPlan(target, problem.whole, requirements)
        is_cheaper = plan.busy_cycles < scatter_cycles(math.prod(op.out_shape), math.prod(window.shape), op.dtype)
        if is_cheaper and plan.scratch.nbytes <= MOST_SCRATCH:
            return plan_max_backward(plan)
    lengths = tuple(axis.length for axis in window.axes)
    return plan_scatter(target, op.out_shape, window.dims, lengths, problem.arrays, window)


def _rereads(target: Target, reducer: Reducer, with_argmax: bool) -> float:
    if with_argmax:
        return _MOST_ARGMAX_REREADS
    if not reducer.maps_cheaply:
        return _MOST_MAPPED_REREADS
    return math.inf if target.vector_bytes == LINE else _MOST_NARROW_REREADS


def _prefers_boxes(target: Target, problem: Problem) -> bool:
    """Boxes suit windows that share few elements, if they are large enough to pay for their bounds."""
    sharing = taps = 1
    for slide in problem.slides:
        axis = slide.axis
        if axis.adaptive:
            return True
        sharing *= min(axis.outputs, ceil_div(axis.extent, axis.stride))
        taps *= axis.size
    if not problem.slides:
        return False
    columns = problem.slides[-1].axis
    if problem.planar:
        strided = columns.stride > MOST_SHUFFLED_STRIDE or (columns.outputs <= 2 and columns.size >= 4)
        if strided and sharing <= _MOST_STRIDED_BOX_SHARING:
            return True
        return (
            sharing <= _MOST_BOX_SHARING and columns.size >= _LEAST_PLANAR_BOX_WIDTH and taps >= _LEAST_PLANAR_BOX_TAPS
        )
    is_shuffled = columns.stride <= MOST_SHUFFLED_STRIDE < columns.outputs
    few_channels = problem.inner.extent * 8 < target.vector_bytes and is_shuffled
    return sharing <= _MOST_BOX_SHARING and taps >= _LEAST_BOX_TAPS and not few_channels


def _beats_boxes(plan: StencilPlan) -> bool:
    """A huge tile may be mostly padding or the gaps of a dilation, which boxes skip."""
    if plan.scratch.nbytes <= MOST_SCRATCH:
        return True
    axes = [slide.axis for slide in plan.problem.slides]
    boxes = plan.problem.planes * math.prod(axis.outputs for axis in axes)
    real_taps = math.prod(min(axis.size, ceil_div(axis.length, axis.dilation)) for axis in axes)
    return plan.busy_cycles < boxes * (_CYCLES_PER_BOX + real_taps * _CYCLES_PER_BOX_TAP)
