"""Reading the taps where they lie, for vectors of channels, which are never cut by a border.

Along D and W, a block's tap bounds are settled before its loops. Along H, the few rows of a block that
could lie in padding are pointed at one vector of `fill` when they do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from slidewin._cpu.grid import COLUMNS, DEPTH, ROWS, Place
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.values import Pointer, Value
from slidewin._cpu.stencil.schedule import Arguments, Borders, Schedule
from slidewin._cpu.stencil.staging import WINDOW_DIMS

if TYPE_CHECKING:
    from slidewin._cpu.stencil.blocks import Block


class InPlace:
    """A source with the methods of `Stage`, that copies nothing. `fill` is a stored element."""

    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: Schedule,
        args: Arguments,
        fill: Value,
        convert: Callable[[Value], Value],
    ) -> None:
        assert schedule.borders is not None
        self.k, self.schedule, self.args, self.convert = k, schedule, args, convert
        self.borders: Borders = schedule.borders
        self.array = schedule.feeds[0].array
        self.source = frame.pointer(self.array, schedule.feeds[0].dtype)
        self.filler = frame.scratch.of(self.source.dtype)
        k.store(self.filler, k.value(fill, fill.dtype, schedule.lanes))

    def load(self, tile: Place) -> None:
        pass

    def start(self, tile: Place) -> Pointer:
        """Where tap 0 of the tile's first output would lie."""
        place = self.source + tile.offset(self.array)
        for dim, reach in zip(WINDOW_DIMS, self.args.reaches, strict=True):
            place += (tile.indices[dim] * reach.advance - reach.lead) * self.args.dims[dim].strides[self.array]
        return place

    @contextmanager
    def entries(self, block: Block, kind: int) -> Iterator[tuple[Value, Iterator[Pointer]]]:
        k, borders, band = self.k, self.borders, self.schedule.bands[kind]
        d, h, w = block.position(0)
        rows, reach = list(band.uses(self.schedule.height)), self.args.reaches[1]
        top = h * band.down - reach.lead
        is_real = {
            row: (top + row).to("uint64") < reach.length
            for row in rows
            if row < borders.above or row > rows[-1] - borders.below
        }
        starts, levels = [block.staged, k.value(0)], []
        for dim, position, axis in ((DEPTH, d, borders.depth), (COLUMNS, w, borders.columns)):
            if axis is not None:
                reach, entries = self.args.reaches[dim - DEPTH], self.args.tap_counts[dim - DEPTH]
                first_place, up = position * axis.down - reach.lead, axis.dilation - 1
                first = (k.maximum(-first_place, 0) + up) // axis.dilation
                end = k.minimum((k.maximum(reach.length - first_place, 0) + up) // axis.dilation, entries)
                steps = (self.args.dims[dim].strides[self.array] * axis.dilation, self.args.entry_steps[dim - DEPTH])
                starts = [start + first * step for start, step in zip(starts, steps, strict=True)]
                levels.append((end - first, steps))
        with k.nest(starts, *levels) as (_, (place, entry)):
            places = block.prefetcher.between(
                k.ladder(place, self.args.dims[ROWS].strides[self.array], rows), len(rows)
            )
            yield (
                entry,
                (
                    Pointer(k.select(is_real[row], place.address, self.filler.address), place.dtype)
                    if row in is_real
                    else place
                    for row, place in zip(rows, places, strict=True)
                ),
            )

    def read(self, block: Block, place: Pointer) -> Value:
        return self.convert(access.load(self.k, place, self.schedule.lanes, block.shared_count()))
