"""The kernel for boxes on 8-bit images, whose cost does not grow with the box.

Each column of the tile keeps, for each of the 256 levels, how many of the window's rows are at or below it there. The
window adds up its columns, one in and one out at each pixel (Perreault and Hébert 2007, "Median filtering in constant
time"). As the counts are cumulative, the key of rank r is the number of levels whose count is at most r. That is a sum
over the levels, so they are taken in groups whose counts fit the registers, and only as far as a tile's keys reach.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Pointer, Table, Target, Value
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.statistics.keys import Found, KeyBuffers, Selection, Wanted, bytes_per_input
from slidewin._cpu.statistics.tile_search import Costs
from slidewin._cpu.statistics.tiles import StagedTile, TileArguments, TilePlan, TileSchedule, TileWork, each_staged_tile

_LEVELS = 256
_MOST_GROUP, _MOST_GROUP_VECTORS = 128, 4
_MOST_ROWS, _MOST_TAPS = 2**8 - 1, 2**16 - 1
"""A column counts in bytes, and the window in 16-bit lanes."""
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
    """Two neighbouring levels share a 16-bit lane, which saves widening them. The upper one is also counted apart.

    The counts start at the lowest int16, so that the cheaper signed comparison serves.
    """

    def __init__(self, k: Builder, levels: int) -> None:
        self._k = k
        self._both, self._upper = (k.variable(2**15, "uint16", levels // 2) for _ in range(2))

    def add(self, column: Value) -> None:
        pairs = column.bits_as("uint16")
        self._both.value, self._upper.value = self._both.value + pairs, self._upper.value + (pairs >> 8)

    def remove(self, column: Value) -> None:
        pairs = column.bits_as("uint16")
        self._both.value, self._upper.value = self._both.value - pairs, self._upper.value - (pairs >> 8)

    def levels_up_to(self, rank: Value) -> Value:
        """Returns the number of levels whose count is at most the rank."""
        k, upper = self._k, self._upper.value
        counts = k.shuffle([self._both.value - (upper << 8), upper], range(2 * upper.lanes)).to("int16")
        are_above = counts > rank - 2**15
        return counts.lanes - k.intrinsic("ctpop", are_above.bits_as("int128" if counts.lanes > 64 else "int64"))


def rank_by_histogram(
    k: Builder, frame: Frame, schedule: tuple[TileSchedule, Selection], args: HistogramArguments[Value, Value, Pointer]
) -> None:
    tiles, selection = schedule
    found, group = Found(frame, selection, args.wanted, args.buffers), _group_for(k.target)
    with each_staged_tile(k, frame, tiles, args.tiles) as tile:
        lowest, highest = _range_of_keys(k, tile, args.tiles, tiles.lanes)
        # Keys become signed distances from the lowest, which lies at -128. Each output starts as the lowest.
        outermost = args.tiles.staging.staged[0]
        with k.loop(outermost.slots * outermost.pitch, step=tiles.lanes) as (offset,):
            k.store(tile.staged.at(offset), k.load(tile.staged.at(offset), tiles.lanes) - (lowest + _LEVELS // 2))
            found.store(offset, *[k.value(lowest, lowest.dtype, tiles.lanes)] * (1 + selection.interpolates))
        with k.loop((highest - lowest).to("uint8").to("int64"), step=group) as (first,):
            levels = k.iota(group, "int8") + (first - _LEVELS // 2)
            with k.nest([k.value(0)], *tile.levels(range(len(tile.sizes) - 2)), (tile.channels, [1])) as (_, (corner,)):
                _count_levels(
                    k, args, tile, found, frame.scratch + args.columns, levels, corner, selection.interpolates
                )
        found.write(tile)


def _range_of_keys(
    k: Builder, tile: StagedTile, args: TileArguments[Value, Pointer], lanes: int
) -> tuple[Value, Value]:
    """A row that is shorter than a vector also brings in what follows it, which can only widen the range."""
    *outer, row = args.staging.staged
    lowest, highest = (k.variable(k.load(tile.staged, lanes)) for _ in range(2))
    length = row.slots * row.pitch
    with k.nest([tile.staged], *[(each.slots, [each.pitch]) for each in outer]) as (_, (start,)):
        with k.loop(length, step=lanes) as (first,):
            keys = k.load(start.at(k.maximum(k.minimum(first, length - lanes), 0)), lanes)
            lowest.value, highest.value = k.minimum(lowest.value, keys), k.maximum(highest.value, keys)
    (low,) = k.reduce_each(lambda a, b: (k.minimum(a[0], b[0]),), [(lowest.value,)])
    (high,) = k.reduce_each(lambda a, b: (k.maximum(a[0], b[0]),), [(highest.value,)])
    return low, high


def _count_levels(
    k: Builder,
    args: HistogramArguments[Value, Value, Pointer],
    tile: StagedTile,
    found: Found,
    columns: Pointer,
    levels: Value,
    corner: Value,
    interpolates: bool,
) -> None:
    """Raises each output of one plane by the number of these levels that lie below its key."""
    (*_, pitch, pixel), width = [each.held() for each in tile.pitches], args.width.held()
    keys, group, ranks = tile.staged.of("int8"), levels.lanes, [args.wanted.rank + up for up in range(1 + interpolates)]

    def is_above(key: Value) -> Value:
        return (levels < key).to("uint8")

    # The first row counts twice here, so that each row of outputs can begin by taking one out.
    with k.loop(tile.sizes[-1] + width - 1, (columns, group), (corner, pixel)) as (_, column, top):
        counts = k.variable(args.height.to("uint8") - is_above(keys[top]))
        with k.loop(args.height - 1, (top, pitch)) as (_, place):
            counts.value -= is_above(keys[place])
        k.store(column, counts.value)
    with k.loop(tile.sizes[-2], (corner, pitch)) as (row, start):
        leaving, entering = keys.at(k.select(row > 0, start - pitch, start)), keys.at(start + (args.height - 1) * pitch)
        window = _WindowCounts(k, group)

        def move_down(column: Pointer, offset: Value) -> Value:
            counts = k.load(column, group) - is_above(entering[offset]) + is_above(leaving[offset])
            k.store(column, counts)
            return counts

        with k.loop(width - 1, (columns, group), (k.value(0), pixel)) as (_, column, offset):
            window.add(move_down(column, offset))
        with k.loop(tile.sizes[-1], (columns, group), (k.value(0), pixel)) as (_, column, offset):
            window.add(move_down(column + (width - 1) * group, offset + (width - 1) * pixel))
            found.raise_by(start + offset, *map(window.levels_up_to, ranks))
            window.remove(k.load(column, group))


def _group_for(target: Target) -> int:
    return min(_MOST_GROUP, _MOST_GROUP_VECTORS * target.vector_bytes)


def plan_histogram(
    target: Target, work: TileWork, selection: Selection, wanted: Wanted[int, float]
) -> KernelPlan | None:
    """Returns None unless the window is a box of neighbouring pixels in two dimensions, which slides by one."""
    *outer, rows, pixels = [each.axis for each in work.geometry.dimensions]
    is_plain = all([axis.stride == axis.dilation == 1 for axis in (rows, pixels)]) and not selection.is_counted
    is_box = wanted.taps == rows.size * pixels.size and all([axis.size == 1 for axis in outer])
    fits = BITS[selection.keys.compute] == 8 and rows.size <= _MOST_ROWS and wanted.taps <= _MOST_TAPS
    if not (is_plain and is_box and fits):
        return None
    vectors = _LEVELS // target.vector_bytes
    per_input, per_output = vectors * _CYCLES_PER_INPUT, vectors * _CYCLES_PER_OUTPUT
    costs = Costs(per_input, per_output, bytes_per_input(selection), _CACHED_BYTES, bytes_per_column=_group_for(target))
    plan = TilePlan(target, work, costs)
    buffers, columns = KeyBuffers.reserved(plan, selection), plan.reserve(plan.slots[-1] * _group_for(target))
    arguments = HistogramArguments(plan.arguments(), wanted, buffers, columns, rows.size, pixels.size)
    return plan.kernel(rank_by_histogram, (plan.schedule(), selection), arguments)
