"""The gradient of any window, as a gather: dx[i] = the sum, over the windows o that hold i, of dy[o] / divisor[o]
for an average, or of dy[o] where the mark of o names i.

Bytes: dx once; dy and the marks come through the caches. The range of windows around i is found before the loop.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from slidewin._core.operations import Pool
from slidewin._core.window import Axis, ceil_div
from slidewin._cuda.frame import Frame, present
from slidewin._cuda.lanes import Lanes, element_at, locate
from slidewin._cuda.launch import WARP, Launch, fixed, fixed_if
from slidewin._cuda.spans import Divisor, Span, divisor_for, mark_share, reciprocal_of, spans_for, start_of
from slidewin._cuda.values import narrow, sum_type

WARPS = 4
LONG_SUM = 64


@triton.jit
def _windows_around(position: tl.tensor, span: Span) -> tl.tuple:
    """The first output whose window spans `position`, and the one past the last."""
    if span.adaptive:
        first = position * span.outputs // span.length
        end = ((position + 1) * span.outputs + span.length - 1) // span.length
    else:
        shifted = position + span.before
        first = (tl.maximum(shifted - (span.size - 1) * span.dilation, 0) + span.stride - 1) // span.stride
        end = tl.minimum(shifted // span.stride + 1, span.outputs)
    return first, end


@triton.jit
def _visit(position: tl.tensor, windows: tl.tuple, step: tl.tensor, span: Span) -> tl.tuple:
    """One of the outputs around `position`, whether a tap of it lies there, and that tap's term of the mark."""
    output = windows[0] + step
    distance = position - start_of(output, span)
    hits = (output < windows[1]) & (distance % span.dilation == 0)
    return output, hits, mark_share(output, distance // span.dilation, span)


@triton.jit
def pool_looped_backward_kernel(
    dy: tl.tensor,
    marks: tl.tensor,
    dx: tl.tensor,
    dy_strides: tl.tuple,
    mark_strides: tl.tuple,
    dx_strides: tl.tuple,
    lanes: Lanes,
    spans: tl.tuple,
    overlaps: tl.tuple,
    divisor: Divisor,
    total_type: tl.constexpr,
    count: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    """`overlaps` is the most windows that span one position, along each axis."""
    place, live = locate(lanes, count)
    windows = [_windows_around(place[axis], spans[axis]) for axis in (0, 1, 2)]
    total = tl.full((count, vector), 0, total_type)
    for depth_step in range(overlaps[0]):
        depth, depth_hits, depth_mark = _visit(place[0], windows[0], depth_step, spans[0])
        for height_step in range(overlaps[1]):
            height, height_hits, height_mark = _visit(place[1], windows[1], height_step, spans[1])
            for width_step in range(overlaps[2]):
                width, width_hits, width_mark = _visit(place[2], windows[2], width_step, spans[2])
                hits = live & depth_hits & height_hits & width_hits
                output = (depth, height, width)
                slope = tl.load(element_at(dy, output, place, dy_strides, vector), hits, 0).to(total_type)
                if marks is None:
                    total += tl.where(hits, slope * reciprocal_of(output, spans, divisor, total_type), 0)
                else:
                    found = tl.load(element_at(marks, output, place, mark_strides, vector), hits, 0)
                    total += tl.where(found == depth_mark + height_mark + width_mark, slope, 0)
    tl.store(element_at(dx, place, place, dx_strides, vector), narrow(total, dx.dtype.element_ty), live)


def _overlap(axis: Axis) -> int:
    most = ceil_div(axis.outputs, axis.length) + 1 if axis.adaptive else ceil_div(axis.extent, axis.stride)
    return min(most, axis.outputs)


def plan(op: Pool, frame: Frame) -> Launch:
    frame = frame.with_whole_axes_joined()
    marks = frame.outputs[1]
    vector = frame.channel_width()
    lanes = frame.lanes(frame.in_shape[:3], vector)
    overlaps = [_overlap(axis) for axis in frame.axes]
    count = WARPS * WARP * max(1, 4 // vector)
    operands = (*frame.outputs, *frame.inputs)
    arguments = (
        *map(frame.strides, operands),
        lanes,
        spans_for(frame, marks, unrolled=False),
        tuple(fixed_if(overlap == 1, overlap) for overlap in overlaps),
        divisor_for(op) if marks is None else None,
        sum_type(present(frame.inputs)[0].dtype, math.prod(overlaps) > LONG_SUM),
        fixed(count),
        fixed(vector),
    )
    return Launch(pool_looped_backward_kernel, operands, arguments, ceil_div(lanes.total, count), WARPS, frame.reach)
