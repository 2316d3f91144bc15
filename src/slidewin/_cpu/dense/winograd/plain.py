"""The plain sum, for those tiles of Winograd's convolution whose margin is negative or not finite.

    y[filter, pixel] = epilogue(Σ_tap Σ_channel weight[filter, channel, tap] * x[channel, pixel + tap - before])

It overwrites what the output's transform has left there. On ordinary data it only reads the margins. A task is a
panel of filters and a run of tiles. It packs the panel when the first of those needs it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Shape, ceil_div
from slidewin._cpu.dense import weights
from slidewin._cpu.dense.micro import Accumulators
from slidewin._cpu.dense.problem import Correlation
from slidewin._cpu.dense.tiles import digits
from slidewin._cpu.dense.weights import PanelFormat, PanelIndex, Panels
from slidewin._cpu.dense.winograd.tiles import TRANSFORM_COST
from slidewin._cpu.dense.winograd.transforms import (
    PaddedImage,
    PaddedWindows,
    Position,
    TileRows,
    TransformSchedule,
    corner_of,
    each_row,
)
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Target, Value, access, tree_reduce
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.epilogue import Epilogue, finish
from slidewin._ops.winograd import TAPS

MARGINS, X, WEIGHT, Y = range(4)
"""These are a launch's operands. Those of the epilogue follow y."""

_PIXELS, _MOST_COLUMNS = 4, 2
"""The 8 sums of this register tile hide a multiply-add's latency, and fit every target."""
_PIXELS_PER_TASK = 256
"""So many pixels share the packing of a panel, if all are summed plainly."""


class PlainSchedule(NamedTuple):
    size: int
    """A tile of y is so many pixels high and wide."""
    packing: PanelFormat
    flipped: bool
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
    """Its scratch holds a panel, and then a pixel of zeros."""
    panels, packing = args.panels, schedule.packing
    packed = frame.scratch.of(packing.operands)
    access.zero(k, packed + panels.nbytes, panels.channels)
    with frame.tasks() as task:
        part, group, number = digits(task, [args.parts, panels.groups, panels.per_group])
        panel, is_packed = _PanelSum(k, frame, schedule, args, group, number), k.variable(0)
        margins = frame.pointer(MARGINS, packing.operands).at(panel.first_filter)
        with each_row(k, margins, args.piece, part, args.parts) as (tile, row), k.when(panel.needs_plain_sum(row)):
            with k.when(is_packed.value.equals(0)):
                index, is_packed.value = PanelIndex.without_phases(group, number, k.value(0)), 1
                weights.pack(k, packing, panels, index, frame.pointer(WEIGHT, packing.dtype), packed)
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
        self._group, panels = group, args.panels
        self.first_filter = group * panels.filters + number * panels.width
        self._filters = k.minimum(panels.width, panels.filters - number * panels.width)

    def needs_plain_sum(self, margins: Pointer) -> Value:
        k, lanes, are_safe = self._k, self._schedule.packing.lanes, []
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
        k, frame, panels, (_, packing, flipped, columns, _) = self._k, self._frame, self._args.panels, self._schedule
        dtype, lanes = packing.operands, packing.lanes
        x = frame.pointer(X, packing.dtype).at(self._group * panels.channels)
        zeros = frame.scratch.of(packing.dtype) + panels.nbytes
        windows = [PaddedWindows(k, x, self._args.source, pixel, zeros) for pixel in pixels]
        totals = [k.spill([k.value(0, dtype, lanes)] * columns) for _ in pixels]
        with k.loop(TAPS) as (down,), k.loop(TAPS) as (across,):
            tap = TAPS * TAPS - 1 - (down * TAPS + across) if flipped else down * TAPS + across
            panel = frame.scratch.of(dtype) + tap * panels.pitch
            rows = [window.at(down, across) for window in windows]
            sums = Accumulators(k, len(pixels), columns, dtype, lanes)
            with k.loop(panels.channels, (panel, TAPS * TAPS * columns * lanes * panel.itemsize)) as (channel, place):
                vectors = [k.load(place.at(column * lanes), lanes) for column in range(columns)]
                sums.step((widen(row[channel], dtype) for row in rows), vectors)
            sums.add_from(totals)
            sums.store(totals)
        return totals

    def _finish(self, pixels: Sequence[Position], totals: Sequence[Pointer]) -> None:
        k, lanes, epilogue, all_strides = (
            self._k,
            self._schedule.packing.lanes,
            self._schedule.epilogue,
            self._args.strides,
        )
        with k.loop(self._filters, step=lanes) as (first,):
            places = []
            for operand, (output, strides) in enumerate(zip(epilogue.outputs, all_strides, strict=True), Y):
                start = self._frame.pointer(operand, output.dtype) + (self.first_filter + first) * strides[1]
                distinct = pixels if output.moves_with_pixels else pixels[:1]
                places.append([pixel.place_in(start, strides) for pixel in distinct])
            values, count = [k.load(total.at(first), lanes) for total in totals], self._filters - first
            finish(k, epilogue, values, places, [strides[1] for strides in all_strides], k.minimum(count, lanes))


def plan_plain_sum(
    target: Target,
    problem: Correlation,
    transform: TransformSchedule,
    piece: TileRows[int],
    source: PaddedImage[int],
    strides: tuple[Shape, ...],
) -> KernelPlan:
    """Its cost is that of reading the margins, which is all that it usually does."""
    assert transform.epilogue is not None
    columns = min(_MOST_COLUMNS, ceil_div(problem.filters, problem.lanes))
    panels = weights.panels_of(problem, columns * problem.lanes, problem.channels)
    packing = weights.packing_of(problem, weights.closest_run(problem))
    parts = ceil_div(piece.tiles * transform.size**2, _PIXELS_PER_TASK)
    schedule = PlainSchedule(transform.size, packing, problem.flipped, columns, transform.epilogue)
    arguments = PlainArguments(parts, piece, panels, source, strides)
    scratch, count = panels.nbytes + problem.channels * ITEMSIZE[problem.compute], panels.groups * panels.per_group
    return KernelPlan(
        target, sum_plainly, schedule, arguments, scratch, parts * count, piece.tiles * count * columns * TRANSFORM_COST
    )
