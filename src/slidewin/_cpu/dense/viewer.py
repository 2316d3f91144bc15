"""The code that gives a kernel its `views`: staging, padding, and the table of taps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from slidewin._cpu.dense.lookahead import Footprint, Lookahead
from slidewin._cpu.dense.problem import BATCH, D, W
from slidewin._cpu.dense.tiles import Tile, offset_of
from slidewin._cpu.dense.views import AxisView, Staging, ViewArguments
from slidewin._cpu.jit import Builder, Pointer, Value, access, quotient
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops import moves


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
    """The words that say what an entry of the cache holds: a view's number, and for D, H and W which padding it has."""

    NUMBER, PADDING, WORDS = 0, 1, 4


TAG_BYTES = 8 * _Tag.WORDS
_UNUSED = -1


class ViewCache(NamedTuple):
    """A direct-mapped cache of staged views, in scratch."""

    memory: Pointer
    tags: Pointer
    entries: Value


class Viewer:
    """One thread's view of tile after tile. Each view has a number, which picks its entry in the cache."""

    def __init__(
        self, k: Builder, staging: Staging | None, arguments: ViewArguments[Value], cache: ViewCache, lanes: int
    ) -> None:
        self._k, self._staging, self._arguments, self._cache, self._lanes = k, staging, arguments, cache, lanes
        if staging is not None:
            with k.loop(cache.entries * _Tag.WORDS) as (word,):
                cache.tags[word] = _UNUSED

    def view(self, number: Value, x: Pointer, tile: Tile, channels: Value, scale: Pointer | None = None) -> Pointer:
        """Where the first tap of the tile's first pixel lies. `x` and `scale` point to the first of the channels."""
        if self._staging is None:
            return x + offset_of(self._starts(tile), [axis.source_stride for axis in self._arguments.axes])
        memory, tag = self._entry(number)
        with self._k.when(tag[_Tag.NUMBER].differs(number)):
            self._write_padding(memory, tag, tile)
            self._stage(self._staging, [x, memory] if scale is None else [x, memory, scale], tile, channels)
            tag[_Tag.NUMBER] = number
        return memory

    def look_ahead(self, ahead: Lookahead, footprint: Footprint[Value], number: Value, x: Pointer, tile: Tile) -> None:
        k, axes = self._k, self._arguments.axes
        is_missing = k.value(1, "mask")
        if self._staging is not None:
            _, tag = self._entry(number)
            is_missing = tag[_Tag.NUMBER].differs(number)
        with k.when(is_missing):
            starts = [k.maximum(start, 0) for start in self._starts(tile)]
            ahead.add(x + offset_of(starts, [axis.source_stride for axis in axes]), footprint)

    def _starts(self, tile: Tile) -> list[Value]:
        axes = self._arguments.axes
        return [origin * axis.stride - axis.before for origin, axis in zip(tile.origins, axes, strict=True)]

    def _entry(self, number: Value) -> tuple[Pointer, Pointer]:
        entry = number % self._cache.entries
        return self._cache.memory + entry * self._arguments.nbytes, self._cache.tags + entry * TAG_BYTES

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
        k, args, lanes, dtype = self._k, self._arguments, self._lanes, self._cache.memory.dtype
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
                (_, spacing), (_, (*_, lane_stride)) = staging.scale, nest[-1]
                (scale,) = moves.load_each(k, at[1:], lanes, count, spacing, lane_stride)
                value *= widen(scale, dtype)
            access.store(k, at[0], value, count)

        moves.move(k, staging.style, places, nest, k.value(0, dtype, lanes), write)

    def _write_padding(self, memory: Pointer, tag: Pointer, tile: Tile) -> None:
        """Tiles with the same padding overwrite the same elements, so the zeros of one serve the next.

        A new entry is cleared in any case: lanes past a tile's edge are computed too, and denormals would be slow.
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
