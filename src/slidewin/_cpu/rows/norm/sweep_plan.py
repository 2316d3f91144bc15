"""Plans a sweep: which way its lanes run, how many rows go together, and where it is cut into parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from slidewin._core import ITEMSIZE, DType, Loop, arithmetic_type, ceil_div, gcd, maximum, minimum, round_up
from slidewin._core.loops import merged
from slidewin._cpu.jit import LINE, Target, access
from slidewin._cpu.loops.grid import Dim
from slidewin._cpu.rows.norm.sweep import ROWS, RUN, SEGMENT, SweepArguments, SweepSchedule
from slidewin._cpu.rows.norm.tables import table_lanes

LONGEST_ROW = 1024
"""A row has at most this many elements, so that its tables stay in the first-level cache."""

_HEIGHT, _HEIGHT_FOR_MOMENTS = 8, 32
"""So many rows go together. Moments do little with each vector, so the end of a segment weighs more there."""
_ALIASING_PITCH = 2048
"""Rows that lie a multiple of this apart compete for the same sets of the first-level cache."""
_PREFETCH_BYTES = 2048


class SweepPlan(NamedTuple):
    schedule: SweepSchedule
    arguments: SweepArguments[int]
    entries: int
    """The sweep's longest table has this many entries."""


class SweepPlanner:
    """Lays a sweep's lanes along the axis that is innermost in the array whose number is `leader`."""

    def __init__(self, target: Target, dtype: DType, channel: Loop, positions: Sequence[Loop], leader: int) -> None:
        def nearness(loop: Loop) -> float:
            return -abs(loop.strides[leader]) or -math.inf

        self.target, self._dtype, self._channel = target, dtype, channel
        self.lanes = target.vector_bytes // ITEMSIZE[arithmetic_type(dtype)]
        self.plane: Loop | None = None
        """Along rows, this loop covers what lies between one channel and the next. Along runs there is none."""
        loops = merged(sorted(positions, key=nearness))
        if not loops or (channel.extent > 1 and nearness(channel) > nearness(loops[-1])):
            self.plane = Loop(1, channel.strides)
        elif channel.extent > 1 and len(merged([channel, loops[-1]])) == 1:
            size, rows = loops[-1].extent, math.prod([loop.extent for loop in loops[:-1]])
            has_many_tails = size % self.lanes != 0 and size < minimum(4 * self.lanes, rows)
            if size < self.lanes or has_many_tails:
                self.plane = loops.pop()
        unit = Loop(1, (0,) * len(channel.strides))
        if self.plane is not None:
            loops.append(unit)
        self._loops = [unit] * (3 - len(loops)) + loops

    def plan_moments(self, channels: int, parts: int, prefetched: tuple[int, ...]) -> SweepPlan:
        """Returns the sweep that sums x and its squares, over a block of so many channels in about so many parts."""
        return self._plan(channels, parts, prefetched, streamed=None, together=4, height=_HEIGHT_FOR_MOMENTS)

    def plan(
        self, channels: int, parts: int, prefetched: tuple[int, ...], streamed: int | None, has_activation: bool
    ) -> SweepPlan:
        """Returns any other sweep. The array whose number is `streamed` is written past the caches."""
        # Measured with AVX2 and AVX-512. Along rows, each further vector takes an address register for each array.
        together = 2 if has_activation or self.plane is None else 1
        return self._plan(channels, parts, prefetched, streamed, together, _HEIGHT)

    def _plan(
        self, channels: int, parts: int, prefetched: tuple[int, ...], streamed: int | None, together: int, height: int
    ) -> SweepPlan:
        rows, run, lanes, itemsize = self._loops[ROWS], self._loops[RUN], self.lanes, ITEMSIZE[self._dtype]
        repeats = 1
        if self.plane is None:
            plane, lane_strides = table_lanes(self.target), run.strides
            height = maximum(1, minimum(_HEIGHT, SEGMENT // ceil_div(run.extent, lanes)))
            ahead = (_PREFETCH_BYTES,) * len(lane_strides)
        else:
            plane, lane_strides = self.plane
            width = channels * plane
            if streamed is not None and self.target.vector_bytes == lanes * itemsize == LINE // 2:
                lanes *= 2  # only a whole line can be written past the caches
            if width * itemsize >= _ALIASING_PITCH and rows.strides[0] % _ALIASING_PITCH == 0:
                height //= 2
            rows_touch = rows.strides == tuple([stride * width for stride in lane_strides])
            if channels == self._channel.extent and rows_touch:
                filling = lanes // gcd(lanes, width)
                repeats = maximum(1, reduce(minimum, [filling, LONGEST_ROW // width, rows.extent // _HEIGHT]))
            steps = [stride * repeats * height for stride in rows.strides]
            ahead = tuple([step * ceil_div(_PREFETCH_BYTES, maximum(1, abs(step))) for step in steps])
        dims = _cut(self._loops, parts, [1] * (len(self._loops) - 2) + [height * repeats, SEGMENT * lanes])
        parts = math.prod([dim.tiles for dim in dims])
        arguments = SweepArguments(parts, dims, self._channel.strides, lane_strides, ahead, height, plane, repeats)
        spacings = tuple([access.spacing_of(stride, itemsize) for stride in lane_strides])
        streams = streamed is not None and spacings[streamed] == "unit"
        schedule = SweepSchedule(self._dtype, lanes, self.plane is not None, spacings, prefetched, streams, together)
        return SweepPlan(schedule, arguments, channels * plane * repeats)


def _cut(loops: Sequence[Loop], parts: int, multiples: Sequence[int]) -> tuple[Dim[int], ...]:
    """Cuts the outermost loops first, each into pieces of a whole number of its multiple."""
    dims = []
    for loop, multiple in zip(loops, multiples, strict=True):
        dims.append(Dim.cut(loop, round_up(ceil_div(loop.extent, parts), multiple)))
        parts = maximum(1, parts // dims[-1].tiles)
    return tuple(dims)
