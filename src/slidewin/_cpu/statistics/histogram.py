"""The kernel for boxes on 8-bit images, whose cost does not grow with the box.

Each column of the tile keeps, for each of the 256 levels, how many of the window's rows are at or below it there. The
window adds up its columns, one in and one out at each pixel (Perreault and Hébert 2007, "Median filtering in constant
time"). As the counts are cumulative, the key of rank r is the number of levels whose count is at most r. So no branch
depends on the data.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Pointer, Table, Target, Value
from slidewin._cpu.jit.values import BITS, is_signed
from slidewin._cpu.statistics.keys import Found, KeyBuffers, Selection, Wanted, bytes_per_input
from slidewin._cpu.statistics.tile_search import Costs
from slidewin._cpu.statistics.tiles import Staging, TileArguments, TilePlan, TileSchedule, each_staged_tile

_LEVELS = 256
_MOST_ROWS, _MOST_TAPS = 2**8 - 1, 2**15 - 1
"""A column counts in bytes, and the window in signed 16-bit lanes."""
_CYCLES_PER_INPUT, _CYCLES_PER_OUTPUT = 3.5, 7
"""These are for each vector of a column."""
_CACHED_BYTES = 128 << 10


class HistogramArguments(NamedTuple, Generic[Int, Float, Table]):
    tiles: TileArguments[Int, Table]
    wanted: Wanted[Int, Float]
    buffers: KeyBuffers[Int]
    columns: Int
    """The columns' counts lie at this offset in scratch."""
    height: Int
    width: Int


class _WindowCounts:
    """Two neighbouring levels share a 16-bit lane, which saves widening them. The upper one is also counted apart."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self._both, self._upper = (k.variable(0, "uint16", _LEVELS // 2) for _ in range(2))

    def add(self, column: Value) -> None:
        pairs = column.bits_as("uint16")
        self._both.value, self._upper.value = self._both.value + pairs, self._upper.value + (pairs >> 8)

    def remove(self, column: Value) -> None:
        pairs = column.bits_as("uint16")
        self._both.value, self._upper.value = self._both.value - pairs, self._upper.value - (pairs >> 8)

    def level_of(self, rank: Value) -> Value:
        k, upper = self._k, self._upper.value
        counts = self._both.value - (upper << 8), upper
        below = [k.intrinsic("ctpop", (each.to("int16") <= rank).bits_as("int128")).to("uint8") for each in counts]
        return below[0] + below[1]


def rank_by_histogram(
    k: Builder, frame: Frame, schedule: tuple[TileSchedule, Selection], args: HistogramArguments[Value, Value, Pointer]
) -> None:
    tiles, selection = schedule
    found, columns, dtype = (
        Found(frame, selection, args.wanted, args.buffers),
        frame.scratch + args.columns,
        selection.keys.compute,
    )
    lowest = -128 if is_signed(dtype) else 0
    levels = k.constants(range(lowest, lowest + _LEVELS), dtype)

    def counts_of(key: Value) -> Value:
        return (levels >= key).to("uint8")

    with each_staged_tile(k, frame, tiles, args.tiles) as tile:
        (*_, pitch, pixel), width, rank = (
            [each.held() for each in tile.pitches],
            args.width.held(),
            args.wanted.rank.held(),
        )
        planes, staged_width = tile.levels(range(len(tile.sizes) - 2)), tile.sizes[-1] + width - 1
        with k.nest([k.value(0)], *planes, (tile.channels, [1])) as (_, (corner,)):
            # The first row counts twice here, so that each row of outputs can begin by taking one out.
            with k.loop(staged_width, (columns, _LEVELS), (corner, pixel)) as (_, column, top):
                counts = k.variable(counts_of(tile.staged[top]))
                with k.loop(args.height - 1, (top, pitch)) as (_, place):
                    counts.value += counts_of(tile.staged[place])
                k.store(column, counts.value)
            with k.loop(tile.sizes[-2], (corner, pitch)) as (row, start):
                leaving = tile.staged.at(k.select(row > 0, start - pitch, start))
                entering, window = tile.staged.at(start + (args.height - 1) * pitch), _WindowCounts(k)

                def move_down(column: Pointer, offset: Value) -> Value:
                    counts = k.load(column, _LEVELS) + counts_of(entering[offset]) - counts_of(leaving[offset])
                    k.store(column, counts)
                    return counts

                with k.loop(width - 1, (columns, _LEVELS), (k.value(0), pixel)) as (_, column, offset):
                    window.add(move_down(column, offset))
                with k.loop(tile.sizes[-1], (columns, _LEVELS), (k.value(0), pixel)) as (_, column, offset):
                    window.add(move_down(column + (width - 1) * _LEVELS, offset + (width - 1) * pixel))
                    ranks = [rank, rank + 1][: 1 + selection.interpolates]
                    found.store(start + offset, *[window.level_of(each).to(dtype) + lowest for each in ranks])
                    window.remove(k.load(column, _LEVELS))
        found.write(tile)


def plan_histogram(
    target: Target, staging: Staging, selection: Selection, wanted: Wanted[int, float]
) -> KernelPlan | None:
    """Returns None unless the window is a box of neighbouring pixels in two dimensions, which slides by one."""
    *outer, rows, pixels = [each.axis for each in staging.geometry.dimensions]
    is_plain = all([axis.stride == axis.dilation == 1 for axis in (rows, pixels)]) and not selection.is_counted
    is_box = wanted.taps == rows.size * pixels.size and all([axis.size == 1 for axis in outer])
    fits = BITS[selection.keys.compute] == 8 and rows.size <= _MOST_ROWS and wanted.taps <= _MOST_TAPS
    if not (is_plain and is_box and fits):
        return None
    vectors = _LEVELS // target.vector_bytes
    per_input, per_output = vectors * _CYCLES_PER_INPUT, vectors * _CYCLES_PER_OUTPUT
    costs = Costs(per_input, per_output, bytes_per_input(selection), _CACHED_BYTES, bytes_per_column=_LEVELS)
    plan = TilePlan(target, staging, costs)
    buffers, columns = KeyBuffers.reserved(plan, selection), plan.reserve(plan.slots[-1] * _LEVELS)
    arguments = HistogramArguments(plan.arguments(), wanted, buffers, columns, rows.size, pixels.size)
    return plan.kernel(rank_by_histogram, (plan.schedule(), selection), arguments)
