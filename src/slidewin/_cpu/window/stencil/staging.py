"""Staging copies a tile into scratch that stays in the cache, so that every tap is a constant offset.

The copy converts the dtype, splits a stride's phases and notices NaNs, once for each element, and then no edge needs a
test. This file walks a tile's runs. `runs` copies them, `padding` looks after the rest, and `folding` merges rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from slidewin._cpu.jit import Builder, Frame, Pointer, Scalar, Value, access
from slidewin._cpu.jit.values import same_width_integer
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Place, Tile
from slidewin._cpu.window.stencil.blocks import OutputBlock, TapRow
from slidewin._cpu.window.stencil.folding import FoldedTap, folded_taps
from slidewin._cpu.window.stencil.padding import RealSpan, StagedPadding, fill_buffer, real_spans, source_offset
from slidewin._cpu.window.stencil.runs import Conversion, Convert, FoldTaps, RunCopier, StagedRun, Watch
from slidewin._cpu.window.stencil.schedule import StencilArguments, StencilSchedule


class Stage:
    """A `TapSource` that copies the tiles of the input of this `number`. The other arguments are a `Conversion`."""

    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: StencilSchedule,
        args: StencilArguments[Value, Pointer],
        number: int,
        dtype: Scalar,
        fill: float,
        convert: Convert,
        watch: Watch | None = None,
        fold: FoldTaps | None = None,
    ) -> None:
        self.k, self.schedule, self.args = k, schedule, args
        self._input = schedule.inputs[number]
        self._conversion = Conversion(dtype, fill, convert, watch, fold)
        self._source = frame.pointer(self._input.array, self._input.dtype)
        self._strides = [dim.strides[self._input.array] for dim in args.dims]
        self._distance = args.buffer_bytes * number if number else 0
        self._buffer = frame.scratch.of(dtype) + self._distance
        fill_buffer(k, self._buffer, args.buffer_bytes, fill)
        self._padding = StagedPadding(k, args, self._buffer, fill)

    def load(self, tile: Tile) -> Value | None:
        k, args, input, conversion = self.k, self.args, self._input, self._conversion
        spans = real_spans(args, tile)
        self._padding.prepare(tile, spans)
        nans = None if conversion.watch is None else k.variable(0, same_width_integer(conversion.dtype), input.lanes)
        corners, ahead = self._corners(tile, spans), self._distance_to_next(tile)
        each_run = partial(self._each_row if input.dense else self._each_pixel, corners, tile.size(PLANES), spans)
        elements = k.maximum(spans[2].length, 0) * args.dims[INNER].extent if input.dense else tile.size(INNER)
        lane_stride = self._strides[COLUMNS if self.schedule.planar else INNER]
        step = access.step_of(input.spacing, lane_stride, self._source.itemsize)
        RunCopier(k, input, conversion, step, args.phase_pitch, nans, ahead).copy(each_run, elements // input.repeat)
        if nans is None:
            return None
        is_nan = nans.value < 0
        return is_nan if is_nan.lanes == 1 else k.any(is_nan)

    def start(self, tile: Place) -> Pointer:
        return self._buffer

    @contextmanager
    def entries(self, block: OutputBlock, kind: int) -> Iterator[tuple[Value, Iterator[TapRow]]]:
        entries = self.args.entries[kind]
        with self.k.loop(entries.number, (entries.offsets, entries.offsets.itemsize)) as (entry, offset):
            rows = list(self.schedule.bands[kind].uses(self.schedule.height))
            yield entry, map(TapRow, block.rows(offset[0], rows))

    def read(self, block: OutputBlock, row: TapRow) -> Value:
        return self.k.load(row.place.of(self._conversion.dtype) + self._distance, self.schedule.lanes)

    def _corners(self, tile: Tile, spans: Sequence[RealSpan]) -> list[Pointer]:
        """Returns where the tile's first real element lies in the source and in scratch."""
        depth, rows, columns = spans
        source = self._source + tile.offset(self._input.array) + columns.start * self._strides[COLUMNS]
        source += depth.start * self._source_step(DEPTH) + rows.start * self._source_step(ROWS)
        slots = depth.slot, rows.slot, columns.slot // self.schedule.split
        offsets = (slot * reach.pitch for slot, reach in zip(slots, self.args.reaches, strict=True))
        return [source, self._buffer + sum(offsets, self.args.origin)]

    def _distance_to_next(self, tile: Tile) -> Value | None:
        if not self.schedule.prefetches_staging:
            return None
        offset_of = partial(source_offset, self.schedule, self.args, array=self._input.array)
        current = offset_of(tile)
        return offset_of(tile.upcoming) - current

    @contextmanager
    def _each_row(self, corners: list[Pointer], planes: Value, spans: Sequence[RealSpan]) -> Iterator[StagedRun]:
        k, args, (depth, rows, columns) = self.k, self.args, spans
        each_plane = planes, (self._strides[PLANES], args.pitches[0])
        each_slice = depth.length, (self._source_step(DEPTH), args.reaches[0].pitch)
        each_row = rows.length, (self._source_step(ROWS), args.reaches[1].pitch)
        with k.nest(corners, each_plane, each_slice) as ((_, d), starts):
            taps = self._with_folds(DEPTH, depth.start + d, [FoldedTap()])
            with k.nest(starts, each_row) as ((h,), (row, staged)):
                position = depth.start + d, rows.start + h, columns.start * args.dims[INNER].extent
                yield StagedRun(row, staged, position, self._with_folds(ROWS, rows.start + h, taps))

    @contextmanager
    def _each_pixel(self, corners: list[Pointer], planes: Value, spans: Sequence[RealSpan]) -> Iterator[StagedRun]:
        k, args, split, columns, stride = self.k, self.args, self.schedule.split, spans[2], self._strides[COLUMNS]
        each_phase = 1 if split == 1 else k.minimum(split, columns.length), (stride, args.phase_pitch)
        with self._each_row(corners, planes, spans) as row:
            with k.nest([row.source, row.destination], each_phase) as ((phase,), (first, staged)):
                cursors = (first, stride * split), (staged, args.reaches[2].pitch)
                with k.loop(columns.length - phase, *cursors, step=split) as (w, pixel, place):
                    yield StagedRun(pixel, place, (*row.position[:2], columns.start + phase + w), row.taps)

    def _source_step(self, dim: int) -> Value | int:
        """Returns the source's stride along D or H, or 0 if the axis is folded and its taps have the offsets."""
        return 0 if self.schedule.folded[dim - DEPTH] else self._strides[dim]

    def _with_folds(self, dim: int, output: Value, taps: list[FoldedTap]) -> list[FoldedTap]:
        fold, source = self.schedule.folded[dim - DEPTH], self.args.folded[dim - DEPTH]
        return folded_taps(self.k, fold, source, self._strides[dim], output, taps) if fold and source else taps
