"""The kernel for a `Correlation`. It must do one multiply-add for each filter, channel, tap and pixel.

A task is a tile of pixels and a block of filters. Its lanes are either filters, with x broadcast from any layout, or
pixels, with the weights broadcast. Sums go from the registers straight to y where those lanes are neighbours there.
Otherwise, and between chunks of channels, they wait in scratch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple

from slidewin._core import DType
from slidewin._cpu.dense.lookahead import Footprint, Lookahead, has_any
from slidewin._cpu.dense.micro import Steps, Sums, by_width, columns_of, outer_product, rows_of
from slidewin._cpu.dense.problem import D, Strides, W
from slidewin._cpu.dense.tiles import Tile, Tiling, digits, fill_pixel_table, offset_of, tile_at
from slidewin._cpu.dense.viewer import ViewCache, Viewer, fill_tap_table
from slidewin._cpu.dense.views import Staging, ViewArguments
from slidewin._cpu.dense.weights import Packing, PanelCache, PanelIndex, Panels
from slidewin._cpu.jit import Builder, Frame, Int, Pointer, Value
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.channel_sums import sum_channels
from slidewin._cpu.loops.epilogue import Epilogue, finish
from slidewin._cpu.loops.moves import Style

X, WEIGHT, X_SCALE, PARTIAL_SUMS, Y = range(5)
"""A launch's operands. Those of the epilogue follow y."""

PIECE_TERMS = 1024
"""Terms that one running sum takes. Longer sums are added up from such pieces."""

WeightSource = Packing | Literal["in place", "packed"]


class ForwardSchedule(NamedTuple):
    x_dtype: DType
    compute: DType
    lanes: int
    along_filters: bool
    """Whether lanes are filters. Otherwise they are pixels."""
    rows: int
    widths: tuple[int, ...]
    """The numbers of columns that register tiles may have, descending."""
    staging: Staging | None
    weights: WeightSource
    epilogue: Epilogue
    stores_channels: bool
    """Whether the lanes of the epilogue's vectors are channels. Otherwise they are pixels."""
    is_direct: bool
    sums_channels: bool


class Tasks(NamedTuple, Generic[Int]):
    """Their nest is tiles, sets of groups, blocks of filters, tiles again, and phases. One count of tiles is 1."""

    total: Int
    outer_tiles: Int
    group_sets: Int
    blocks: Int
    inner_tiles: Int
    groups_per_set: Int
    panels_per_block: Int


class ForwardScratch(NamedTuple, Generic[Int]):
    """Where each part starts."""

    views: Int
    sums: Int
    panels: Int
    view_tags: Int
    panel_tags: Int
    queue: Int
    tap_table: Int
    pixel_tables: Int
    """One for the view, and then one for each output."""
    pixel_table_bytes: Int


class Footprints(NamedTuple, Generic[Int]):
    """What is prefetched for a task's chunk."""

    x: Footprint[Int]
    weight: Footprint[Int]
    y: Footprint[Int]


class ForwardArguments(NamedTuple, Generic[Int]):
    tasks: Tasks[Int]
    tiling: Tiling[Int]
    view: ViewArguments[Int]
    panels: Panels[Int]
    outputs: tuple[Strides[Int], ...]
    scratch: ForwardScratch[Int]
    footprints: Footprints[Int]
    x_group: Int
    scale_group: Int
    flipped: Int
    taps: Int
    weight_step: Int
    """Bytes from one term to the next, in a weight that is read in place."""
    cold_tiles: Int
    """The first so many tiles of a block find its weights outside the cache."""
    cached_views: Int
    cached_panels: Int
    """So many of each stay in a thread's scratch."""
    sum_pitch: Int
    """Bytes from one row of sums to the next."""


class _Task(NamedTuple):
    tile_number: Value
    first_view: Value
    """The number of its first chunk's view."""
    tile: Tile
    phases: Sequence[Value]
    first_group: Value
    groups: Value
    first_panel: Value
    filters: Value
    outputs: Sequence[Pointer]
    """At its first pixel and filter."""


class _Pass(NamedTuple):
    """A part of the sums of one panel's filters."""

    x: Pointer
    weights: Pointer
    steps: Steps
    first_filter: Value
    """Counted from the task's first, through its groups."""
    filters: Value
    is_first: Value
    is_last: Value


def correlate(k: Builder, frame: Frame, schedule: ForwardSchedule, args: ForwardArguments[Value]) -> None:
    kernel = _Kernel(k, frame, schedule, args)
    with frame.tasks(args.tasks.total) as number:
        kernel.run(number)


class _Kernel:
    def __init__(self, k: Builder, frame: Frame, schedule: ForwardSchedule, args: ForwardArguments[Value]) -> None:
        self.k, self.frame, self.schedule, self.args = k, frame, schedule, args
        scratch, words = frame.scratch.of(schedule.compute), frame.scratch.of("int64")
        self.sums, self.tap_table = scratch + args.scratch.sums, words + args.scratch.tap_table
        views = ViewCache(scratch + args.scratch.views, words + args.scratch.view_tags, args.cached_views)
        self.viewer = Viewer(k, schedule.staging, args.view, views, schedule.lanes)
        self.lookahead = Lookahead(k, words + args.scratch.queue)
        fill_tap_table(k, self.tap_table, args.view, args.panels.chunk, args.flipped)
        if isinstance(schedule.weights, Packing):
            self.panel_cache = PanelCache(
                k, schedule.weights, args.panels, words + args.scratch.panel_tags, args.cached_panels
            )
        first_table, pitch = words + args.scratch.pixel_tables, args.scratch.pixel_table_bytes
        self.pixel_table, *self.output_tables = [first_table + pitch * n for n in range(1 + len(args.outputs))]
        if schedule.along_filters:
            fill_pixel_table(k, self.pixel_table, args.tiling, [axis.advance for axis in args.view.axes])
        if schedule.along_filters and schedule.is_direct:
            for output, strides, table in zip(schedule.epilogue.outputs, args.outputs, self.output_tables, strict=True):
                if output.moves_with_pixels:
                    fill_pixel_table(k, table, args.tiling, strides.positions)

    def run(self, number: Value) -> None:
        task, chunks = self._task(number), self.args.panels.chunks
        with self.k.loop(chunks) as (chunk,):
            view = self._view(task, chunk)
            with self.k.when(has_any(self.args.footprints)):
                is_last = (chunk + 1).equals(chunks)
                self._look_ahead(self.k.select(is_last, number + 1, number), self.k.select(is_last, 0, chunk + 1))
            self._run_chunk(task, chunk, view)
        if not self.schedule.is_direct:
            self._write_back(task)
        if self.schedule.sums_channels:
            self._sum_channels(task)

    def _task(self, number: Value) -> _Task:
        k, tasks, panels = self.k, self.args.tasks, self.args.panels
        counts = tasks.outer_tiles, tasks.group_sets, tasks.blocks, tasks.inner_tiles, *panels.phases
        outer_tile, group_set, block, inner_tile, *phases = digits(number, counts)
        tile_number = outer_tile + inner_tile
        tile = tile_at(k, self.args.tiling, tile_number)
        first_group, first_panel = group_set * tasks.groups_per_set, block * tasks.panels_per_block
        indices = first_group, first_panel * panels.width, *tile.origins, *phases
        outputs = [
            self.frame.pointer(Y + place, output.dtype)
            + offset_of(indices, (strides.group, strides.channel, *strides.positions, *strides.phases))
            for place, (output, strides) in enumerate(
                zip(self.schedule.epilogue.outputs, self.args.outputs, strict=True)
            )
        ]
        groups = k.minimum(tasks.groups_per_set, panels.groups - first_group)
        filters = k.minimum(tasks.panels_per_block * panels.width, panels.filters - first_panel * panels.width)
        first_view = (group_set * tasks.outer_tiles * tasks.inner_tiles + tile_number) * panels.chunks
        return _Task(tile_number, first_view, tile, phases, first_group, groups, first_panel, filters, outputs)

    def _look_ahead(self, number: Value, chunk: Value) -> None:
        k, args, footprints = self.k, self.args, self.args.footprints
        self.lookahead.restart()
        with k.when(number < args.tasks.total):
            task = self._task(number)
            self.viewer.look_ahead(
                self.lookahead, footprints.x, task.first_view + chunk, self._x(task, chunk), task.tile
            )
            with k.when(task.tile_number < args.cold_tiles):
                index = PanelIndex(task.first_group, task.first_panel, task.phases, chunk)
                self.lookahead.add(self._weight_source(index), footprints.weight)
            with k.when(chunk.equals(0)):
                self.lookahead.add(task.outputs[0], footprints.y)

    def _channels(self, chunk: Value) -> Value:
        panels = self.args.panels
        return self.k.minimum(panels.chunk, panels.channels - chunk * panels.chunk)

    def _run_chunk(self, task: _Task, chunk: Value, view: Pointer) -> None:
        k, args, panels = self.k, self.args, self.args.panels
        terms, along_filters = self._channels(chunk) * args.taps, self.schedule.along_filters
        with (
            k.loop(task.groups, (view, panels.channels * args.view.channel_pitch)) as (group, x),
            k.loop(task.filters, (task.first_panel, 1), step=panels.width) as (first_filter, panel),
        ):
            weights, step = self._weights(PanelIndex(task.first_group + group, panel, task.phases, chunk))
            with k.loop(k.maximum(terms, 1), step=PIECE_TERMS) as (done,):
                length = k.minimum(terms - done, PIECE_TERMS)
                part = _Pass(
                    x,
                    weights + done * step,
                    Steps(self.tap_table.at(done), length, step, along_filters, self.lookahead),
                    first_filter=group * panels.filters + first_filter,
                    filters=k.minimum(panels.width, task.filters - first_filter),
                    is_first=(chunk | done).equals(0),
                    is_last=(chunk + 1).equals(panels.chunks) & (done + PIECE_TERMS >= terms),
                )
                if along_filters:
                    self._filter_lanes(task, part)
                else:
                    self._pixel_lanes(task, part)

    def _x(self, task: _Task, chunk: Value) -> Pointer:
        args = self.args
        offset = task.first_group * args.x_group + chunk * args.panels.chunk * args.view.source_channel
        return self.frame.pointer(X, self.schedule.x_dtype) + offset

    def _view(self, task: _Task, chunk: Value) -> Pointer:
        args, staging, scale = self.args, self.schedule.staging, None
        if staging is not None and staging.scale is not None:
            offset = task.first_group * args.scale_group + chunk * args.panels.chunk * args.view.scale_channel
            scale = self.frame.pointer(X_SCALE, staging.scale[0]) + offset
        channels = task.groups * self._channels(chunk)
        return self.viewer.view(task.first_view + chunk, self._x(task, chunk), task.tile, channels, scale)

    def _weight_source(self, index: PanelIndex) -> Pointer:
        weights, panels = self.schedule.weights, self.args.panels
        weight = self.frame.pointer(WEIGHT, weights.dtype if isinstance(weights, Packing) else self.schedule.compute)
        if weights == "packed":
            return weight + index.number(panels) * panels.nbytes
        return index.source(weight, panels)

    def _weights(self, index: PanelIndex) -> tuple[Pointer, Value]:
        """A panel, and the bytes from one of its terms to the next."""
        weights, pitch = self.schedule.weights, self.args.panels.pitch
        if isinstance(weights, Packing):
            memory = self.frame.scratch.of(self.schedule.compute) + self.args.scratch.panels
            return self.panel_cache.panel(index, self.frame.pointer(WEIGHT, weights.dtype), memory), pitch
        return self._weight_source(index), pitch if weights == "packed" else self.args.weight_step

    def _filter_lanes(self, task: _Task, part: _Pass) -> None:
        k, schedule, strides = self.k, self.schedule, [each.channel for each in self.args.outputs]
        starts = [start + part.first_filter * stride for start, stride in zip(task.outputs, strides, strict=True)]

        def tiles_of_width(columns: int) -> None:
            with rows_of(k, task.tile.pixels, schedule.rows) as pixels:
                rows = [part.x + self.pixel_table[pixel] for pixel in pixels]
                sums = outer_product(k, rows, part.weights, columns, schedule.lanes, part.steps)

                def places(number: int) -> list[Pointer]:
                    if not schedule.epilogue.outputs[number].moves_with_pixels:
                        is_y = number == 0  # which needs a place for each row, where an operand is loaded just once
                        return [starts[number]] * (len(pixels) if is_y else 1)
                    return [starts[number] + self.output_tables[number][pixel] for pixel in pixels]

                self._store_sums(sums, part, self.sums.at(part.first_filter), pixels, places, strides, part.filters)

        by_width(k, schedule.widths, part.filters, schedule.lanes, tiles_of_width)

    def _pixel_lanes(self, task: _Task, part: _Pass) -> None:
        k, schedule, args, itemsize = self.k, self.schedule, self.args, self.sums.itemsize
        filter_pitch = args.panels.strides.filter if schedule.weights == "in place" else itemsize
        last = offset_of([size - 1 for size in task.tile.sizes], [axis.advance for axis in args.view.axes])
        run, strides = (last >> (itemsize.bit_length() - 1)) + 1, [each.positions[W] for each in args.outputs]
        with (
            columns_of(k, run, schedule.widths[0], schedule.lanes) as (first, count),
            rows_of(k, part.filters, schedule.rows) as filters,
        ):

            def places(number: int) -> list[Pointer]:
                pitch = args.outputs[number].channel
                start = task.outputs[number] + first * strides[number] + part.first_filter * pitch
                return [start + row * pitch for row in filters]

            def tile_of_width(columns: int) -> None:
                rows = [part.weights + row * filter_pitch for row in filters]
                sums = outer_product(k, rows, part.x.at(first), columns, schedule.lanes, part.steps)
                waiting = self.sums.at(first) + part.first_filter * args.sum_pitch
                self._store_sums(sums, part, waiting, filters, places, strides, count)

            by_width(k, schedule.widths, count, schedule.lanes, tile_of_width)

    def _store_sums(
        self,
        sums: Sums,
        part: _Pass,
        waiting: Pointer,
        rows: Sequence[Value],
        places: Callable[[int], list[Pointer]],
        strides: Sequence[Value],
        remaining: Value,
    ) -> None:
        """`places` gives where each row starts in an output, and `remaining` counts the lanes up to the edge."""
        k, lanes = self.k, self.schedule.lanes

        def in_scratch() -> list[Pointer]:
            return [waiting + row * self.args.sum_pitch for row in rows]

        with k.when(~part.is_first):
            sums.add_from(in_scratch())
        if not self.schedule.is_direct:
            sums.store(in_scratch())
            return
        with k.either(part.is_last, likely=True) as (finished, unfinished):
            with finished:
                starts, columns = list(map(places, range(len(strides)))), list(zip(*sums.values, strict=True))
                steps = moves.steps_of([(each.dtype, each.spacing) for each in self.schedule.epilogue.outputs], strides)
                for number, column in enumerate(columns):
                    count = k.minimum(remaining - number * lanes, lanes) if number + 1 == len(columns) else None
                    at = [
                        [start + step * (number * lanes) for start in each]
                        for each, step in zip(starts, steps, strict=True)
                    ]
                    finish(k, self.schedule.epilogue, column, at, strides, count)
            with unfinished:
                sums.store(in_scratch())

    def _sum_channels(self, task: _Task) -> None:
        panels = self.args.panels
        first = (task.tile_number * panels.groups + task.first_group) * panels.filters + task.first_panel * panels.width
        pixels = list(zip(task.tile.sizes, self.args.outputs[0].positions, strict=True))
        destination = self.frame.pointer(PARTIAL_SUMS, self.schedule.compute).at(first)
        sum_channels(self.k, task.outputs[0], pixels[D:], task.groups * task.filters, destination)

    def _write_back(self, task: _Task) -> None:
        """From the sums in scratch to y."""
        k, args, schedule, epilogue = self.k, self.args, self.schedule, self.schedule.epilogue
        pitches: list[Value] = [axis.advance for axis in args.view.axes]
        filter_pitch = args.sum_pitch
        if schedule.along_filters:
            pitches, filter_pitch = [args.sum_pitch], k.value(self.sums.itemsize)
            for extent in reversed(args.tiling.extents[1:]):
                pitches.insert(0, pitches[0] * extent)
        levels: list[Level] = [
            (size, [pitch, *[each.positions[axis] for each in args.outputs]])
            for axis, (size, pitch) in enumerate(zip(task.tile.sizes, pitches, strict=True))
        ]
        *outer, by_pixel = moves.joined(k, levels, keep_strides=True)
        by_filter = task.groups * task.filters, [filter_pitch, *[each.channel for each in args.outputs]]
        style = Style("unit", transposes=schedule.along_filters != schedule.stores_channels)
        if schedule.stores_channels:
            nest = [*outer, by_pixel, by_filter]
        elif style.transposes:
            nest = [*outer, by_filter, by_pixel]
        else:
            nest = [by_filter, *outer, by_pixel]
        _, (_, *lane_strides) = nest[-1]

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            finish(k, epilogue, [value], [[place] for place in at], lane_strides, count)

        moves.move(k, style, [self.sums, *task.outputs], nest, k.value(0, schedule.compute, schedule.lanes), write)
