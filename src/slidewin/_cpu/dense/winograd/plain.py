"""The plain sum, for those tiles of Winograd's convolution whose margin is negative or not finite.

    y[filter, pixel] = epilogue(Σ_tap Σ_channel weight[filter, channel, tap] * x[channel, pixel + tap - before])

It overwrites what the output's transform has left there. On ordinary data it only reads the margins. A task is a
panel of filters and a run of tiles, so that the panel stays in the cache however many of those need it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Buffer, DType, ceil_div
from slidewin._cpu.dense import weights
from slidewin._cpu.dense.micro import Accumulators
from slidewin._cpu.dense.problem import WeightStrides
from slidewin._cpu.dense.tiles import digits
from slidewin._cpu.dense.weights import PanelFormat, PanelIndex, Panels
from slidewin._cpu.dense.winograd.transforms import PaddedImage, PaddedWindows, Position, TileRows, corner_of, each_row
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Target, Value, access, tree_reduce
from slidewin._cpu.loops.epilogue import Epilogue, finish
from slidewin._cpu.loops.moves import style_of
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import TAPS

MARGINS, X, PANELS, Y = range(4)
"""These are a launch's operands. Those of the epilogue follow y."""

_PIXELS, _MOST_COLUMNS = 4, 2
"""The 8 sums of this register tile hide a multiply-add's latency, and fit every target."""


class PlainSchedule(NamedTuple):
    size: int
    """A tile of y is so many pixels high and wide."""
    dtype: DType
    lanes: int
    columns: int
    """A panel is so many vectors wide."""
    epilogue: Epilogue


class PlainArguments(NamedTuple, Generic[Int]):
    parts: Int
    """The piece is cut into so many runs of tiles."""
    piece: TileRows[Int]
    panels: Panels[Int]
    source: PaddedImage[Int]
    strides: tuple[tuple[Int, ...], ...]
    """They are the strides of y, and of each operand of the epilogue."""


def sum_plainly(k: Builder, frame: Frame, schedule: PlainSchedule, args: PlainArguments[Value]) -> None:
    """Its scratch holds a pixel of zeros."""
    panels = args.panels
    access.zero(k, frame.scratch.of(schedule.dtype), panels.channels)
    with frame.tasks() as task:
        part, group, number = digits(task, [args.parts, panels.groups, panels.per_group])
        panel = _PanelSum(k, frame, schedule, args, group, number)
        margins = frame.pointer(MARGINS, schedule.dtype).at(panel.first_filter)
        with each_row(k, margins, args.piece, part, args.parts) as (tile, row), k.when(panel.needs_plain_sum(row)):
            panel.sum_tile(corner_of(args.piece, tile, schedule.size))


class _PanelSum:
    """Sums a few vectors of neighbouring filters, all of one group."""

    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: PlainSchedule,
        args: PlainArguments[Value],
        group: Value,
        number: Value,
    ) -> None:
        self._k, self._frame, self._schedule, self._args = k, frame, schedule, args
        self._group, self._number, panels = group, number, args.panels
        self.first_filter = group * panels.filters + number * panels.width
        self._filters = k.minimum(panels.width, panels.filters - number * panels.width)

    def needs_plain_sum(self, margins: Pointer) -> Value:
        k, lanes, are_safe = self._k, self._schedule.lanes, []
        for first in range(0, self._schedule.columns * lanes, lanes):
            margin = access.load(k, margins.at(first), lanes, k.clamp(self._filters - first, 0, lanes))
            are_safe.append((margin >= 0) & (margin < math.inf))
        return k.any(~tree_reduce(Value.__and__, are_safe))

    def sum_tile(self, corner: Position) -> None:
        """An output past the edge of y is replaced by the last one, which does no harm."""
        k, size, (height, width) = self._k, self._schedule.size, self._args.piece.lengths
        last_row, last_column = height - corner.top - 1, width - corner.left - 1
        with k.loop(k.minimum(last_row + 1, size), step=_PIXELS // size) as (row,):
            pixels = [
                corner.moved(k.minimum(last_row, row + number // size), k.minimum(last_column, number % size))
                for number in range(_PIXELS)
            ]
            self._finish(pixels, self._sum(pixels))

    def _sum(self, pixels: Sequence[Position]) -> list[Pointer]:
        """Returns where each pixel's sums lie. Each tap is summed apart, so that errors stay small in a deep sum."""
        k, frame, panels, (_, dtype, lanes, columns, _) = self._k, self._frame, self._args.panels, self._schedule
        x, zeros = frame.pointer(X, dtype).at(self._group * panels.channels), frame.scratch.of(dtype)
        windows = [PaddedWindows(k, x, self._args.source, pixel, zeros) for pixel in pixels]
        totals = [k.spill([k.value(0, dtype, lanes)] * columns) for _ in pixels]
        with k.loop(TAPS) as (down,), k.loop(TAPS) as (across,):
            index = PanelIndex(self._group, self._number, (down, across), chunk=k.value(0))
            panel = frame.pointer(PANELS, dtype) + index.number(panels) * panels.nbytes
            rows = [window.at(down, across) for window in windows]
            sums = Accumulators(k, len(pixels), columns, dtype, lanes)
            with k.loop(panels.channels, (panel, columns * lanes * panel.itemsize)) as (channel, place):
                vectors = [k.load(place.at(column * lanes), lanes) for column in range(columns)]
                sums.step((row[channel] for row in rows), vectors)
            sums.add_from(totals)
            sums.store(totals)
        return totals

    def _finish(self, pixels: Sequence[Position], totals: Sequence[Pointer]) -> None:
        k, lanes, epilogue, all_strides = self._k, self._schedule.lanes, self._schedule.epilogue, self._args.strides
        with k.loop(self._filters, step=lanes) as (first,):
            places = []
            for operand, (output, strides) in enumerate(zip(epilogue.outputs, all_strides, strict=True), Y):
                start = self._frame.pointer(operand, output.dtype) + (self.first_filter + first) * strides[1]
                distinct = pixels if output.moves_with_pixels else pixels[:1]
                places.append([pixel.place_in(start, strides) for pixel in distinct])
            values, count = [k.load(total.at(first), lanes) for total in totals], self._filters - first
            finish(k, epilogue, values, places, [strides[1] for strides in all_strides], k.minimum(count, lanes))


def plain_panels(op: Conv, weight: Buffer, lanes: int) -> Panels[int]:
    """Each tap is a phase, and so has a panel of its own, whose channels follow each other as those of x do."""
    by_filter, by_channel, *by_tap = weight.strides
    width = min(_MOST_COLUMNS, ceil_div(op.filters, lanes)) * lanes
    pitch = width * ITEMSIZE[op.dtype]
    return Panels(
        WeightStrides(op.filters * by_filter, by_filter, by_channel, taps=(), phases=tuple(by_tap)),
        taps=(),
        phases=(TAPS, TAPS),
        groups=op.groups,
        filters=op.filters,
        width=width,
        per_group=ceil_div(op.filters, width),
        channels=op.channels,
        chunk=op.channels,
        chunks=1,
        pitch=pitch,
        nbytes=op.channels * pitch,
    )


def plan_packing(target: Target, dtype: DType, lanes: int, panels: Panels[int]) -> tuple[KernelPlan, int]:
    """Returns the kernel that packs these panels, and the bytes that it writes."""
    style = style_of(ITEMSIZE[dtype], panels.strides.filter, panels.strides.channel, panels.channels, lanes)
    return weights.plan_packing(target, PanelFormat(dtype, dtype, lanes, style, by_taps=False), panels)
