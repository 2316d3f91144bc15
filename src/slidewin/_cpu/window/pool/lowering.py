"""Lowers a pool as users call it, with its border, its NaNs, its view and its epilogue.

The filter kernel does borders itself, and takes long windows of stride 1. Any other pool goes to the kernels of
`choice`, in pieces if it must first be gathered or counted.
"""

from __future__ import annotations

import math
from dataclasses import replace

from slidewin._core import FLOATS, ITEMSIZE, Axis, Buffer, DType, Form, contiguous, views
from slidewin._cpu.filters.geometry import geometry_of
from slidewin._cpu.filters.lowering import lower_pool_as_filter
from slidewin._cpu.filters.schedule import SLACK, Completion
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.loops.epilogue import cycles_per_vector
from slidewin._cpu.rows.number import number_like
from slidewin._cpu.rows.pointwise import lower_pointwise
from slidewin._cpu.window.gathering import gathering, is_worth_gathering, pieces_of
from slidewin._cpu.window.pool.choice import lower_dense_pool, plan_fused_pool
from slidewin._cpu.window.pool.epilogue import PoolEpilogue
from slidewin._cpu.window.pool.mend import lower_mend, mending
from slidewin._cpu.window.pool.reindex import lower_reindex
from slidewin._cpu.window.pool.retry import retrying
from slidewin._graph.step import Fusion, Step
from slidewin._ops.arguments import MAX_AXES
from slidewin._ops.bordered import Bordered, without_border
from slidewin._ops.formulas import X, operand, substituted, where
from slidewin._ops.pool import Pool

_LONG_WINDOW = 9
_LONG_ROW_BYTES = 256
"""From both of these on the filter kernel beats the tile engine, as measured on Zen 3."""
_MOST_TAPS_PER_OUTPUT = 4
"""A window that is longer than that is better read as a box."""

_COUNT, _FEWEST, _DIVISOR, _TOTAL = map(operand, range(4))
"""These are the operands of a `Completion`, and the total where that is an array too."""


def lower_pool(program: CpuProgram, step: Step[Pool | Bordered]) -> None:
    op, border = without_border(step.op), step.op.border if isinstance(step.op, Bordered) else None
    if step.formula != X:
        _lower_with_epilogue(program, Step(op, step.inputs, step.outputs, step.fusion, step.compute))
    elif border is None and _has_wide_sums(op):
        _lower_unmended(program, step._replace(op=replace(op, assumes_small_values=True)))
        with retrying(program):
            _lower_unmended(program, step)
    else:
        with mending(program, op, step.inputs[0], step.output, border=border):
            _lower_unmended(program, step)


def _lower_with_epilogue(program: CpuProgram, step: Step[Pool]) -> None:
    """The tile engine and the box kernel apply the epilogue themselves. After any other, it is a launch of its own."""
    op, (x,), y, operands = step.op, step.inputs, step.output, step.operands
    epilogue = PoolEpilogue(step.formula, step.compute, marks_overflow=op.sums_may_overflow)
    is_direct = not (is_worth_gathering(op.window, x) or _prefers_filter(op, x))
    if is_direct and (plan := plan_fused_pool(program.target, step, epilogue)):
        vectors = math.prod(y.shape) * ITEMSIZE[step.compute] / program.target.vector_bytes
        program.launch(plan._replace(cycles=plan.cycles + vectors * cycles_per_vector(step.fusion)), x, y, *operands)
        if epilogue.marks_overflow:
            lower_mend(program, op, "marks", (x, y, *operands), plan.tasks, is_watched=True, epilogue=epilogue)
        return
    pooled = program.temporary(op.results()[0])
    lower_pool(program, Step(op, (x,), (pooled,)))
    formula = substituted(step.formula, {X: operand(len(operands))})
    lower_pointwise(program, step.compute, y, Fusion(formula, (*operands, pooled)))


def _has_wide_sums(op: Pool) -> bool:
    """Returns whether exact sums have 128 bits, which no vector holds. It then pays to try small values first."""
    is_rounded = op.reduction == "avg" and op.result_type not in FLOATS and not op.skips_nan
    return is_rounded and op.dtype in ("int64", "uint64")


def _lower_unmended(program: CpuProgram, step: Step[Pool | Bordered]) -> None:
    op, (x,) = without_border(step.op), step.inputs
    is_scattered = is_worth_gathering(op.window, x)
    needs_gathering = is_scattered or isinstance(step.op, Bordered)
    if needs_gathering and _suits_filter(op):
        lower_pool_as_filter(program, step)
    elif needs_gathering or _needs_counts(op) or len(op.window.dims) > MAX_AXES:
        _lower_in_pieces(program, step, is_scattered)
    else:
        _lower_dense(program, Step(op, step.inputs, step.outputs))


def _lower_in_pieces(program: CpuProgram, step: Step[Pool | Bordered], is_scattered: bool) -> None:
    op = without_border(step.op)
    is_counted = _needs_counts(op)
    dtype: DType = "float64" if is_counted and op.dtype not in FLOATS else op.dtype  # only floats are counted

    def lower_gathered(program: CpuProgram, piece: Step[Pool]) -> None:
        piece = piece._replace(op=replace(piece.op, window=piece.op.window.along(dims)))
        (_lower_counted if is_counted else _lower_dense)(program, piece)

    dims = op.window.dims if len(op.window.dims) <= MAX_AXES else op.window.without_identities().dims
    lower = gathering(program, lower_gathered, dtype, gathers_all=is_scattered)
    for piece in pieces_of(step, dtype, cuts_all=is_scattered or is_counted):
        lower(piece.step)
        if op.argmax == "int64":  # the number of a tap would be the same in any piece
            lower_reindex(program, op.window, piece, dims, skips_nan=is_counted)


def _lower_dense(program: CpuProgram, step: Step[Pool]) -> None:
    if _prefers_filter(step.op, step.inputs[0]):
        lower_pool_as_filter(program, step)
    else:
        lower_dense_pool(program, step)


def _prefers_filter(op: Pool, x: Buffer) -> bool:
    return _suits_filter(op) and any([axis.size >= _LONG_WINDOW for axis in op.window.axes]) and _has_long_rows(op, x)


def _needs_counts(op: Pool) -> bool:
    """Returns whether values must be counted. An extreme of none is NaN by itself, and a plain sum may be of none."""
    if op.min_count is None:
        return False
    if op.definition.selects:
        return op.min_count > 1 or op.argmax is not None
    return op.min_count > 0 or op.reduction != "sum" or op.dtype not in FLOATS


def _suits_filter(op: Pool) -> bool:
    return not (op.argmax or _needs_counts(op)) and all(map(_slides_by_one, op.window.axes))


def _slides_by_one(axis: Axis) -> bool:
    is_plain = not axis.adaptive and axis.stride == axis.dilation == 1 and not axis.passes_padding
    return is_plain and axis.size <= _MOST_TAPS_PER_OUTPUT * axis.outputs


def _has_long_rows(op: Pool, x: Buffer) -> bool:
    geometry = geometry_of(op.window, {}, [x], views.order_of(x))
    return geometry.dimensions[-1].axis.outputs * geometry.channels.extent * ITEMSIZE[x.dtype] >= _LONG_ROW_BYTES


def _lower_counted(program: CpuProgram, step: Step[Pool]) -> None:
    """Counts the values of a piece, reduces them while they are still in the cache, and completes y from both."""
    op, (x,), (y, *argmax) = step.op, step.inputs, step.outputs
    compute = op.float_arithmetic
    form = Form("uint16" if op.window.taps < 2**16 else "float64", y.shape, views.order_of(x))
    counts = Buffer(program.temporary(contiguous(form.dtype, (math.prod(y.shape) + SLACK,))).number, *form.layout())
    _lower_dense(program, Step(op.counting(counts.dtype), (x,), (counts,)))

    reducing = replace(op, min_count=0, divisor=None, reduction=op.reduction if op.definition.selects else "sum")
    value = X / (_DIVISOR if op.divisor else _COUNT) if op.definition.divides else X
    formula, numbers = where(_COUNT < _FEWEST, math.nan, value), (op.fewest_values, op.divisor or 1)
    if _suits_filter(reducing) and _has_long_rows(reducing, x):
        completion = Completion(formula, counts.dtype, numbers)
        lower_pool_as_filter(program, Step(reducing, (x,), (y,), Fusion(operands=(counts,))), completion)
        return
    totals = y
    if not op.definition.selects:
        totals, reducing = program.temporary(form._replace(dtype=compute)), replace(reducing, result=compute)
    _lower_dense(program, Step(reducing, (x,), (totals, *argmax)))
    operands = counts, *[number_like(program, number, compute, y) for number in numbers], totals
    lower_pointwise(program, compute, y, Fusion(substituted(formula, {X: _TOTAL}), operands))
