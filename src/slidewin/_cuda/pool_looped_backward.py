"""The gradient of any window is a gather: dx[i] = the sum, over the windows o that hold i, of dy[o] / divisor[o]
for an average, of dy[o] where the argmax of o names i, or of dy[o] sign(x[i]) (|x[i]| / y[o])^(p - 1) for a p-norm.

Bytes: dx once; dy and the argmax come through the caches. The range of windows around i is found before the loop.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from slidewin._core import Axis, ceil_div
from slidewin._cuda.axes import (
    DeviceAxis,
    DivisorRule,
    argmax_term,
    device_window,
    divisor_for,
    reciprocal_of,
    start_of,
)
from slidewin._cuda.geometry import WindowGeometry
from slidewin._cuda.lanes import Lanes, element_at, locate
from slidewin._cuda.launch import THREADS, CudaProgram, KernelCall, fixed, fixed_if
from slidewin._cuda.values import LONG_SUM, narrow, sum_type
from slidewin._ops.pool import Pool

_LEAST_RATIO = tl.constexpr(2.0**-1022)
"""A smaller float64 has lost digits."""


@triton.jit
def _windows_around(position: tl.tensor, axis: DeviceAxis) -> tl.tuple:
    """Returns the first output whose window spans `position`, and the one past the last."""
    if axis.adaptive:
        first = position * axis.outputs // axis.length
        end = ((position + 1) * axis.outputs + axis.length - 1) // axis.length
    else:
        shifted = position + axis.before
        first = (tl.maximum(shifted - (axis.size - 1) * axis.dilation, 0) + axis.stride - 1) // axis.stride
        end = tl.minimum(shifted // axis.stride + 1, axis.outputs)
    return first, end


@triton.jit
def _visit(position: tl.tensor, windows: tl.tuple, step: tl.tensor, axis: DeviceAxis) -> tl.tuple:
    """Returns an output around `position`, whether a tap of it lies there, and that tap's term of the argmax."""
    output = windows[0] + step
    distance = position - start_of(output, axis)
    hits = (output < windows[1]) & (distance % axis.dilation == 0)
    return output, hits, argmax_term(output, distance // axis.dilation, axis)


@triton.jit
def _norm_slope(x: tl.tensor, y: tl.tensor, p: tl.constexpr) -> tl.tensor:
    """Returns the derivative of a p-norm y by one of its elements. Unless p is 2, both are float64."""
    if p == 2:
        slope = x / y
    else:
        ratio = tl.abs(x) / y
        logarithm = tl.where(ratio >= _LEAST_RATIO, tl.log2(ratio), tl.log2(tl.abs(x)) - tl.log2(y))
        size = tl.exp2(tl.full(x.shape, p - 1, x.dtype) * logarithm)
        slope = tl.where(x < 0, -size, size)
    return slope


@triton.jit
def pool_looped_backward_kernel(
    dy: tl.tensor,
    argmax: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    x: tl.tensor,
    dy_strides: tl.tuple,
    argmax_strides: tl.tuple,
    y_strides: tl.tuple,
    dx_strides: tl.tuple,
    x_strides: tl.tuple,
    lanes: Lanes,
    window: tl.tuple,
    overlaps: tl.tuple,
    divisor: DivisorRule,
    p: tl.constexpr,
    total_type: tl.constexpr,
    count: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    """`overlaps` is the most windows that span one position, along each axis. Only a p-norm has x and y."""
    place, live = locate(lanes, count)
    windows = [_windows_around(place[axis], window[axis]) for axis in (0, 1, 2)]
    total = tl.full((count, vector), 0, total_type)
    if x is not None:
        element = tl.load(element_at(x, place, place, x_strides, vector), live, 0)
    for depth_step in range(overlaps[0]):
        depth, depth_hits, depth_term = _visit(place[0], windows[0], depth_step, window[0])
        for height_step in range(overlaps[1]):
            height, height_hits, height_term = _visit(place[1], windows[1], height_step, window[1])
            for width_step in range(overlaps[2]):
                width, width_hits, width_term = _visit(place[2], windows[2], width_step, window[2])
                hits = live & depth_hits & height_hits & width_hits
                output = (depth, height, width)
                gradient = tl.load(element_at(dy, output, place, dy_strides, vector), hits, 0).to(total_type)
                if x is not None:
                    norm = tl.load(element_at(y, output, place, y_strides, vector), hits, 0)
                    has_slope = (element != 0) & (norm != 0)
                    total += tl.where(has_slope, gradient * _norm_slope(element, norm, p), 0)
                elif argmax is None:
                    total += tl.where(hits, gradient * reciprocal_of(output, window, divisor, total_type), 0)
                else:
                    winner = tl.load(element_at(argmax, output, place, argmax_strides, vector), hits, 0)
                    total += tl.where(winner == depth_term + height_term + width_term, gradient, 0)
    tl.store(element_at(dx, place, place, dx_strides, vector), narrow(total, dx.dtype.element_ty), live)


def _overlap(axis: Axis) -> int:
    most = ceil_div(axis.outputs, axis.length) + 1 if axis.adaptive else ceil_div(axis.extent, axis.stride)
    return min(most, axis.outputs)


def lower(program: CudaProgram, op: Pool, geometry: WindowGeometry) -> None:
    """The geometry's inputs are dx and x, and its outputs dy, the argmax and y. Those that are not read are None."""
    geometry = geometry.with_whole_axes_joined()
    operands = geometry.outputs + geometry.inputs
    vector = geometry.channel_width()
    lanes = geometry.lanes(geometry.in_shape[:3], vector)
    overlaps = [_overlap(axis) for axis in geometry.axes]
    count = THREADS.value * max(1, 4 // vector)
    arguments = (
        *map(geometry.strides, operands),
        lanes,
        device_window(geometry, argmax=geometry.outputs[1], unrolled=False),
        tuple(fixed_if(overlap == 1, overlap) for overlap in overlaps),
        divisor_for(op),
        op.p,
        sum_type(op.dtype, math.prod(overlaps) > LONG_SUM),
        fixed(count),
        fixed(vector),
    )
    blocks = ceil_div(lanes.total, count)
    program.add(KernelCall(pool_looped_backward_kernel, operands, arguments, blocks, geometry.reach))
