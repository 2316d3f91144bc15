"""Any window, large or adaptive, and any reduction: y[o] = the reduction of x over the real taps of o.

Bytes: x and y once each where windows do not overlap; overlapping ones read again through the caches. Each output's
real taps are found before the loop, and several threads share a long row. When a few outputs have very long windows,
as in global pooling, the longest axis is cut into pieces for separate programs, and a second kernel merges those.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from slidewin._core.operations import Pool
from slidewin._core.window import ceil_div
from slidewin._cuda.frame import WIDTH, Frame, present
from slidewin._cuda.lanes import Lanes, aligned, element_at, locate, offset_at, program_number, unravel, vector_at
from slidewin._cuda.launch import WARP, Launch, Operand, fixed, fixed_if, power_of_two_above
from slidewin._cuda.reducers import Reducer, collapse, empty, empty_second, merge, norm, single
from slidewin._cuda.spans import Divisor, average, divisor_for, mark_share, real_taps, spans_for, start_of
from slidewin._cuda.values import masked_load, narrow, sum_type, worst_value

WARPS = 4
BLOCK = 1024
"""Elements that a program loads in one step."""
ENOUGH_PROGRAMS = 1024
SHORTEST_PIECE = 16
"""Steps of the loop, below which a window is not worth cutting."""
LONG_SUM = 64
"""Terms per thread, past which sums are kept in float64."""
STEEPEST_POWER = 2**20
"""A greater finite p takes float64. A GPU's float32 quotient is off by up to 2 ulp, and the error is raised to p."""

_TORCH_TYPES = {
    tl.float32: torch.float32, tl.float64: torch.float64, tl.int32: torch.int32, tl.int64: torch.int64,
    tl.uint32: torch.uint32, tl.uint64: torch.uint64,
}  # fmt: skip


class Block(NamedTuple):
    """What a program holds at once: taps along the width, outputs, and channels of each."""

    taps: Any
    outputs: Any
    vector: Any


class Pieces(NamedTuple):
    """Each window is cut along `axis` into `count` pieces, which have at most `taps` taps along each axis."""

    axis: Any
    count: Any
    taps: Any


class Results(NamedTuple):
    y_strides: Any
    mark_strides: Any
    lanes: Lanes
    spans: Any
    divisor: Divisor | None
    reducer: Reducer


@triton.jit
def _write(
    y: tl.tensor, marks: tl.tensor, partial: tl.tuple, output: tl.tuple, live: tl.tensor, results: Results
) -> None:
    vector: tl.constexpr = partial[0].shape[1]
    value = partial[0]
    if results.reducer.reduction == "lp":
        value = norm(partial, results.reducer.p)
    elif results.reducer.reduction == "avg":
        value = average(value, output, results.spans, results.divisor)
    if results.reducer.limits is not None:
        lowest, highest = [tl.full(value.shape, limit, value.dtype) for limit in results.reducer.limits]
        value = tl.minimum(tl.maximum(value, lowest), highest)
    tl.store(element_at(y, output, output, results.y_strides, vector), narrow(value, y.dtype.element_ty), live)
    if marks is not None:
        tl.store(
            element_at(marks, output, output, results.mark_strides, vector), partial[1].to(marks.dtype.element_ty), live
        )


@triton.jit
def pool_looped_kernel(
    x: tl.tensor,
    y: tl.tensor,
    marks: tl.tensor,
    x_strides: tl.tuple,
    results: Results,
    block: Block,
    pieces: Pieces,
) -> None:
    """With more than one piece, `y` and `marks` are scratch for the two halves of the partial results."""
    piece = program_number(results.lanes) % pieces.count
    number = program_number(results.lanes) // pieces.count * block.outputs + tl.arange(0, block.outputs)[:, None]
    output, live = unravel(number, results.lanes), number < results.lanes.total
    corner: tl.tuple = ()
    counts: tl.tuple = ()
    mark = number * 0
    for axis in tl.static_range(3):
        first, count = real_taps(output[axis], results.spans[axis])
        if axis == pieces.axis:
            first, count = first + piece * pieces.taps[axis], count - piece * pieces.taps[axis]
        corner += (start_of(output[axis], results.spans[axis]) + first * results.spans[axis].dilation,)
        mark += mark_share(output[axis], first, results.spans[axis])
        counts += (tl.minimum(count, pieces.taps[axis]),)

    offset = offset_at(corner, output, x_strides, block.vector)
    steps = [results.spans[axis].dilation * x_strides[axis] for axis in (0, 1, 2)]
    across = tl.arange(0, block.taps)[:, None, None]
    partials = empty((block.taps, block.outputs, block.vector), results.reducer)
    for depth in range(pieces.taps[0]):
        for height in range(pieces.taps[1]):
            row = vector_at(x, offset + depth * steps[0] + height * steps[1], block.vector)[None, :, :]
            row_mark = mark + depth * results.spans[0].mark_per_tap + height * results.spans[1].mark_per_tap
            row_taps = tl.where(live & (depth < counts[0]) & (height < counts[1]), counts[2], 0)
            for width in range(0, pieces.taps[2], block.taps):
                tap = width + across
                real = tap < row_taps[None, :, :]
                value = masked_load(row + tap * aligned(steps[2], block.vector), real, results.reducer.worst)
                tap_mark = row_mark[None, :, :] + tap * results.spans[2].mark_per_tap
                partials = merge(partials, single(value, tap_mark, real, results.reducer), results.reducer)

    partial = collapse(partials, results.reducer)
    if pieces.axis < 0:
        _write(y, marks, partial, output, live, results)
    else:
        slot = (piece * results.lanes.total + number) * block.vector
        tl.store(vector_at(y, slot, block.vector), partial[0], live)
        tl.store(vector_at(marks, slot, block.vector), partial[1], live)


@triton.jit
def merge_pieces_kernel(
    firsts: tl.tensor,
    seconds: tl.tensor,
    y: tl.tensor,
    marks: tl.tensor,
    results: Results,
    block: Block,
    count: tl.tensor,
) -> None:
    output, live = locate(results.lanes, block.outputs)
    number = program_number(results.lanes) * block.outputs + tl.arange(0, block.outputs)[:, None]
    piece = tl.arange(0, block.taps)[:, None, None]
    slot = (piece * results.lanes.total + number[None, :, :]) * block.vector + tl.arange(0, block.vector)[None, None, :]
    real = (piece < count) & live[None, :, :]
    first = masked_load(firsts + slot, real, results.reducer.worst)
    second = masked_load(seconds + slot, real, empty_second(results.reducer.reduction))
    _write(y, marks, collapse((first, second), results.reducer), output, live, results)


def _reducer(op: Pool, frame: Frame, terms: int) -> Reducer:
    """`terms` is how many elements one thread merges in a row."""
    dtype, marked = present(frame.inputs)[0].dtype, frame.outputs[1] is not None
    needs_float64 = op.reduction == "lp" and (op.p < 1 or STEEPEST_POWER < op.p < math.inf)
    first = second = sum_type(dtype, terms > LONG_SUM or needs_float64)
    if op.reduction in ("max", "min"):
        narrow_type = tl.float32 if dtype.is_floating_point else tl.int32
        first = narrow_type if dtype.itemsize < 4 else getattr(tl, op.dtype)
    if op.reduction != "lp":
        second = tl.int64 if frame.reach >= 2**30 else tl.int32
    rounds = op.reduction == "avg" and not dtype.is_floating_point
    limits = fixed((worst_value(dtype, "max"), worst_value(dtype, "min"))) if rounds else None
    return Reducer(op.reduction, first, second, fixed(worst_value(dtype, op.reduction)), marked, op.p, limits)


def _block(frame: Frame, taps: list[int], outputs: int, vector: int) -> Block:
    threads, row = WARPS * WARP, power_of_two_above(taps[WIDTH])
    width = frame.axes[WIDTH]
    if not frame.channels_last and (width.adaptive or width.stride > 1 or width.outputs == 1):
        # Threads share a row, to coalesce, but few enough that each takes several steps before they are merged.
        across = min(row, max(8, power_of_two_above(math.prod(taps)) // 8), BLOCK if outputs < WARP else BLOCK // 4)
        return Block(across, min(BLOCK // across, threads), 1)
    if outputs < WARP:
        across = min(row, WARP)
        return Block(across, min(BLOCK // (across * vector), threads), vector)
    return Block(min(row, 4), threads, vector)


class Plan(NamedTuple):
    """One launch, or with `merge` two, joined by `slots` partial results."""

    reduce: Launch
    merge: Launch | None = None
    slots: int = 0

    def __call__(self, x: torch.Tensor, y: torch.Tensor, marks: torch.Tensor | None) -> None:
        if self.merge is None:
            return self.reduce(x, y, marks)
        firsts, seconds = (x.new_empty(self.slots, dtype=item.dtype) for item in present(self.merge.operands[:2]))
        self.reduce(x, firsts, seconds)
        self.merge(firsts, seconds, y, marks)


def plan(op: Pool, frame: Frame) -> Plan:
    frame = frame.with_whole_axes_joined()
    (x,), (y, marks) = frame.inputs, frame.outputs
    vector = min(frame.channel_width(), 4 if op.reduction == "lp" or marks else 8)
    lanes = frame.lanes(frame.out_shape[:3], vector)
    taps = [min(axis.size, ceil_div(axis.length, axis.dilation)) for axis in frame.axes]

    block = _block(frame, taps, lanes.total, vector)
    programs = ceil_div(lanes.total, block.outputs)

    steps = [*taps[:WIDTH], ceil_div(taps[WIDTH], block.taps)]
    longest = steps.index(max(steps))
    count = max(1, min(ENOUGH_PROGRAMS // programs, math.prod(steps) // SHORTEST_PIECE, steps[longest]))
    steps[longest] = ceil_div(steps[longest], count)
    piece = min(taps[longest], steps[longest] * (block.taps if longest == WIDTH else 1))
    count, taps[longest] = ceil_div(taps[longest], piece), piece
    bounds = tuple(fixed_if(size == 1, size) for size in taps)
    pieces = Pieces(fixed(longest), count, bounds) if count > 1 else Pieces(fixed(-1), fixed(1), bounds)

    reducer = _reducer(op, frame, math.prod(steps))
    divisor = divisor_for(op) if op.reduction == "avg" else None
    spans = spans_for(frame, marks, unrolled=False)
    results = Results(frame.strides(y), frame.strides(marks), lanes, spans, divisor, reducer)
    arguments = (frame.strides(x), results, fixed(block), pieces)
    if count == 1:
        return Plan(Launch(pool_looped_kernel, (x, y, marks), arguments, programs, WARPS, frame.reach))

    halves = [Operand(_TORCH_TYPES[kind], ()) for kind in (reducer.first_type, reducer.second_type)]
    reduce = Launch(pool_looped_kernel, (x, *halves), arguments, programs * count, WARPS, frame.reach)
    at_once = WARP if count <= WARP else ENOUGH_PROGRAMS
    merged = Block(at_once, max(1, BLOCK // (at_once * vector)), vector)
    merging = (results, fixed(merged), count)
    merge_programs = ceil_div(lanes.total, merged.outputs)
    merge_launch = Launch(merge_pieces_kernel, (*halves, y, marks), merging, merge_programs, 2 * WARPS, frame.reach)
    return Plan(reduce, merge_launch, count * lanes.total * vector)
