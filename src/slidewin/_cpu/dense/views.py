"""What the micro-kernel sees of x: a block in which each tap of each pixel is an offset, and no edge needs a test.

That is x itself where it can be. Otherwise the part that a tile reads is staged in scratch, which converts the dtype,
applies any scale, writes the padding, and splits a stride's phases so that neighbouring pixels are neighbours there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Generic, NamedTuple

from slidewin._core.dtypes import ITEMSIZE, DType
from slidewin._core.window import Axis, Shape, ceil_div, round_up
from slidewin._cpu.dense import moves
from slidewin._cpu.dense.lookahead import NOTHING, Footprint, Lookahead, footprint_of
from slidewin._cpu.dense.moves import Spacing, Style
from slidewin._cpu.dense.problem import BATCH, D, Image, W
from slidewin._cpu.dense.tiles import Tile, offset_of
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder, Level
from slidewin._cpu.jit.frame import LINE, Int, quotient
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.jit.values import Pointer, Value

_ALIASING_PITCH = 256
"""Rows a multiple of this apart would crowd into a few sets of the cache."""
_ROW_COST = 4
"""Of starting on a row, in multiply-adds of vectors."""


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


class ViewArguments(NamedTuple, Generic[Int]):
    axes: tuple[AxisView[Int], ...]
    channel_pitch: Int
    source_channel: Int
    scale_channel: Int
    nbytes: Int
    """Of scratch."""
    footprint: Footprint[Int]
    """Of what a tile reads, if that is worth prefetching."""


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
        AxisView(axis.size, axis.stride * step, 1, 0, axis.dilation * step, axis.stride, axis.before, step, *[0] * 6)
        for axis, step in zip(axes, x.strides.positions, strict=True)
    ]
    return View(None, ViewArguments(tuple(views), x.strides.channel, x.strides.channel, 0, 0, NOTHING))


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
    arguments = ViewArguments(tuple(views), channel_pitch, x.strides.channel, scale_channel, nbytes, NOTHING)

    along_row, width = x.strides.positions[W] * cuts[W].step, cuts[W].length
    if planar:
        style, rows, columns = (
            moves.style_of(x.itemsize, along_row, x.strides.channel, channels, lanes),
            channels,
            width,
        )
    else:
        style, rows, columns = moves.style_of(x.itemsize, x.strides.channel, along_row, width, lanes), width, channels
    if style.transposes:
        rows = round_up(rows, lanes)
    elif not planar and along_row == pixel_pitch == channels * x.strides.channel:
        rows, columns = 1, rows * columns
    matrices = math.prod([cut.copies * cut.length for cut in cuts]) // width
    cost = matrices * rows * (ceil_div(columns, lanes) * style.cost(lanes) + _ROW_COST * (not style.transposes))
    scaling = None
    if scale is not None:
        step = scales[W] * cuts[W].step if planar else scale.strides.channel
        scaling = scale.dtype, moves.spacing_of(step, scale.itemsize)
    return View(Staging(planar, style, scaling), arguments, cost)


def prefetched(view: View, axes: Sequence[Axis], extents: Shape, channels: int, x: Image) -> View:
    loops = [(channels, x.strides.channel)]
    for axis, outputs, step in zip(axes, extents, x.strides.positions, strict=True):
        span = min(axis.length, (outputs - 1) * axis.stride + axis.extent)
        loops.append((outputs, axis.stride * step) if axis.size == 1 else (span, step))
    return view._replace(arguments=view.arguments._replace(footprint=footprint_of(loops, x.itemsize)))


def spread_out(pitch: int) -> int:
    return pitch + LINE if pitch % _ALIASING_PITCH == 0 else pitch


def fill_tap_table(k: Builder, table: Pointer, view: ViewArguments[Value], channels: Value, flipped: Value) -> None:
    """The offset of each channel's each tap, in the weight's order."""
    entry, offset = k.variable(table.address), k.value(0)
    with ExitStack() as nest:
        for axis in view.axes[D:]:
            (number,) = nest.enter_context(k.loop(axis.taps))
            tap = k.select(flipped.differs(0), axis.taps - 1 - number, number)
            shifts = quotient(tap, axis.copies)
            offset += (tap - shifts * axis.copies) * axis.copy_pitch + shifts * axis.shift
        Pointer(entry.value, "int64")[0] = offset
        entry.value += 8
    row_bytes = entry.value - table.address
    with k.loop(row_bytes >> 3, (table, 8)) as (_, first):
        with k.loop(channels, (first, row_bytes), (first[0], view.channel_pitch.held())) as (_, place, moved):
            place[0] = moved


class _Tag:
    """The words that say what a slot holds: a view's number, and for D, H and W which padding it has."""

    NUMBER, PADDING, WORDS = 0, 1, 4


TAG_BYTES = 8 * _Tag.WORDS
_UNUSED = -1


class Slots(NamedTuple):
    """Scratch for so many staged views, and their tags."""

    memory: Pointer
    tags: Pointer
    number: Value


class Viewer:
    """One thread's view of tile after tile. Each view has a number, and one slot in which it may be kept."""

    def __init__(
        self, k: Builder, staging: Staging | None, arguments: ViewArguments[Value], slots: Slots, lanes: int
    ) -> None:
        self._k, self._staging, self._arguments, self._slots, self._lanes = k, staging, arguments, slots, lanes
        if staging is not None:
            with k.loop(slots.number * _Tag.WORDS) as (word,):
                slots.tags[word] = _UNUSED

    def view(self, number: Value, x: Pointer, tile: Tile, channels: Value, scale: Pointer | None = None) -> Pointer:
        """Where the first tap of the tile's first pixel lies. `x` and `scale` point to the first of the channels."""
        if self._staging is None:
            return x + offset_of(self._starts(tile), [axis.source_stride for axis in self._arguments.axes])
        memory, tag = self._slot(number)
        with self._k.when(tag[_Tag.NUMBER].differs(number)):
            self._write_padding(memory, tag, tile)
            self._stage(self._staging, [x, memory] if scale is None else [x, memory, scale], tile, channels)
            tag[_Tag.NUMBER] = number
        return memory

    def look_ahead(self, lookahead: Lookahead, number: Value, x: Pointer, tile: Tile) -> None:
        k, args = self._k, self._arguments
        starts = [k.maximum(start, 0) for start in self._starts(tile)]
        with k.when(k.value(1, "mask") if self._staging is None else self._slot(number)[1][_Tag.NUMBER].differs(number)):
            lookahead.add(x + offset_of(starts, [axis.source_stride for axis in args.axes]), args.footprint)

    def _starts(self, tile: Tile) -> list[Value]:
        axes = self._arguments.axes
        return [origin * axis.stride - axis.before for origin, axis in zip(tile.origins, axes, strict=True)]

    def _slot(self, number: Value) -> tuple[Pointer, Pointer]:
        slot = number % self._slots.number
        return self._slots.memory + slot * self._arguments.nbytes, self._slots.tags + slot * TAG_BYTES

    def _stage(self, staging: Staging, places: list[Pointer], tile: Tile, channels: Value) -> None:
        k, axes, starts = self._k, self._arguments.axes, self._starts(tile)
        levels: list[Level] = []
        with ExitStack() as nest:
            for number, (axis, start) in enumerate(zip(axes, starts, strict=True)):
                if number == BATCH:
                    skipped, count = k.value(0), tile.sizes[BATCH]
                else:
                    (copy,) = nest.enter_context(k.loop(axis.copies))
                    start += copy * axis.dilation
                    skipped = _steps_to(k, -start, axis)
                    count = _steps_to(k, axis.inputs - start, axis) - skipped
                    places[1] += copy * axis.copy_pitch
                first = start + skipped * axis.step
                offsets = first * axis.source_stride, skipped * axis.pitch, first * axis.scale_stride
                places = [place + offset for place, offset in zip(places, offsets, strict=False)]
                strides = axis.step * axis.source_stride, axis.pitch, axis.step * axis.scale_stride
                levels.append((count, strides[: len(places)]))
            self._copy(staging, places, levels, channels)

    def _copy(self, staging: Staging, places: Sequence[Pointer], levels: Sequence[Level], channels: Value) -> None:
        k, args, lanes, dtype = self._k, self._arguments, self._lanes, self._slots.memory.dtype
        by_channel = channels, (args.source_channel, args.channel_pitch, args.scale_channel)[: len(places)]
        if staging.style.transposes:
            *outer, row = moves.joined(k, levels, keep_strides=True)
            nest = [*outer, by_channel, row] if staging.planar else [*outer, row, by_channel]
        elif staging.planar:
            nest = [by_channel, *levels]
        else:
            nest = [*levels[:W], *moves.joined(k, [levels[W], by_channel], keep_strides=True)]

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            if staging.scale is not None:
                value *= widen(moves.load_each(k, at[1:], lanes, count, staging.scale[1], nest[-1][1][2])[0], dtype)
            access.store(k, at[0], value, count)

        moves.move(k, staging.style, places, nest, k.value(0, dtype, lanes), write)

    def _write_padding(self, memory: Pointer, tag: Pointer, tile: Tile) -> None:
        """Tiles with the same padding overwrite the same elements, so the zeros of one serve the next.

        A new slot is cleared in any case: lanes past a tile's edge are computed too, and denormals would be slow.
        """
        k = self._k
        has_padding = has_changed = k.value(0, "mask")
        spatial = zip(self._arguments.axes[D:], self._starts(tile)[D:], tile.origins[D:], strict=True)
        for word, (axis, start, origin) in enumerate(spatial, _Tag.PADDING):
            last = start + (axis.copies - 1) * axis.dilation + (axis.length - 1) * axis.step
            is_padded = (start < 0) | (last >= axis.inputs)
            padding = k.select(is_padded, origin, _UNUSED)
            has_padding |= is_padded
            has_changed |= padding.differs(tag[word])
            tag[word] = padding
        with k.when((has_padding & has_changed) | tag[_Tag.NUMBER].equals(_UNUSED)):
            access.zero(k, memory.of("uint8"), self._arguments.nbytes)


def _steps_to(k: Builder, distance: Value, axis: AxisView[Value]) -> Value:
    """The elements of a run that lie less than `distance` from its start."""
    return k.minimum(quotient(k.maximum(distance, 0) + axis.step - 1, axis.step), axis.length)
