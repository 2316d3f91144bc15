"""The gradient of a `Correlation`'s weight, where its y stands for dy. It takes as many multiply-adds as y did.

    dweight[g, f, c, t] = Σ_o dy[g, f, o] * x[g, c, start(o) + t * dilation]

A task is a block of the weight and a *slot*: a fixed share of the tiles of pixels. The rows of the micro-kernel are
channels and taps. Its lanes are filters, or pixels where a group has few filters or both arrays are channels-first.
With several slots, each writes a weight of its own, and `add_slots` sums those in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import DType
from slidewin._cpu.dense.lookahead import Footprint, Lookahead, has_any
from slidewin._cpu.dense.micro import Steps, by_width, dot_products, outer_product, rows_of
from slidewin._cpu.dense.problem import WeightStrides
from slidewin._cpu.dense.tiles import Tiling, digits, fill_pixel_table, offset_of, tile_at
from slidewin._cpu.dense.viewer import TAG_BYTES, ViewCache, Viewer, fill_tap_table
from slidewin._cpu.dense.views import Staging, ViewArguments
from slidewin._cpu.dense.weights import terms_of
from slidewin._cpu.jit import Builder, Frame, Int, Pointer, Value, access, quotient
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Spacing, Style

X, DY, RESULT = range(3)

ELEMENTS_PER_TASK = 4096
"""Of `add_slots`."""


class Result(NamedTuple):
    dtype: DType
    along_filters: bool
    """Whether it is written in vectors of filters, as the sums lie. Otherwise they are transposed."""
    spacing: Spacing
    by_taps: bool


class GradientSchedule(NamedTuple):
    dtypes: tuple[DType, DType]
    """Of x and dy."""
    compute: DType
    lanes: int
    along_filters: bool
    rows: int
    widths: tuple[int, ...]
    staging: tuple[Staging | None, Staging | None]
    result: Result


class Blocks(NamedTuple, Generic[Int]):
    """A dimension of the weight, cut into so many `parts` of `size`."""

    extent: Int
    size: Int
    parts: Int


class GradientScratch(NamedTuple, Generic[Int]):
    """Where each part starts."""

    x: Int
    dy: Int
    sums: Int
    tags: Int
    queue: Int
    tap_table: Int
    pixel_table: Int


class GradientArguments(NamedTuple, Generic[Int]):
    tasks: Int
    slots: Int
    slot_bytes: Int
    tiles: Int
    blocks: tuple[Blocks[Int], ...]
    """Of groups, filters and channels."""
    tiling: Tiling[Int]
    views: tuple[ViewArguments[Int], ...]
    group_strides: tuple[Int, ...]
    footprints: tuple[Footprint[Int], ...]
    """All three are of x and dy."""
    result: WeightStrides[Int]
    taps: tuple[Int, ...]
    scratch: GradientScratch[Int]
    dy_step: Int
    """Bytes from one pixel to the next in its view."""
    sum_pitch: Int
    """Bytes from one channel's or tap's sums to the next. Each group has its own."""
    group_sum_bytes: Int


class _Task(NamedTuple):
    slot: Value
    firsts: Sequence[Value]
    sizes: Sequence[Value]
    """Both are of groups, filters and channels."""
    sources: Sequence[Pointer]
    """x and dy, from its first channels on."""
    first_tile: Value
    end_tile: Value


def sum_products(k: Builder, frame: Frame, schedule: GradientSchedule, args: GradientArguments[Value]) -> None:
    scratch, words = frame.scratch.of(schedule.compute), frame.scratch.of("int64")
    (x_view, dy_view), tags = args.views, words + args.scratch.tags
    caches = [
        ViewCache(scratch + start, tags + n * TAG_BYTES, k.value(1))
        for n, start in ((X, args.scratch.x), (DY, args.scratch.dy))
    ]
    viewers = [Viewer(k, schedule.staging[n], args.views[n], caches[n], schedule.lanes) for n in (X, DY)]
    lookahead = Lookahead(k, words + args.scratch.queue)
    sums, tap_table = scratch + args.scratch.sums, words + args.scratch.tap_table
    fill_tap_table(k, tap_table, x_view, args.blocks[-1].size, flipped=k.value(0))
    pixel_table = words + args.scratch.pixel_table
    if schedule.along_filters:
        fill_pixel_table(k, pixel_table, args.tiling, [axis.advance for axis in x_view.axes])

    def view_numbers(task: _Task, tile: Value) -> list[Value]:
        group, first_filter, first_channel = task.firsts
        _, filters, channels = args.blocks
        firsts = group * channels.extent + first_channel, group * filters.extent + first_filter
        return [first * args.tiles + tile for first in firsts]

    def look_ahead(number: Value, task: _Task, tile: Value) -> None:
        is_last = (tile + 1).equals(task.end_tile)
        following = _task(k, frame, schedule, args, k.select(is_last, k.minimum(number + 1, args.tasks - 1), number))
        tile = k.select(is_last, following.first_tile, tile + 1)
        lookahead.restart()
        for n, view_number in enumerate(view_numbers(following, tile)):
            source, place = following.sources[n], tile_at(k, args.tiling, tile)
            viewers[n].look_ahead(lookahead, args.footprints[n], view_number, source, place)

    with frame.tasks(args.tasks) as number:
        task = _task(k, frame, schedule, args, number)
        groups, filters, channels = task.sizes
        terms = channels * args.taps[0] * args.taps[1] * args.taps[2]
        access.zero(k, sums.of("uint8"), groups * args.group_sum_bytes)
        with k.loop(task.end_tile - task.first_tile, (task.first_tile, 1)) as (_, tile_number):
            tile, numbers = tile_at(k, args.tiling, tile_number), view_numbers(task, tile_number)
            x = viewers[X].view(numbers[X], task.sources[X], tile, groups * channels)
            dy = viewers[DY].view(numbers[DY], task.sources[DY], tile, groups * filters)
            with k.when(has_any(args.footprints)):
                look_ahead(number, task, tile_number)
            pitches = channels * x_view.channel_pitch, filters * dy_view.channel_pitch, args.group_sum_bytes
            with k.nest([x, dy, sums], (groups, pitches)) as (_, (group_x, group_dy, group_sums)):
                block = _Block(group_x, group_dy, group_sums, tap_table, terms, filters, tile.pixels, lookahead)
                if schedule.along_filters:
                    _filter_lanes(k, schedule, args, block, pixel_table)
                else:
                    _pixel_lanes(k, schedule, args, block)
        strides = args.result
        result = frame.pointer(RESULT, schedule.result.dtype) + task.slot * args.slot_bytes
        result += offset_of(task.firsts, (strides.group, strides.filter, strides.channel))
        with k.nest([sums, result], (groups, (args.group_sum_bytes, strides.group))) as (_, places):
            _write(k, schedule, args, places, filters, channels)


def _task(k: Builder, frame: Frame, schedule: GradientSchedule, args: GradientArguments[Value], number: Value) -> _Task:
    slot, *indices = digits(number, [args.slots, *[cut.parts for cut in args.blocks]])
    group, first_filter, first_channel = firsts = [n * cut.size for n, cut in zip(indices, args.blocks, strict=True)]
    sizes = [k.minimum(cut.size, cut.extent - first) for first, cut in zip(firsts, args.blocks, strict=True)]
    sources = [
        frame.pointer(n, schedule.dtypes[n]) + group * args.group_strides[n] + first * args.views[n].source_channel
        for n, first in ((X, first_channel), (DY, first_filter))
    ]
    first_tile, end_tile = (quotient(args.tiles * share, args.slots) for share in (slot, slot + 1))
    return _Task(slot, firsts, sizes, sources, first_tile, end_tile)


class _Block(NamedTuple):
    """One group's share of a task, for one tile."""

    x: Pointer
    dy: Pointer
    sums: Pointer
    tap_table: Pointer
    terms: Value
    filters: Value
    pixels: Value
    lookahead: Lookahead


def _filter_lanes(
    k: Builder, schedule: GradientSchedule, args: GradientArguments[Value], block: _Block, pixel_table: Pointer
) -> None:
    steps = Steps(pixel_table, block.pixels, args.dy_step, table_moves_rows=True, lookahead=block.lookahead)
    with k.loop(block.filters, step=schedule.widths[0] * schedule.lanes) as (first,):

        def tiles_of_width(columns: int) -> None:
            with rows_of(k, block.terms, schedule.rows) as terms:
                rows = [block.x + block.tap_table[term] for term in terms]
                sums = outer_product(k, rows, block.dy.at(first), columns, schedule.lanes, steps)
                totals = [block.sums.at(first) + term * args.sum_pitch for term in terms]
                sums.add_from(totals)
                sums.store(totals)

        by_width(k, schedule.widths, block.filters - first, schedule.lanes, tiles_of_width)


def _pixel_lanes(k: Builder, schedule: GradientSchedule, args: GradientArguments[Value], block: _Block) -> None:
    (width,) = schedule.widths
    with rows_of(k, block.filters, width) as filters, rows_of(k, block.terms, schedule.rows) as terms:
        rows = [block.x + block.tap_table[term] for term in terms]
        columns = [block.dy + column * args.views[DY].channel_pitch for column in filters]
        sums = dot_products(k, rows, columns, schedule.lanes, block.pixels, block.lookahead)
        totals = [block.sums.at(filters[0]) + term * args.sum_pitch for term in terms]
        earlier = [k.load(total, width) for total in totals]
        for total, before, row in zip(totals, earlier, sums.values, strict=True):
            (added,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(each,) for each in row])
            k.store(total, before + added)


def _write(
    k: Builder,
    schedule: GradientSchedule,
    args: GradientArguments[Value],
    places: Sequence[Pointer],
    filters: Value,
    channels: Value,
) -> None:
    result = schedule.result
    terms = terms_of(k, args.result, args.taps, channels, args.sum_pitch, result.by_taps)
    *outer, by_term = [(count, strides[::-1]) for count, strides in terms]
    by_filter: Level = filters, (places[0].itemsize, args.result.filter)
    nest = [*outer, by_term, by_filter] if result.along_filters else [*outer, by_filter, by_term]
    _, (_, lane_stride) = nest[-1]

    def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
        moves.store_each(k, at, [narrow(value, result.dtype)], count, result.spacing, lane_stride)

    style = Style("unit", transposes=not result.along_filters)
    moves.move(k, style, places, nest, k.value(0, schedule.compute, schedule.lanes), write)


class SlotArguments(NamedTuple, Generic[Int]):
    tasks: Int
    elements: Int
    slots: Int


def add_slots(k: Builder, frame: Frame, dtypes: tuple[DType, DType], args: SlotArguments[Value]) -> None:
    """Its operands are the slots' dense weights, one after the other, and their sum."""
    slots, result = frame.pointer(0, dtypes[0]), frame.pointer(1, dtypes[1])
    lanes = k.target.vector_bytes // slots.itemsize
    with frame.tasks(args.tasks) as task:
        start = task * ELEMENTS_PER_TASK

        def add(first: Value, count: Value | None) -> None:
            total = k.variable(0, slots.dtype, lanes)
            with k.loop(args.slots, (slots.at(start + first), args.elements * slots.itemsize)) as (_, slot):
                total.value += access.load(k, slot, lanes, count)
            access.store(k, result.at(start + first), narrow(total.value, result.dtype), count)

        access.each_vector(k, k.minimum(args.elements - start, ELEMENTS_PER_TASK), lanes, add)
