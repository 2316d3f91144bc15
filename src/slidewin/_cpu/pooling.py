"""Which kernels run a pool, an unpooling, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from slidewin._core.dtypes import arithmetic_type
from slidewin._core.memory import Form
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Shape, Window, ceil_div
from slidewin._cpu.jit.frame import LINE
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.argmax import MOST_TAP_NUMBER
from slidewin._cpu.kernels.box_backward import plan_box_backward
from slidewin._cpu.kernels.box_pool import plan_box_pool
from slidewin._cpu.kernels.copy import lower_copy
from slidewin._cpu.kernels.gather import plan_gather
from slidewin._cpu.kernels.long_pool import lower_long_pool, pieces_of_long_pool
from slidewin._cpu.kernels.max_backward import plan_max_backward
from slidewin._cpu.kernels.mend import lower_mend_of_norm_gradient, mending
from slidewin._cpu.kernels.norm_pool_backward import lower_shares, lower_slopes
from slidewin._cpu.kernels.pool import plan_pool
from slidewin._cpu.kernels.scatter import plan_scatter, scatter, scatter_cycles
from slidewin._cpu.kernels.separable import SeparablePool
from slidewin._cpu.kernels.transposed import plan_transposed
from slidewin._cpu.loops.groups import BUSY_LANES, grouped
from slidewin._cpu.loops.problem import Array, Loop, Problem, axes_of, canonical
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.reducers.choice import reducer_for
from slidewin._cpu.stencil.planner import StencilPlan
from slidewin._cpu.stencil.tile_search import MOST_SCRATCH
from slidewin._cpu.stencil.traversal import MOST_SHUFFLED_STRIDE, Requirements
from slidewin._ops.pool import Pool, PoolGradient, Winners
from slidewin._ops.reductions import NORMS
from slidewin._ops.unpool import Unpool, UnpoolGradient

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


def lower_pool(
    program: Program[KernelPlan], target: Target, op: Pool, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    with mending(program, target, op, inputs[0], results[0]):
        lower_unmended_pool(program, target, op, inputs, results)


def lower_unmended_pool(
    program: Program[KernelPlan], target: Target, op: Pool, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    """Its sums and powers may leave their range. This is for a caller that mends a larger whole itself."""
    problem = PoolProblem(op, [*inputs, *results], backward=False)
    if pieces := pieces_of_long_pool(problem.moving, op):
        lower_long_pool(program, target, problem.moving, op, pieces, inputs[0], results[0])
    else:
        _launch_in_bounded_scratch(program, target, _plan_forward, problem, [*inputs, *results])


def lower_pool_gradient(
    program: Program[KernelPlan], target: Target, op: PoolGradient, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    (dy, *saved), (dx,) = inputs, results
    if op.pool.reduction in NORMS:
        _lower_norm_gradient(program, target, op.pool, dy, saved, dx)
        return
    with mending(program, target, op.pool, dy, dx, backward=True):
        _lower_linear_gradient(program, target, op.pool, [dy, dx, *saved])


def _lower_linear_gradient(program: Program[KernelPlan], target: Target, op: Pool, arrays: Sequence[Buffer]) -> None:
    """`arrays` are dy, dx and any argmax."""
    planner = _plan_max_gradient if op.argmax else _plan_average_gradient
    _launch_in_bounded_scratch(program, target, planner, PoolProblem(op, arrays, backward=True), arrays)


def _lower_norm_gradient(
    program: Program[KernelPlan], target: Target, op: Pool, dy: Buffer, saved: Sequence[Buffer], dx: Buffer
) -> None:
    (y, x), shares = saved, program.temporary(op.results()[0])
    lower_shares(program, target, op.p, dy, y, shares)
    _lower_linear_gradient(program, target, replace(op, reduction="avg", divisor=1), [shares, dx])
    lower_slopes(program, target, op.p, dx, x, dx)
    lower_mend_of_norm_gradient(program, target, op, dy, dx, y, x)


def lower_unpool(
    program: Program[KernelPlan], target: Target, op: Unpool, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    """The kernel fails if an index is out of range."""
    arrays = inputs[0], results[0], inputs[1]
    program.launch(plan_scatter(target, op.shape, op.dims, op.sizes, arrays, window=None), *arrays)


def lower_unpool_gradient(
    program: Program[KernelPlan],
    target: Target,
    op: UnpoolGradient,
    inputs: Sequence[Buffer],
    results: Sequence[Buffer],
) -> None:
    _lower_gather(program, target, op.unpool.dims, inputs, results[0], window=None)


def lower_winners(
    program: Program[KernelPlan], target: Target, op: Winners, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    _lower_gather(program, target, op.pool.window.dims, inputs, results[0], op.pool.window)


def _lower_gather(
    program: Program[KernelPlan],
    target: Target,
    dims: Shape,
    inputs: Sequence[Buffer],
    y: Buffer,
    window: Window | None,
) -> None:
    x, argmax = inputs
    sizes = tuple([x.shape[dim] for dim in dims])
    if plan := plan_gather(target, y.shape, dims, sizes, (y, x, argmax), window):
        program.launch(plan, y, x, argmax)
        return
    order = *[dim for dim in range(len(x.shape)) if dim not in dims], *dims
    in_planes = program.temporary(Form(x.dtype, x.shape, order))
    lower_copy(program, target, x, in_planes)
    _lower_gather(program, target, dims, (in_planes, argmax), y, window)


def _launch_in_bounded_scratch(
    program: Program[KernelPlan], target: Target, planner: Planner, problem: PoolProblem, operands: Sequence[Buffer]
) -> None:
    plan = _transposing_if_faster(planner, target, problem)
    if plan.scratch > MOST_SCRATCH and problem.op.argmax is None and len(problem.moving.slides) > 1:
        separable = SeparablePool(target, problem.whole, problem.op)
        if separable.temporary_bytes <= _MOST_TEMPORARIES_PER_SCRATCH * plan.scratch:
            separable.lower(program, *operands)
            return
    program.launch(plan, *operands)


def _transposing_if_faster(planner: Planner, target: Target, problem: PoolProblem) -> KernelPlan:
    window = problem.op.window
    last = window.axes[-1]
    run = problem.arrays[1].shape[window.dims[-1]]
    if _prefers_boxes(target, problem.moving):
        run = last.size if last.outputs > 1 else window.taps
    is_light = not problem.backward and (last.adaptive or last.size <= last.stride)  # transposing weighs twice as much
    groups = grouped(target, window, problem.arrays, run, BUSY_LANES / (1 + is_light))
    if groups is not None:
        op = replace(problem.op, window=groups.window)
        inner = planner(target, PoolProblem(op, groups.arrays, problem.backward))
        if inner.generator is not scatter:  # it gains nothing from lanes, and groups that overlap would add twice
            return plan_transposed(groups, inner, written=(1,) if problem.backward else (1, 2))
    return planner(target, problem)


def _plan_forward(target: Target, problem: PoolProblem) -> KernelPlan:
    op, with_argmax = problem.op, problem.op.argmax is not None
    reducer = reducer_for(op)
    boxes = problem.whole if with_argmax else problem.moving
    last_tap = sum([slide.index_step * (slide.axis.extent - 1) for slide in boxes.slides]) if with_argmax else 0
    if not _prefers_boxes(target, boxes) and last_tap < MOST_TAP_NUMBER:
        requirements = Requirements(
            reducer.compute,
            outputs=(1, 2) if with_argmax else (1,),
            with_argmax=with_argmax,
            overlap=reducer.overlap,
            rereads=_rereads(target, reducer, with_argmax),
            folds=not with_argmax,
            sizes_vary=op.sizes_vary,
            streamed=(1, 2) if with_argmax else (1,),
        )
        plan = StencilPlan(target, problem.whole, requirements)
        if _beats_boxes(plan):
            return plan_pool(plan, op, reducer)
    return plan_box_pool(target, boxes, op, reducer)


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
