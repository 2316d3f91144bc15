"""Reading the taps where they lie, for vectors of channels, which are never cut by a border.

Along D and W, a block's tap bounds are settled before its loops. Along H, the few rows of a block that
could lie in padding are pointed at one vector of `fill` when they do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slidewin._cpu.jit import LINE, Builder, Frame, Pointer, Value, access
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, ROWS, Place, Tile
from slidewin._cpu.window.stencil.blocks import OutputBlock, TapRow
from slidewin._cpu.window.stencil.schedule import WINDOW_DIMS, AxisSteps, Borders, StencilArguments, StencilSchedule


class InPlace:
    """A `TapSource` that copies nothing. `fill` is a stored element."""

    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: StencilSchedule,
        args: StencilArguments[Value, Pointer],
        number: int,
        fill: Value,
        convert: Callable[[Value], Value],
    ) -> None:
        assert schedule.borders is not None
        self.k, self.schedule, self.args, self.convert = k, schedule, args, convert
        self.borders: Borders = schedule.borders
        self.array = schedule.inputs[0].array
        self._first, self._own = (
            frame.pointer(each.array, each.dtype) for each in (schedule.inputs[0], schedule.inputs[number])
        )
        self._filler = frame.scratch.of(self._own.dtype) + number * LINE
        self._is_first = number == 0
        k.store(self._filler, k.value(fill, fill.dtype, schedule.lanes))

    def load(self, tile: Tile) -> None:
        pass

    def start(self, tile: Place) -> Pointer:
        """Returns where tap 0 of the tile's first output would lie. `entries` sees to a stride that runs backwards."""
        place = self._first + tile.offset(self.array)
        axes = self.borders.depth, None, self.borders.columns
        for dim, reach, axis in zip(WINDOW_DIMS, self.args.reaches, axes, strict=True):
            if axis is None or axis.upsampling == 1:
                place += (tile.indices[dim] * reach.advance - reach.lead) * self.args.dims[dim].strides[self.array]
        return place

    @contextmanager
    def entries(self, block: OutputBlock, kind: int) -> Iterator[tuple[Value, Iterator[TapRow]]]:
        k, borders, band = self.k, self.borders, self.schedule.bands[kind]
        d, h, w = block.position(0)
        rows, reach = list(band.uses(self.schedule.height)), self.args.reaches[1]
        entries, rows_per_band = self.args.entries[kind], self.schedule.bands[0].size * band.dilation
        row_stride = self.args.dims[ROWS].strides[self.array]
        top = h // band.upsampling * band.stride - reach.lead
        place, entry = block.staged, k.value(0)
        bands: list[Level] = []
        taps: list[Level] = []
        if borders.has_bands:
            top, place = top + entries.first_row, place + entries.first_row * row_stride
            bands.append((entries.bands, (row_stride * rows_per_band, entries.steps[1], rows_per_band)))
        for dim, position, axis in ((DEPTH, d, borders.depth), (COLUMNS, w, borders.columns)):
            if axis is not None:
                first, distance, count = self._real_taps(dim - DEPTH, position, axis)
                pitch, step = self.args.dims[dim].strides[self.array], entries.steps[dim - DEPTH]
                place, entry = place + distance * pitch, entry + first * step
                taps.append((count, (pitch * axis.dilation, step * axis.upsampling)))
        with k.nest([place, entry, top], *bands) as (_, (place, entry, top)):
            is_real = [
                (top + row).to("uint64") < reach.length
                if row < borders.above or row > rows[-1] - borders.below
                else None
                for row in rows
            ]
            with k.nest([place, entry], *taps) as (_, (place, entry)):
                places = k.ladder(place, row_stride, rows)
                yield entry, map(TapRow, block.prefetcher.between(places, len(rows)), is_real)

    def _real_taps(self, number: int, position: Value, axis: AxisSteps) -> tuple[Value, Value, Value]:
        """Returns the first tap that meets an element, how far that element is from `start`, and how many taps do."""
        k, reach, taps = self.k, self.args.reaches[number], self.args.tap_counts[number]
        if axis.upsampling > 1:
            element = k.maximum((position + (axis.shift + axis.upsampling - 1)) // axis.upsampling - reach.lead, 0)
            first = (element + reach.lead) * axis.upsampling - position - axis.shift
            count = k.minimum((taps - first + (axis.upsampling - 1)) // axis.upsampling, reach.length - element)
            return first, element, count
        element, rounding = position * axis.stride - reach.lead, axis.dilation - 1
        first = (k.maximum(-element, 0) + rounding) // axis.dilation
        end = k.minimum((k.maximum(reach.length - element, 0) + rounding) // axis.dilation, taps)
        return first, first * axis.dilation, end - first

    def read(self, block: OutputBlock, row: TapRow) -> Value:
        k, place = self.k, row.place
        if not self._is_first:
            narrowing = (self._first.itemsize // self._own.itemsize).bit_length() - 1
            place = self._own + ((place.address - self._first.address) >> narrowing)
        if row.is_real is not None:
            place = Pointer(k.select(row.is_real, place.address, self._filler.address), place.dtype)
        return self.convert(access.load(k, place, self.schedule.lanes, block.shared_count()))
