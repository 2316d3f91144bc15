"""What the micro-kernel sees of x: a block in which each tap of each pixel is an offset, and no edge needs a test.

That is x itself where it can be. Otherwise the part that a tile reads is staged in scratch, which converts the dtype,
applies any scale, writes the padding, and splits a stride's phases so that neighbouring pixels are neighbours there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Axis, DType, Shape, ceil_div, round_up
from slidewin._cpu.dense.lookahead import Footprint, footprint_of
from slidewin._cpu.dense.problem import Image, W
from slidewin._cpu.jit import LINE, Int
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Spacing, Style

_ALIASING_PITCH = 256
"""Rows a multiple of this apart would crowd into a few sets of the cache."""
_ROW_COST = 4
_SOURCE_COST = 2
"""Of starting on a row, and of fetching a vector from beyond the nearest cache, in multiply-adds of vectors."""


class Cut(NamedTuple):
    """One axis in scratch: `copies` runs of `length` elements. Run i takes every `step`th input from tap i on."""

    copies: int
    step: int
    length: int


def dense_cut(axis: Axis, outputs: int) -> Cut:
    return Cut(1, 1, (outputs - 1) * axis.stride + axis.extent)


def phased_cut(axis: Axis, outputs: int) -> Cut:
    """Taps that are a multiple of the stride apart share a run."""
    copies = min(axis.size, axis.stride // math.gcd(axis.stride, axis.dilation))
    return Cut(copies, axis.stride, outputs + (axis.size - 1) // copies * copies * axis.dilation // axis.stride)


def unfolded_cut(axis: Axis, outputs: int) -> Cut:
    return Cut(axis.size, axis.stride, outputs)


def smaller(first: Cut, second: Cut) -> Cut:
    return first if first.copies * first.length <= second.copies * second.length else second


class AxisView(NamedTuple, Generic[Int]):
    """Tap t of output o lies at `o * advance + t % copies * copy_pitch + t // copies * shift`."""

    taps: Int
    advance: Int
    copies: Int
    copy_pitch: Int
    shift: Int
    stride: Int
    before: Int
    source_stride: Int
    # The rest is only for staging.
    dilation: Int
    inputs: Int
    step: Int
    length: Int
    pitch: Int
    scale_stride: Int


_NO_STAGING = dict.fromkeys(["dilation", "inputs", "step", "length", "pitch", "scale_stride"], 0)


class ViewArguments(NamedTuple, Generic[Int]):
    axes: tuple[AxisView[Int], ...]
    channel_pitch: Int
    source_channel: Int
    scale_channel: Int
    nbytes: Int
    """Of scratch."""


class Staging(NamedTuple):
    planar: bool
    """Whether pixels are neighbours in scratch. Otherwise channels are."""
    style: Style
    scale: tuple[DType, Spacing] | None


class View(NamedTuple):
    staging: Staging | None
    arguments: ViewArguments[int]
    cost: float = 0
    """Of staging one tile, in multiply-adds of vectors."""

    @property
    def advances(self) -> Shape:
        return tuple([axis.advance for axis in self.arguments.axes])


def view_in_place(axes: Sequence[Axis], x: Image) -> View:
    views = [
        AxisView(
            taps=axis.size,
            advance=axis.stride * step,
            copies=1,
            copy_pitch=0,
            shift=axis.dilation * step,
            stride=axis.stride,
            before=axis.before,
            source_stride=step,
            **_NO_STAGING,
        )
        for axis, step in zip(axes, x.strides.positions, strict=True)
    ]
    return View(None, ViewArguments(tuple(views), x.strides.channel, x.strides.channel, 0, nbytes=0))


def staged_view(
    axes: Sequence[Axis],
    cuts: Sequence[Cut],
    channels: int,
    x: Image,
    scale: Image | None,
    *,
    vector: tuple[DType, int],
    planar: bool,
) -> View:
    """With room after it for a vector that starts on its last element. `channels` may span groups."""
    itemsize, lanes = ITEMSIZE[vector[0]], vector[1]
    pixel_pitch = size = itemsize if planar else spread_out(channels * itemsize)
    pitches, copy_pitches = [0] * len(axes), [0] * len(axes)
    for number in reversed(range(len(axes))):
        pitches[number], size = size, size * cuts[number].length
    for number in reversed(range(len(axes))):
        copy_pitches[number] = size = round_up(size, LINE)
        size *= cuts[number].copies
    channel_pitch = spread_out(size) if planar else itemsize
    scales = (0,) * len(axes) if scale is None else scale.strides.positions
    views = [
        AxisView(
            taps=axis.size,
            advance=axis.stride // cut.step * pitch,
            copies=cut.copies,
            copy_pitch=copy_pitch,
            shift=cut.copies * axis.dilation // cut.step * pitch,
            stride=axis.stride,
            before=axis.before,
            source_stride=source_stride,
            dilation=axis.dilation,
            inputs=axis.length,
            step=cut.step,
            length=cut.length,
            pitch=pitch,
            scale_stride=scale_stride,
        )
        for axis, cut, pitch, copy_pitch, source_stride, scale_stride in zip(
            axes, cuts, pitches, copy_pitches, x.strides.positions, scales, strict=True
        )
    ]
    nbytes = round_up(channels * channel_pitch if planar else size, LINE) + LINE
    scale_channel = scale.strides.channel if scale else 0
    arguments = ViewArguments(tuple(views), channel_pitch, x.strides.channel, scale_channel, nbytes)

    along_row, width = x.strides.positions[W] * cuts[W].step, cuts[W].length
    if planar:
        rows, row_stride, columns, column_stride = channels, x.strides.channel, width, along_row
    else:
        rows, row_stride, columns, column_stride = width, along_row, channels, x.strides.channel
    style = moves.style_of(x.itemsize, column_stride, row_stride, rows, lanes)
    if style.transposes:
        rows = round_up(rows, lanes)
    elif not planar and along_row == pixel_pitch == channels * x.strides.channel:
        rows, columns = 1, rows * columns
    matrices = math.prod([cut.copies * cut.length for cut in cuts]) // width
    row_cost = ceil_div(columns, lanes) * (style.cost(lanes) + _SOURCE_COST) + (0 if style.transposes else _ROW_COST)
    cost = matrices * rows * row_cost
    scaling = None
    if scale is not None:
        step = scales[W] * cuts[W].step if planar else scale.strides.channel
        scaling = scale.dtype, moves.spacing_of(step, scale.itemsize)
    return View(Staging(planar, style, scaling), arguments, cost)


def source_footprint(axes: Sequence[Axis], extents: Shape, channels: int, x: Image) -> Footprint[int]:
    """What a tile reads."""
    loops = [(channels, x.strides.channel)]
    for axis, outputs, step in zip(axes, extents, x.strides.positions, strict=True):
        span = min(axis.length, (outputs - 1) * axis.stride + axis.extent)
        loops.append((outputs, axis.stride * step) if axis.size == 1 else (span, step))
    return footprint_of(loops, x.itemsize)


def is_aliasing(pitch: int) -> bool:
    return pitch % _ALIASING_PITCH == 0


def spread_out(pitch: int) -> int:
    return pitch + LINE if is_aliasing(pitch) else pitch
