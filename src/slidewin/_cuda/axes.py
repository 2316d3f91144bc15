"""These functions follow the geometry of `slidewin._core.window.Axis` on the device."""

from __future__ import annotations

from typing import Literal, NamedTuple

import triton
import triton.language as tl

from slidewin._core import Buffer
from slidewin._cuda.geometry import UNIT, WindowGeometry
from slidewin._cuda.launch import Integer, fixed, fixed_if
from slidewin._cuda.values import divide, rounded_quotient
from slidewin._ops.pool import Pool


class DeviceAxis(NamedTuple):
    """An argmax is the sum over the axes of start * `argmax_per_position` + tap * `argmax_per_tap`."""

    length: Integer
    outputs: Integer
    size: Integer
    stride: Integer
    dilation: Integer
    before: Integer
    after: Integer
    argmax_per_position: Integer
    argmax_per_tap: Integer
    adaptive: bool


class DivisorRule(NamedTuple):
    """An average divides by a "constant", or by its number of "real" taps, or by those and its "declared" padding."""

    rule: Literal["constant", "real", "declared"]
    constant: int


def device_window(geometry: WindowGeometry, argmax: Buffer | None, unrolled: bool) -> tuple[DeviceAxis, ...]:
    """An unrolled window is compiled in. Any other costs variants only by which of its numbers are 1."""
    window = []
    as_index = argmax is not None and argmax.dtype == "int64"
    later_taps = 1
    for axis, pitch in zip(reversed(geometry.axes), reversed(geometry.pitches), strict=True):
        size, stride, dilation = (
            fixed_if(unrolled or value == 1, value) for value in (axis.size, axis.stride, axis.dilation)
        )
        if as_index:  # a flat position in the input's plane
            per_position, per_tap = pitch, pitch * axis.dilation
        else:  # a tap's number within its window
            per_position, per_tap = fixed(0), fixed_if(unrolled, later_taps)
        on_device = DeviceAxis(
            length=axis.length,
            outputs=axis.outputs,
            size=size,
            stride=stride,
            dilation=dilation,
            before=axis.before,
            after=axis.after,
            argmax_per_position=per_position,
            argmax_per_tap=per_tap,
            adaptive=axis.adaptive,
        )
        window.append(fixed(DeviceAxis(1, 1, 1, 1, 1, 0, 0, 0, 0, False)) if axis == UNIT else on_device)
        later_taps *= axis.size
    return tuple(reversed(window))


def divisor_for(op: Pool) -> DivisorRule | None:
    if not op.definition.divides:
        return None
    if op.divisor is not None:
        return DivisorRule("constant", op.divisor)
    axes = op.window.axes
    if op.window.adaptive or (not op.count_include_pad and any(axis.before or axis.overhang for axis in axes)):
        return DivisorRule("real", 0)
    if any(axis.overhang > axis.after for axis in axes):
        return DivisorRule("declared", 0)
    return DivisorRule("constant", op.window.taps)


@triton.jit
def start_of(output: tl.tensor, axis: DeviceAxis) -> tl.tensor:
    """Returns where tap 0 of an output lies."""
    return output * axis.length // axis.outputs if axis.adaptive else output * axis.stride - axis.before


@triton.jit
def _taps_before(limit: tl.tensor, start: tl.tensor, axis: DeviceAxis) -> tl.tensor:
    return tl.minimum((tl.maximum(limit - start, 0) + axis.dilation - 1) // axis.dilation, axis.size)


@triton.jit
def real_taps(output: tl.tensor, axis: DeviceAxis) -> tl.tuple:
    """Returns an output's first tap inside the input, and how many are inside."""
    start = start_of(output, axis)
    if axis.adaptive:
        first = start * 0
        end = ((output + 1) * axis.length + axis.outputs - 1) // axis.outputs - start
    else:
        first, end = _taps_before(0, start, axis), _taps_before(axis.length, start, axis)
    return first, end - first


@triton.jit
def _counted_taps(output: tl.tensor, axis: DeviceAxis, rule: tl.constexpr) -> tl.tensor:
    if rule == "real":
        count = real_taps(output, axis)[1]
    else:
        count = _taps_before(axis.length + axis.after, start_of(output, axis), axis)
    return count


@triton.jit
def reciprocal_of(output: tl.tuple, window: tl.tuple, divisor: DivisorRule, dtype: tl.constexpr) -> tl.tensor:
    """Returns one over the divisor, found axis by axis, so that a tile's rows and columns share their divisions."""
    if divisor.rule == "constant":
        share = 1 / tl.cast(divisor.constant, dtype)
    else:
        shares = [1 / _counted_taps(output[axis], window[axis], divisor.rule).to(dtype) for axis in (0, 1, 2)]
        share = shares[0] * shares[1] * shares[2]
    return share


@triton.jit
def average(total: tl.tensor, output: tl.tuple, window: tl.tuple, divisor: DivisorRule) -> tl.tensor:
    if divisor.rule == "constant":
        count = tl.cast(divisor.constant, total.dtype)
    else:
        counts = [_counted_taps(output[axis], window[axis], divisor.rule).to(total.dtype) for axis in (0, 1, 2)]
        count = counts[0] * counts[1] * counts[2]
    if total.dtype.is_floating():
        mean = divide(total, count, reciprocal_of(output, window, divisor, total.dtype))
    else:
        mean = rounded_quotient(total, count)
    return mean


@triton.jit
def argmax_term(output: tl.tensor, tap: tl.tensor, axis: DeviceAxis) -> tl.tensor:
    """Returns one axis's term of the argmax of an output's tap."""
    return start_of(output, axis) * axis.argmax_per_position + tap * axis.argmax_per_tap


@triton.jit
def row_argmax_term(depth: tl.tensor, height: tl.tensor, row: tl.constexpr, window: tl.tuple) -> tl.tensor:
    """Returns the terms of an output's depth and height together, for a `row` of its unrolled window."""
    return argmax_term(depth, row // window[1].size, window[0]) + argmax_term(height, row % window[1].size, window[1])


@triton.jit
def first_argmax(output: tl.tuple, window: tl.tuple) -> tl.tensor:
    """Returns the argmax of an output's first real element, or -1 if it has none."""
    first, count = real_taps(output[0], window[0])
    index, any_real = argmax_term(output[0], first, window[0]), count > 0
    for axis in tl.static_range(1, 3):
        first, count = real_taps(output[axis], window[axis])
        index += argmax_term(output[axis], first, window[axis])
        any_real &= count > 0
    return tl.where(any_real, index, -1)
