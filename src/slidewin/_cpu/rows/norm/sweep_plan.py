"""Planning a sweep: which way its lanes run, how many rows go together, and where it is cut into parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core import ITEMSIZE, DType, Loop, ceil_div, round_up
from slidewin._core.loops import merged
from slidewin._cpu.jit import LINE, Target, access
from slidewin._cpu.loops.grid import Dim
from slidewin._cpu.rows.norm.sweep import ROWS, RUN, SEGMENT, SweepArguments, SweepSchedule, lanes_of
from slidewin._cpu.rows.norm.tables import table_lanes

LONGEST_ROW = 1024
"""Elements, so that their tables stay in the first-level cache."""

_HEIGHT = 8
_HEIGHT_FOR_MOMENTS = 32
_ALIASING_PITCH = 2048
"""Rows that lie a multiple of this apart compete for the same sets of the first-level cache."""
_PREFETCH_BYTES = 2048


class SweepLoops(NamedTuple):
    """The axes of a sweep, before it is cut into parts."""

    channel: Loop
    others: list[Loop]
    """The outer ones, the rows and the run."""
    plane: Loop | None
    """Along rows: what lies between one channel and the next."""


def arrange(channel: Loop, positions: Sequence[Loop], leader: int, lanes: int) -> SweepLoops:
    """Lanes follow the axis that is innermost in the array `leader`."""

    def nearness(loop: Loop) -> float:
        return -abs(loop.strides[leader]) or -math.inf

    unit = Loop(1, (0,) * len(channel.strides))
    loops = merged(sorted(positions, key=nearness))
    plane = None
    if not loops or (channel.extent > 1 and nearness(channel) > nearness(loops[-1])):
        plane = Loop(1, channel.strides)
    elif channel.extent > 1 and len(merged([channel, loops[-1]])) == 1:
        size, rows = loops[-1].extent, math.prod([loop.extent for loop in loops[:-1]])
        has_many_tails = size % lanes != 0 and size < min(4 * lanes, rows)
        if size < lanes or has_many_tails:
            plane = loops.pop()
    if plane is not None:
        loops.append(unit)
    return SweepLoops(channel, [unit] * (3 - len(loops)) + loops, plane)


class SweepWork(NamedTuple):
    loops: SweepLoops
    channels: int
    """In a block."""
    prefetched: tuple[int, ...]
    sums_moments: bool = False
    """That reads one array and does little with it, so the end of each segment weighs more."""
    has_activation: bool = False
    streamed: int | None = None
    """An array that is written once, and is too large for any cache."""


class SweepPlan(NamedTuple):
    schedule: SweepSchedule
    arguments: SweepArguments[int]
    entries: int
    """In its longest table."""


def plan_sweep(target: Target, dtype: DType, work: SweepWork, parts: int) -> SweepPlan:
    """In about so many parts."""
    loops, lanes = work.loops, lanes_of(target, dtype)
    along_rows, is_half_a_line = loops.plane is not None, target.vector_bytes == lanes * ITEMSIZE[dtype] == LINE // 2
    if along_rows and work.streamed is not None and is_half_a_line:
        lanes *= 2  # only a whole line can be written past the caches
    rows, run, repeats = loops.others[ROWS], loops.others[RUN], 1
    if loops.plane is None:
        lane_strides, plane = run.strides, table_lanes(target)
        height = max(1, min(_HEIGHT, SEGMENT // ceil_div(run.extent, lanes)))
        ahead = [_PREFETCH_BYTES] * len(lane_strides)
    else:
        lane_strides, plane = loops.plane.strides, loops.plane.extent
        height, width = _HEIGHT_FOR_MOMENTS if work.sums_moments else _HEIGHT, work.channels * plane
        if rows.strides[0] % _ALIASING_PITCH == 0 and width * ITEMSIZE[dtype] >= _ALIASING_PITCH:
            height //= 2
        rows_touch = rows.strides == tuple([stride * width for stride in lane_strides])
        if work.channels == loops.channel.extent and rows_touch:
            filling = lanes // math.gcd(lanes, width)
            repeats = max(1, min(filling, LONGEST_ROW // width, rows.extent // _HEIGHT))
        to_next_rows = [stride * repeats * height for stride in rows.strides]
        ahead = [distance * ceil_div(_PREFETCH_BYTES, max(1, abs(distance))) for distance in to_next_rows]
    dims = _cut(loops.others, parts, [1] * (len(loops.others) - 2) + [height * repeats, SEGMENT * lanes])
    parts = math.prod([dim.tiles for dim in dims])
    arguments = SweepArguments(parts, dims, loops.channel.strides, lane_strides, tuple(ahead), height, plane, repeats)
    spacings = tuple([access.spacing_of(stride, ITEMSIZE[dtype]) for stride in lane_strides])
    streams = work.streamed is not None and spacings[work.streamed] == "unit"
    schedule = SweepSchedule(dtype, lanes, along_rows, spacings, work.prefetched, streams, _together(work))
    return SweepPlan(schedule, arguments, work.channels * plane * repeats)


def _cut(loops: Sequence[Loop], parts: int, multiples: Sequence[int]) -> tuple[Dim[int], ...]:
    """The outermost first."""
    dims = []
    for loop, multiple in zip(loops, multiples, strict=True):
        dims.append(Dim.cut(loop, round_up(ceil_div(loop.extent, parts), multiple)))
        parts = max(1, parts // dims[-1].tiles)
    return tuple(dims)


def _together(work: SweepWork) -> int:
    """Measured with AVX2 and AVX-512. Along rows, each further vector takes an address register for each array."""
    if work.sums_moments:
        return 4
    return 2 if work.has_activation or work.loops.plane is None else 1
