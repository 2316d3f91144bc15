"""The kernel for the gradient of a `Correlation`'s weight, where its y stands for dy.

    dweight[g, f, c, t] = Σ_o dy[g, f, o] * x[g, c, start(o) + t * dilation]

It takes as many multiply-adds as y did, in the same micro-kernel, whose steps are now pixels.

A task is a block of the weight and a *slot*: a fixed share of the tiles of pixels. The rows of the micro-kernel are
channels and taps. Its lanes are filters, or pixels where a group has few filters or both arrays are channels-first.
With several slots, each writes a weight of its own, and a second launch sums those in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._cpu.dense.lookahead import Footprint, Lookahead, has_any
from slidewin._cpu.dense.micro import MicroKernel, TableWalk, dot_products, rows_of
from slidewin._cpu.dense.problem import WeightStrides
from slidewin._cpu.dense.scratch import ScratchCache, ScratchParts
from slidewin._cpu.dense.tiles import TileBounds, TileSpace, fill_pixel_table, offset_of, tile_at
from slidewin._cpu.dense.viewer import TAG_WORDS, Viewer, ViewIndex, fill_tap_table
from slidewin._cpu.dense.views import ViewArguments, ViewSchedule
from slidewin._cpu.dense.weights import PanelFormat, terms_of
from slidewin._cpu.jit import Builder, Frame, Int, Pointer, Value, access, quotient
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Style

X, DY, RESULT = range(3)


class GradientSchedule(NamedTuple):
    micro: MicroKernel
    views: tuple[ViewSchedule, ViewSchedule]
    result: PanelFormat
    """The sums lie as in a panel. The style has the spacing of the vectors that are written."""


class GradientArguments(NamedTuple, Generic[Int]):
    """The views and the footprints are those of x and dy."""

    tasks: TileSpace[Int]
    """The tasks cut a box of slots, groups, filters and channels."""
    tiles: TileSpace[Int]
    views: tuple[ViewArguments[Int], ...]
    footprints: tuple[Footprint[Int], ...]
    result: WeightStrides[Int]
    slot_bytes: Int
    taps: tuple[Int, ...]
    scratch: ScratchParts[Int]
    dy_step: Int
    """The pixels in the view of dy are so many bytes apart."""
    sum_pitch: Int
    """The sums of neighbouring taps or channels are so many bytes apart. Each group has its own."""
    group_sum_bytes: Int


def sum_products(k: Builder, frame: Frame, schedule: GradientSchedule, args: GradientArguments[Value]) -> None:
    kernel = _GradientKernel(k, frame, schedule, args)
    with frame.tasks() as number:
        kernel.run(number)


class _GradientKernel:
    def __init__(self, k: Builder, frame: Frame, schedule: GradientSchedule, args: GradientArguments[Value]) -> None:
        self.k, self.frame, self.schedule, self.micro, self.args = k, frame, schedule, schedule.micro, args
        scratch, words, parts = frame.scratch.of(self.micro.operands), frame.scratch.of("int64"), args.scratch
        self.viewers = []
        for image, memory, tags in (X, parts.views, parts.view_tags), (DY, parts.panels, parts.panel_tags):
            cache = ScratchCache(scratch + memory, args.views[image].nbytes, words + tags, TAG_WORDS, k.value(1))
            self.viewers.append(Viewer(frame, image, schedule.views[image], args.views[image], cache))
        self.lookahead = Lookahead(k, words + parts.queue)
        self.sums = scratch.of(self.micro.dtype) + parts.sums
        self.tap_table, self.pixel_table = words + parts.tap_table, words + parts.pixel_tables
        fill_tap_table(k, self.tap_table, args.views[X], args.tasks.extents[-1], flipped=k.value(0))
        if self.micro.along_filters:
            fill_pixel_table(k, self.pixel_table, args.tiles, [axis.advance for axis in args.views[X].axes])

    def run(self, number: Value) -> None:
        k, args = self.k, self.args
        task = tile_at(k, args.tasks, number)
        _, groups, filters, channels = task.sizes
        first_tile, end_tile = self._tiles_of(task)
        terms = channels * args.taps[0] * args.taps[1] * args.taps[2]
        add_products = self._filter_lanes if self.micro.along_filters else self._pixel_lanes
        access.zero(k, self.sums.of("uint8"), groups * args.group_sum_bytes)
        with k.loop(end_tile - first_tile, (first_tile, 1)) as (_, tile_number):
            x_index, dy_index = self._view_indices(task, tile_number)
            x = self.viewers[X].view(x_index, groups * channels)
            dy = self.viewers[DY].view(dy_index, groups * filters)
            with k.when(has_any(args.footprints)):
                self._look_ahead(number, tile_number, is_last=(tile_number + 1).equals(end_tile))
            pitches = channels * args.views[X].channel_pitch, filters * args.views[DY].channel_pitch
            with k.nest([x, dy, self.sums], (groups, (*pitches, args.group_sum_bytes))) as (_, (x, dy, sums)):
                add_products(x, dy, sums, terms, filters, x_index.tile.volume)
        strides = args.slot_bytes, args.result.group, args.result.filter, args.result.channel
        result = self.frame.pointer(RESULT, self.schedule.result.dtype) + offset_of(task.origins, strides)
        with k.nest([self.sums, result], (groups, (args.group_sum_bytes, args.result.group))) as (_, (sums, weight)):
            self._write(sums, weight, filters, channels)

    def _tiles_of(self, task: TileBounds) -> tuple[Value, Value]:
        """Returns the range of the tiles of pixels in the task's slot."""
        tiles, slot, slots = self.args.tiles.total, task.origins[0], self.args.tasks.shape[0]
        return quotient(tiles * slot, slots), quotient(tiles * (slot + 1), slots)

    def _view_indices(self, task: TileBounds, tile_number: Value) -> list[ViewIndex]:
        tiles, tile = self.args.tiles.total, tile_at(self.k, self.args.tiles, tile_number)
        _, group, first_filter, first_channel = task.origins
        _, _, filters, channels = self.args.tasks.shape
        return [
            ViewIndex((group * channels + first_channel) * tiles + tile_number, tile, group, first_channel),
            ViewIndex((group * filters + first_filter) * tiles + tile_number, tile, group, first_filter),
        ]

    def _look_ahead(self, number: Value, tile_number: Value, is_last: Value) -> None:
        k, args = self.k, self.args
        task = tile_at(k, args.tasks, k.select(is_last, k.minimum(number + 1, args.tasks.total - 1), number))
        first_tile, _ = self._tiles_of(task)
        indices = self._view_indices(task, k.select(is_last, first_tile, tile_number + 1))
        self.lookahead.restart()
        for viewer, footprint, index in zip(self.viewers, args.footprints, indices, strict=True):
            viewer.look_ahead(self.lookahead, footprint, index)

    def _filter_lanes(
        self, x: Pointer, dy: Pointer, sums: Pointer, terms: Value, filters: Value, pixels: Value
    ) -> None:
        k, micro = self.k, self.micro
        walk = TableWalk(self.pixel_table, pixels, self.args.dy_step, self.lookahead)
        with k.loop(filters, step=micro.widths[0] * micro.lanes) as (first,):
            for columns in micro.each_width(k, filters - first):
                with rows_of(k, terms, micro.rows) as own_terms:
                    rows = [x + self.tap_table[term] for term in own_terms]
                    products = micro.outer_product(k, rows, dy.at(first), columns, walk)
                    totals = [sums.at(first) + term * self.args.sum_pitch for term in own_terms]
                    products.add_from(totals)
                    products.store(totals)

    def _pixel_lanes(self, x: Pointer, dy: Pointer, sums: Pointer, terms: Value, filters: Value, pixels: Value) -> None:
        k, micro, (width,) = self.k, self.micro, self.micro.widths
        with rows_of(k, filters, width) as own_filters, rows_of(k, terms, micro.rows) as own_terms:
            rows = [x + self.tap_table[term] for term in own_terms]
            columns = [dy + column * self.args.views[DY].channel_pitch for column in own_filters]
            products = dot_products(k, micro, rows, columns, pixels, self.lookahead)
            totals = [sums.at(own_filters[0]) + term * self.args.sum_pitch for term in own_terms]
            earlier = [k.load(total, width) for total in totals]
            for total, before, row in zip(totals, earlier, products.values, strict=True):
                (added,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(each,) for each in row])
                k.store(total, before + added)

    def _write(self, sums: Pointer, weight: Pointer, filters: Value, channels: Value) -> None:
        """Moves one group's sums into the weight, which is the reverse of packing a panel."""
        k, args, result = self.k, self.args, self.schedule.result
        terms = terms_of(k, args.result, args.taps, channels, args.sum_pitch, result.by_taps)
        *outer, by_term = [(count, strides[::-1]) for count, strides in terms]
        by_filter: Level = filters, (sums.itemsize, args.result.filter)
        nest = [*outer, by_filter, by_term] if result.style.transposes else [*outer, by_term, by_filter]
        _, (_, lane_stride) = nest[-1]

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            moves.store_each(k, at, [narrow(value, result.dtype)], count, result.style.spacing, lane_stride)

        reading = Style("unit", result.style.transposes)
        moves.move(k, reading, [sums, weight], nest, k.value(0, sums.dtype, result.lanes), write)
