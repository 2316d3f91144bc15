"""The kernel for a `Correlation`. It must do one multiply-add for each filter, channel, tap and pixel.

A task is a tile of pixels and a block of filters. Its lanes are either filters, with x broadcast from any layout, or
pixels, with the weights broadcast. Sums go from the registers through the epilogue straight to y where those lanes are
neighbours there. Otherwise, and between chunks of channels, they wait in scratch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple

from slidewin._cpu.dense.lookahead import Footprint, Lookahead, has_any
from slidewin._cpu.dense.micro import Accumulators, MicroKernel, TableWalk, columns_of, rows_of
from slidewin._cpu.dense.problem import D, Strides, W
from slidewin._cpu.dense.scratch import ScratchCache, ScratchParts
from slidewin._cpu.dense.tiles import TileBounds, TileSpace, fill_pixel_table, offset_of, tile_at
from slidewin._cpu.dense.viewer import TAG_WORDS, Viewer, ViewIndex, fill_tap_table, interleave_table
from slidewin._cpu.dense.views import ViewArguments, ViewSchedule
from slidewin._cpu.dense.weights import PanelFormat, PanelIndex, Panels, pack
from slidewin._cpu.jit import Builder, Frame, Int, Pointer, Value
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.channel_sums import sum_channels
from slidewin._cpu.loops.epilogue import Epilogue, finish
from slidewin._cpu.loops.moves import Style

X, X_SCALE, WEIGHT, PARTIAL_SUMS, Y = range(5)
"""These are a launch's operands. Those of the epilogue follow y."""

PIECE_TERMS = 1024
"""One running sum takes at most so many terms. Longer sums are added up from such pieces, which keeps errors small."""

WeightSource = PanelFormat | Literal["in place", "packed"]


class ForwardSchedule(NamedTuple):
    micro: MicroKernel
    view: ViewSchedule
    weights: WeightSource
    epilogue: Epilogue
    stores_channels: bool
    """Whether the lanes of the epilogue's vectors are channels. Otherwise they are pixels."""
    is_direct: bool
    sums_channels: bool


class ForwardArguments(NamedTuple, Generic[Int]):
    tasks: TileSpace[Int]
    """The tasks cut a box of tiles, groups, panels, tiles again, and phases. One of its two axes of tiles is 1 long."""
    tiles: TileSpace[Int]
    view: ViewArguments[Int]
    panels: Panels[Int]
    outputs: tuple[Strides[Int], ...]
    scratch: ScratchParts[Int]
    footprints: tuple[Footprint[Int], ...]
    """They say what is prefetched of x, the weight and y for a chunk of a task."""
    flipped: Int
    taps: Int
    weight_step: Int
    """The terms of a weight that is read in place are so many bytes apart."""
    cold_tiles: Int
    """The first so many tiles of a block find its weights outside the cache."""
    cached_views: Int
    cached_panels: Int
    pixel_table_bytes: Int
    """There is a table for the view, and then one for each output."""
    sum_pitch: Int
    """The rows of sums in scratch are so many bytes apart."""


class _Task(NamedTuple):
    tile_number: Value
    first_view: Value
    """The view of the task's first chunk has this number."""
    tile: TileBounds
    phases: Sequence[Value]
    first_group: Value
    groups: Value
    first_panel: Value
    filters: Value
    outputs: Sequence[Pointer]
    """Each output is at the task's first pixel and filter."""


class _Pass(NamedTuple):
    """A pass adds up some of the terms for one panel's filters."""

    x: Pointer
    weights: Pointer
    walk: TableWalk
    first_filter: Value
    """It is counted from the task's first filter, through the task's groups."""
    filters: Value
    is_first: Value
    is_last: Value


def correlate(k: Builder, frame: Frame, schedule: ForwardSchedule, args: ForwardArguments[Value]) -> None:
    kernel = _ForwardKernel(k, frame, schedule, args)
    with frame.tasks() as number:
        kernel.run(number)


class _ForwardKernel:
    def __init__(self, k: Builder, frame: Frame, schedule: ForwardSchedule, args: ForwardArguments[Value]) -> None:
        self.k, self.frame, self.schedule, self.micro, self.args = k, frame, schedule, schedule.micro, args
        scratch, words, parts = frame.scratch.of(self.micro.operands), frame.scratch.of("int64"), args.scratch
        self.sums, self.tap_table = scratch.of(self.micro.dtype) + parts.sums, words + parts.tap_table
        views = ScratchCache(
            scratch + parts.views, args.view.nbytes, words + parts.view_tags, TAG_WORDS, args.cached_views
        )
        self.viewer = Viewer(frame, X, schedule.view, args.view, views)
        self.lookahead = Lookahead(k, words + parts.queue)
        fill_tap_table(k, self.tap_table, args.view, args.panels.chunk, args.flipped)
        if self.micro.interleaves:
            interleave_table(k, self.tap_table, args.panels.chunk, args.taps, args.panels.pitch)
        if isinstance(schedule.weights, PanelFormat):
            memory, tags = scratch + parts.panels, words + parts.panel_tags
            self.panel_cache = ScratchCache(memory, args.panels.nbytes, tags, tag_words=1, entries=args.cached_panels)
            self.panel_cache.clear(k)
        first_table, pitch = words + parts.pixel_tables, args.pixel_table_bytes
        self.pixel_table, *self.output_tables = [first_table + pitch * n for n in range(1 + len(args.outputs))]
        if self.micro.along_filters:
            fill_pixel_table(k, self.pixel_table, args.tiles, [axis.advance for axis in args.view.axes])
        if self.micro.along_filters and schedule.is_direct:
            for output, strides, table in zip(schedule.epilogue.outputs, args.outputs, self.output_tables, strict=True):
                if output.moves_with_pixels:
                    fill_pixel_table(k, table, args.tiles, strides.positions)

    def run(self, number: Value) -> None:
        k, task, chunks = self.k, self._task(number), self.args.panels.chunks
        with k.loop(chunks) as (chunk,):
            view = self.viewer.view(self._view_index(task, chunk), task.groups * self._channels(chunk))
            with k.when(has_any(self.args.footprints)):
                is_last = (chunk + 1).equals(chunks)
                self._look_ahead(k.select(is_last, number + 1, number), k.select(is_last, 0, chunk + 1))
            self._run_chunk(task, chunk, view)
        if not self.schedule.is_direct:
            self._write_back(task)
        if self.schedule.sums_channels:
            self._sum_channels(task)

    def _task(self, number: Value) -> _Task:
        k, args, panels = self.k, self.args, self.args.panels
        box = tile_at(k, args.tasks, number)
        outer_tile, first_group, first_panel, inner_tile, *phases = box.origins
        _, groups, panel_count, *_ = box.sizes
        tile_number, first_filter = outer_tile + inner_tile, first_panel * panels.width
        tile = tile_at(k, args.tiles, tile_number)
        indices = first_group, first_filter, *tile.origins, *phases
        outputs = [
            self.frame.pointer(operand, output.dtype)
            + offset_of(indices, (strides.group, strides.channel, *strides.positions, *strides.phases))
            for operand, (output, strides) in enumerate(
                zip(self.schedule.epilogue.outputs, args.outputs, strict=True), Y
            )
        ]
        filters = k.minimum(panel_count * panels.width, panels.filters - first_filter)
        first_view = (first_group * args.tiles.total + tile_number) * panels.chunks
        return _Task(tile_number, first_view, tile, phases, first_group, groups, first_panel, filters, outputs)

    def _view_index(self, task: _Task, chunk: Value) -> ViewIndex:
        return ViewIndex(task.first_view + chunk, task.tile, task.first_group, chunk * self.args.panels.chunk)

    def _channels(self, chunk: Value) -> Value:
        panels = self.args.panels
        return self.k.minimum(panels.chunk, panels.channels - chunk * panels.chunk)

    def _look_ahead(self, number: Value, chunk: Value) -> None:
        k, args = self.k, self.args
        x_footprint, weight_footprint, y_footprint = args.footprints
        self.lookahead.restart()
        with k.when(number < args.tasks.total):
            task = self._task(number)
            self.viewer.look_ahead(self.lookahead, x_footprint, self._view_index(task, chunk))
            with k.when(task.tile_number < args.cold_tiles):
                index = PanelIndex(task.first_group, task.first_panel, task.phases, chunk)
                self.lookahead.add(self._weight_source(index), weight_footprint)
            with k.when(chunk.equals(0)):
                self.lookahead.add(task.outputs[0], y_footprint)

    def _run_chunk(self, task: _Task, chunk: Value, view: Pointer) -> None:
        k, args, panels = self.k, self.args, self.args.panels
        terms = self._channels(chunk) * args.taps
        run_pass = self._filter_lanes if self.micro.along_filters else self._pixel_lanes
        with (
            k.loop(task.groups, (view, panels.channels * args.view.channel_pitch)) as (group, x),
            k.loop(task.filters, (task.first_panel, 1), step=panels.width) as (first_filter, panel),
        ):
            weights, step = self._weights(PanelIndex(task.first_group + group, panel, task.phases, chunk))
            with k.loop(k.maximum(terms, 1), step=PIECE_TERMS) as (done,):
                stride = step * args.taps if self.micro.interleaves else step
                part = _Pass(
                    x,
                    weights + done * step,
                    TableWalk(self.tap_table.at(done), k.minimum(terms - done, PIECE_TERMS), stride, self.lookahead),
                    first_filter=group * panels.filters + first_filter,
                    filters=k.minimum(panels.width, task.filters - first_filter),
                    is_first=(chunk | done).equals(0),
                    is_last=(chunk + 1).equals(panels.chunks) & (done + PIECE_TERMS >= terms),
                )
                run_pass(task, part)

    def _weight_source(self, index: PanelIndex) -> Pointer:
        weights, panels = self.schedule.weights, self.args.panels
        weight = self.frame.pointer(WEIGHT, weights.dtype if isinstance(weights, PanelFormat) else self.micro.operands)
        if weights == "packed":
            return weight + index.number(panels) * panels.nbytes
        return index.source(weight, panels)

    def _weights(self, index: PanelIndex) -> tuple[Pointer, Value]:
        """Returns a panel, after packing it if need be, and the bytes from one of its terms to the next."""
        weights, panels = self.schedule.weights, self.args.panels
        if not isinstance(weights, PanelFormat):
            return self._weight_source(index), panels.pitch if weights == "packed" else self.args.weight_step
        number = index.number(panels)
        memory, tag = self.panel_cache.entry_for(number)
        with self.k.when(tag[0].differs(number)):
            tag[0] = number
            pack(self.k, weights, panels, index, self.frame.pointer(WEIGHT, weights.dtype), memory)
        return memory, panels.pitch

    def _filter_lanes(self, task: _Task, part: _Pass) -> None:
        k, micro = self.k, self.micro
        for columns in micro.each_width(k, part.filters):
            with rows_of(k, task.tile.volume, micro.rows) as pixels:
                rows = [part.x + self.pixel_table[pixel] for pixel in pixels]
                sums = micro.outer_product(k, rows, part.weights, columns, part.walk)
                self._store_sums(task, part, sums, pixels, part.first_filter, part.filters)

    def _pixel_lanes(self, task: _Task, part: _Pass) -> None:
        k, micro, args, itemsize = self.k, self.micro, self.args, self.sums.itemsize
        filter_pitch = args.panels.strides.filter if self.schedule.weights == "in place" else itemsize
        last = offset_of([size - 1 for size in task.tile.sizes], [axis.advance for axis in args.view.axes])
        run = (last >> (itemsize.bit_length() - 1)) + 1
        with (
            columns_of(k, run, micro.widths[0], micro.lanes) as (first, count),
            rows_of(k, part.filters, micro.rows) as filters,
        ):
            for columns in micro.each_width(k, count):
                rows = [part.weights + row * filter_pitch for row in filters]
                sums = micro.outer_product(k, rows, part.x.at(first), columns, part.walk)
                self._store_sums(task, part, sums, [part.first_filter + row for row in filters], first, count)

    def _store_sums(
        self, task: _Task, part: _Pass, sums: Accumulators, rows: Sequence[Value], first: Value, remaining: Value
    ) -> None:
        """The sums are these rows of the task, from its lane `first` on. So many lanes remain up to the edge."""
        k = self.k

        def in_scratch() -> list[Pointer]:
            return [self.sums.at(first) + row * self.args.sum_pitch for row in rows]

        with k.when(~part.is_first):
            sums.add_from(in_scratch())
        if not self.schedule.is_direct:
            sums.store(in_scratch())
            return
        with k.either(part.is_last, likely=True) as (finished, unfinished):
            with finished:
                self._finish(task, sums, rows, first, remaining)
            with unfinished:
                sums.store(in_scratch())

    def _finish(self, task: _Task, sums: Accumulators, rows: Sequence[Value], first: Value, remaining: Value) -> None:
        """Takes the sums from the registers through the epilogue to y, a column at a time."""
        k, lanes, epilogue = self.k, self.micro.lanes, self.schedule.epilogue
        strides = [each.channel if self.micro.along_filters else each.positions[W] for each in self.args.outputs]
        starts = [self._row_starts(n, task.outputs[n] + first * stride, rows) for n, stride in enumerate(strides)]
        steps = moves.steps_of([(each.dtype, each.spacing) for each in epilogue.outputs], strides)
        columns = list(zip(*sums.values, strict=True))
        for number, column in enumerate(columns):
            count = k.minimum(remaining - number * lanes, lanes) if number + 1 == len(columns) else None
            at = [[start + step * (number * lanes) for start in each] for each, step in zip(starts, steps, strict=True)]
            finish(k, epilogue, column, at, strides, count)

    def _row_starts(self, output: int, corner: Pointer, rows: Sequence[Value]) -> list[Pointer]:
        if not self.micro.along_filters:
            return [corner + row * self.args.outputs[output].channel for row in rows]
        if self.schedule.epilogue.outputs[output].moves_with_pixels:
            return [corner + self.output_tables[output][row] for row in rows]
        return [corner] * len(rows) if output == 0 else [corner]  # only y needs a place for each row

    def _sum_channels(self, task: _Task) -> None:
        panels = self.args.panels
        first = (task.tile_number * panels.groups + task.first_group) * panels.filters + task.first_panel * panels.width
        pixels = list(zip(task.tile.sizes, self.args.outputs[0].positions, strict=True))
        destination = self.frame.pointer(PARTIAL_SUMS, self.micro.dtype).at(first)
        sum_channels(self.k, task.outputs[0], pixels[D:], task.groups * task.filters, destination)

    def _write_back(self, task: _Task) -> None:
        """Takes the sums from scratch through the epilogue to y."""
        k, args, schedule, epilogue = self.k, self.args, self.schedule, self.schedule.epilogue
        pitches: list[Value] = [axis.advance for axis in args.view.axes]
        filter_pitch = args.sum_pitch
        if self.micro.along_filters:
            pitches, filter_pitch = [args.sum_pitch], k.value(self.sums.itemsize)
            for extent in reversed(args.tiles.extents[1:]):
                pitches.insert(0, pitches[0] * extent)
        levels: list[Level] = [
            (size, [pitch, *[each.positions[axis] for each in args.outputs]])
            for axis, (size, pitch) in enumerate(zip(task.tile.sizes, pitches, strict=True))
        ]
        *outer, by_pixel = moves.joined(k, levels, keep_strides=True)
        by_filter = task.groups * task.filters, [filter_pitch, *[each.channel for each in args.outputs]]
        style = Style("unit", transposes=self.micro.along_filters != schedule.stores_channels)
        if schedule.stores_channels:
            nest = [*outer, by_pixel, by_filter]
        elif style.transposes:
            nest = [*outer, by_filter, by_pixel]
        else:
            nest = [by_filter, *outer, by_pixel]
        _, (_, *lane_strides) = nest[-1]

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            finish(k, epilogue, [value], [[place] for place in at], lane_strides, count)

        moves.move(k, style, [self.sums, *task.outputs], nest, k.value(0, self.micro.dtype, self.micro.lanes), write)
