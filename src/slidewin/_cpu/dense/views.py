"""Plans a *view* of x for the micro-kernel: a block in which each tap of each pixel is an offset, with no edge to test.

That is x itself where it can be. Otherwise the part that a tile reads is staged in scratch, which converts the dtype,
applies any scale, writes the padding, and splits a stride's phases so that neighbouring pixels are neighbours there.
Taps over padding are thus multiplied like any others, unless `padding` has left them out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Axis, DType, Shape, ceil_div, round_up, select
from slidewin._cpu.dense.problem import NO_STRIDES, Correlation, W
from slidewin._cpu.jit import LINE, Int
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Spacing, Style

_ALIASING_PITCH = 256
"""Rows a multiple of this apart would crowd into a few sets of the cache."""
_ROW_COST, _SOURCE_COST = 4, 2
"""Starting on a row, and fetching a vector from beyond the nearest cache, take as long as so many multiply-adds."""


class AxisRuns(NamedTuple):
    """An axis is staged as `copies` runs of `length` elements. Run i takes every `step`th input from tap i on."""

    copies: int
    step: int
    length: int


def _dense(axis: Axis, outputs: int) -> AxisRuns:
    return AxisRuns(1, 1, (outputs - 1) * axis.stride + axis.extent)


def _phased(axis: Axis, outputs: int) -> AxisRuns:
    """Taps that are a multiple of the stride apart share a run."""
    copies = min(axis.size, axis.stride // math.gcd(axis.stride, axis.dilation))
    return AxisRuns(copies, axis.stride, outputs + (axis.size - 1) // copies * copies * axis.dilation // axis.stride)


def _unfolded(axis: Axis, outputs: int) -> AxisRuns:
    return AxisRuns(axis.size, axis.stride, outputs)


def _smaller(first: AxisRuns, second: AxisRuns) -> AxisRuns:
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


class ViewArguments(NamedTuple, Generic[Int]):
    """Pitches are those of the view. The other strides are those of x, which is the source, and of its scale."""

    axes: tuple[AxisView[Int], ...]
    channel_pitch: Int
    source_group: Int
    source_channel: Int
    scale_group: Int
    scale_channel: Int
    source_partner: Int
    scale_partner: Int
    nbytes: Int
    """The view takes this much scratch."""


class ViewSchedule(NamedTuple):
    dtype: DType
    staging: Style | None = None
    """It is None if x is read in place."""
    planar: bool = False
    """Whether pixels are neighbours in scratch. Otherwise channels are."""
    scale: tuple[DType, Spacing] | None = None


class ViewPlan(NamedTuple):
    schedule: ViewSchedule
    arguments: ViewArguments[int]
    cost: float = 0
    """Staging one tile takes as long as so many multiply-adds of vectors."""

    @property
    def advances(self) -> Shape:
        return tuple([axis.advance for axis in self.arguments.axes])


def view_in_place(problem: Correlation) -> ViewPlan:
    strides, all_runs = problem.x.strides, [AxisRuns(1, 1, axis.length) for axis in problem.axes]
    arguments = _arguments(problem, all_runs, strides.positions, [0] * len(all_runs), strides.channel, nbytes=0)
    return ViewPlan(ViewSchedule(problem.x.dtype), arguments)


def compact_view(problem: Correlation, extents: Shape, channels: int) -> ViewPlan:
    """Returns the smallest staged view for tiles of these extents, in x's own order. Its pixels need a table."""
    pairs = zip(problem.axes, extents, strict=True)
    all_runs = [_smaller(_dense(axis, outputs), _unfolded(axis, outputs)) for axis, outputs in pairs]
    planar = problem.channels == 1 or not problem.is_channels_last(problem.x, problem.channels)
    return staged_view(problem, all_runs, channels, planar)


def flat_view(problem: Correlation, extents: Shape, channels: int, with_gaps: bool) -> ViewPlan:
    """Returns a staged view in which a tile's pixels are one run. Gaps between rows save a copy for each tap of W."""
    all_runs, spans_more = [], False
    for number, (axis, outputs) in enumerate(zip(problem.axes, extents, strict=True)):
        unfolded = _unfolded(axis, outputs)
        must_unfold = spans_more and not (with_gaps and number == W)
        all_runs.append(unfolded if must_unfold else _smaller(_phased(axis, outputs), unfolded))
        spans_more |= outputs > 1
    return staged_view(problem, all_runs, channels, planar=True)


def staged_view(problem: Correlation, all_runs: Sequence[AxisRuns], channels: int, planar: bool) -> ViewPlan:
    """The view has room after it for a vector that starts on its last element. Its `channels` may span groups."""
    x, scale, lanes, itemsize = problem.x, problem.x_scale, problem.lanes, ITEMSIZE[problem.compute]
    pixel_pitch = size = itemsize if planar else spread_out(channels * itemsize)
    pitches, copy_pitches = [0] * len(all_runs), [0] * len(all_runs)
    for number in reversed(range(len(all_runs))):
        pitches[number] = size
        size *= all_runs[number].length
    for number in reversed(range(len(all_runs))):
        copy_pitches[number] = size = round_up(size, LINE)
        size *= all_runs[number].copies
    channel_pitch = spread_out(size) if planar else itemsize
    nbytes = round_up(channels * channel_pitch if planar else size, LINE) + LINE
    arguments = _arguments(problem, all_runs, pitches, copy_pitches, channel_pitch, nbytes)

    along_row, width = x.strides.positions[W] * all_runs[W].step, all_runs[W].length
    if planar:
        rows, row_stride, columns, column_stride = channels, x.strides.channel, width, along_row
    else:
        rows, row_stride, columns, column_stride = width, along_row, channels, x.strides.channel
    style = moves.style_of(x.itemsize, column_stride, row_stride, rows, lanes)
    if style.transposes:
        rows = round_up(rows, lanes)
    elif not planar and along_row == pixel_pitch == channels * x.strides.channel:
        rows, columns = 1, rows * columns
    matrices = math.prod([runs.copies * runs.length for runs in all_runs]) // width
    row_cost = ceil_div(columns, lanes) * (style.cost(lanes) + _SOURCE_COST) + (0 if style.transposes else _ROW_COST)
    scaling = None
    if scale is not None:
        step = scale.strides.positions[W] * all_runs[W].step if planar else scale.strides.channel
        scaling = scale.dtype, moves.spacing_of(step, scale.itemsize)
    return ViewPlan(ViewSchedule(x.dtype, style, planar, scaling), arguments, cost=matrices * rows * row_cost)


def _arguments(
    problem: Correlation,
    all_runs: Sequence[AxisRuns],
    pitches: Sequence[int],
    copy_pitches: Sequence[int],
    channel_pitch: int,
    nbytes: int,
) -> ViewArguments[int]:
    source, scale = problem.x.strides, problem.x_scale.strides if problem.x_scale else NO_STRIDES
    axes = [
        AxisView(
            taps=axis.size,
            advance=axis.stride // runs.step * pitch,
            copies=runs.copies,
            copy_pitch=copy_pitch,
            shift=runs.copies * axis.dilation // runs.step * pitch,
            stride=axis.stride,
            before=axis.before,
            source_stride=source_stride,
            dilation=axis.dilation,
            inputs=axis.length,
            step=runs.step,
            length=runs.length,
            pitch=pitch,
            scale_stride=scale_stride,
        )
        for axis, runs, pitch, copy_pitch, source_stride, scale_stride in zip(
            problem.axes, all_runs, pitches, copy_pitches, source.positions, scale.positions, strict=True
        )
    ]
    strides = source.group, source.channel, scale.group, scale.channel, source.partner, scale.partner
    return ViewArguments(tuple(axes), channel_pitch, *strides, nbytes)


def is_aliasing(pitch: int) -> bool:
    return pitch % _ALIASING_PITCH == 0


def spread_out(pitch: int) -> int:
    return select(is_aliasing(pitch), pitch + LINE, pitch)
