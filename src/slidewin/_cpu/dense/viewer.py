"""The code that gives a kernel its `views`: staging, padding, and the table of taps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from slidewin._cpu.dense.lookahead import Footprint, Lookahead
from slidewin._cpu.dense.problem import BATCH, D, W
from slidewin._cpu.dense.scratch import EMPTY, ScratchCache
from slidewin._cpu.dense.tiles import TileBounds, offset_of
from slidewin._cpu.dense.views import AxisView, ViewArguments, ViewSchedule
from slidewin._cpu.jit import Builder, Frame, Pointer, Value, access, quotient
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import PAIR, as_pairs, terms_of_pairs
from slidewin._cpu.loops import moves

_NUMBER, _PADDING, TAG_WORDS = 0, 1, 4
"""A view's tag has its number, and then a word for each of D, H and W that says which padding it has."""


def fill_tap_table(k: Builder, table: Pointer, view: ViewArguments[Value], channels: Value, flipped: Value) -> None:
    """Writes the offset of each tap of each channel, in the weight's order."""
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


def interleave_table(k: Builder, table: Pointer, channels: Value, taps: Value, pitch: Value) -> None:
    """Turns a table of taps of an even number of channels into one that takes them two by two, of the same size.

    Each tap has two entries: its offset in x, and that of the even channel's weights in a panel.
    """
    with k.loop(channels, step=2) as (channel,), k.loop(taps) as (count,):
        tap = taps - 1 - count  # from the last, so that no entry is overwritten before it is read
        first = table.at(channel * taps)
        first.at(2 * tap)[0] = first.at(tap)[0]
        first.at(2 * tap)[1] = (channel * taps + tap) * pitch


class ViewIndex(NamedTuple):
    """The view with this number shows what a tile reads, from one channel of one group on."""

    number: Value
    tile: TileBounds
    group: Value
    channel: Value


class Viewer:
    """Gives one thread its view of tile after tile of the launch's operand number `image`. Any scale is the next."""

    def __init__(
        self, frame: Frame, image: int, schedule: ViewSchedule, args: ViewArguments[Value], cache: ScratchCache
    ) -> None:
        self._k, self._schedule, self._args, self._cache = frame.k, schedule, args, cache
        self._image = frame.pointer(image, schedule.dtype)
        self._scale = schedule.scale and frame.pointer(image + 1, schedule.scale[0])
        if schedule.staging is not None:
            cache.clear(frame.k)

    def view(self, index: ViewIndex, channels: Value) -> Pointer:
        """Returns where the first tap of the tile's first pixel lies, after staging so many channels if need be."""
        if self._schedule.staging is None:
            return self._in_image(index, self._starts(index.tile))
        memory, tag = self._cache.entry_for(index.number)
        with self._k.when(tag[_NUMBER].differs(index.number)):
            self._write_padding(memory, tag, index.tile)
            self._stage(index, channels, memory)
            tag[_NUMBER] = index.number
        return memory

    def look_ahead(self, lookahead: Lookahead, footprint: Footprint[Value], index: ViewIndex) -> None:
        k = self._k
        is_missing = k.value(1, "mask")
        if self._schedule.staging is not None:
            _, tag = self._cache.entry_for(index.number)
            is_missing = tag[_NUMBER].differs(index.number)
        with k.when(is_missing):
            starts = [k.maximum(start, 0) for start in self._starts(index.tile)]
            lookahead.add(self._in_image(index, starts), footprint)

    def _starts(self, tile: TileBounds) -> list[Value]:
        return [origin * axis.stride - axis.before for origin, axis in zip(tile.origins, self._args.axes, strict=True)]

    def _in_image(self, index: ViewIndex, position: Sequence[Value]) -> Pointer:
        strides = self._args.source_group, self._args.source_channel, *[axis.source_stride for axis in self._args.axes]
        return self._image + offset_of([index.group, index.channel, *position], strides)

    def _stage(self, index: ViewIndex, channels: Value, memory: Pointer) -> None:
        k, args = self._k, self._args
        places = [self._image + (index.group * args.source_group + index.channel * args.source_channel), memory]
        if self._scale is not None:
            places.append(self._scale + (index.group * args.scale_group + index.channel * args.scale_channel))
        levels: list[Level] = []
        with ExitStack() as nest:
            for number, (axis, start) in enumerate(zip(args.axes, self._starts(index.tile), strict=True)):
                if number == BATCH:
                    skipped, count = k.value(0), index.tile.sizes[BATCH]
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
            channel_strides = args.source_channel, args.channel_pitch, args.scale_channel
            self._copy(places, levels, by_channel=(channels, channel_strides[: len(places)]))

    def _copy(self, places: Sequence[Pointer], levels: Sequence[Level], by_channel: Level) -> None:
        k, schedule, memory = self._k, self._schedule, self._cache.memory
        vector = k.value(0, memory.dtype, k.target.vector_bytes // memory.itemsize)
        assert schedule.staging is not None
        if schedule.staging.transposes:
            *outer, row = moves.joined(k, levels, keep_strides=True)
            nest = [*outer, by_channel, row] if schedule.planar else [*outer, row, by_channel]
        elif schedule.planar:
            nest = [by_channel, *levels]
        else:
            nest = [*levels[:W], *moves.joined(k, [levels[W], by_channel], keep_strides=True)]

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            if schedule.scale is not None:
                (_, spacing), (_, (*_, lane_stride)) = schedule.scale, nest[-1]
                (scale,) = moves.read_each(at[1:], vector, count, spacing, lane_stride, self._args.scale_partner)
                value = _product(value, scale)
            access.store(k, at[0], value, count)

        moves.move(k, schedule.staging, places, nest, vector, write, self._args.source_partner)

    def _write_padding(self, memory: Pointer, tag: Pointer, tile: TileBounds) -> None:
        """Tiles with the same padding overwrite the same elements, so the zeros of one serve the next.

        A new entry is cleared in any case: lanes past a tile's edge are computed too, and denormals would be slow.
        """
        k = self._k
        has_padding = has_changed = k.value(0, "mask")
        spatial = zip(self._args.axes[D:], self._starts(tile)[D:], tile.origins[D:], strict=True)
        for word, (axis, start, origin) in enumerate(spatial, _PADDING):
            last = start + (axis.copies - 1) * axis.dilation + (axis.length - 1) * axis.step
            is_padded = (start < 0) | (last >= axis.inputs)
            padding = k.select(is_padded, origin, EMPTY)
            has_padding |= is_padded
            has_changed |= padding.differs(tag[word])
            tag[word] = padding
        with k.when((has_padding & has_changed) | tag[_NUMBER].equals(EMPTY)):
            access.zero(k, memory.of("uint8"), self._args.nbytes)


def _product(a: Value, b: Value) -> Value:
    if a.dtype != PAIR:
        return a * b
    return as_pairs(*map(Value.__mul__, terms_of_pairs(a), terms_of_pairs(b)))


def _steps_to(k: Builder, distance: Value, axis: AxisView[Value]) -> Value:
    """Returns how many elements of a run lie less than `distance` from its start."""
    return k.minimum(quotient(k.maximum(distance, 0) + axis.step - 1, axis.step), axis.length)
