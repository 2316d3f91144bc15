"""Variances and deviations.

Some values are summarised by one of them, the *anchor*, their count n, and the sums s and q of their distances from the
anchor and of the squares of those. Their variance is (n q - s²) / n². As the anchor is one of the values, a large mean
costs no digits, and equal values give exactly 0. Nothing that has been added is ever subtracted again, so a spike
leaves nothing behind.

Summaries merge, so the window goes one axis at a time. The tile is one flat array, in which an axis is just a pitch. A
long window first has a scan (van Herk's: the end of one stretch and the start of the next), of taps a vector apart.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from slidewin._core import ceil_div, pinned
from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Pointer, Scalar, Table, Target, Value, quotient
from slidewin._cpu.jit.numerics import rounded_once, widen
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.statistics.tile_search import Costs
from slidewin._cpu.statistics.tiles import TileArguments, TilePlan, TileSchedule, TileWork, each_staged_tile
from slidewin._ops.statistics import Statistic

# These are for a vector, as measured on Ice Lake.
_CYCLES_PER_ELEMENT, _CYCLES_PER_MERGE, _CYCLES_PER_RESULT = 4, 8, 30
_SCAN_MERGES = 4
"""A scan takes as long as so many merges."""
_CACHED_BYTES = 192 << 10


@dataclass(frozen=True)
class Values(Reducer):
    """Elements are staged in float64, where NaN marks one that is left out. A NaN that must spread is infinite."""

    skips_nan: bool

    @property
    def compute(self) -> Scalar:
        return "float64"

    @property
    def identity(self) -> float:
        return math.nan

    def map(self, element: Value, parameter: Value) -> Value:
        value = widen(element, "float64")
        return value if self.skips_nan else value.k.select(value.is_nan(), math.inf, value)


class SpreadSchedule(NamedTuple):
    tiles: TileSchedule
    scans: tuple[bool, ...]
    """Each axis says here whether it has a scan."""
    takes_root: bool


class FlatAxis(NamedTuple, Generic[Int]):
    """The first `parts * group` taps come from a scan, if there is one. The axis gives so many `outputs`."""

    pitch: Int
    size: Int
    parts: Int
    group: Int
    outputs: Int


class SpreadArguments(NamedTuple, Generic[Int, Float, Table]):
    tiles: TileArguments[Int, Table]
    axes: tuple[FlatAxis[Int], ...]
    scanned: tuple[Int, ...]
    summarised: tuple[Int, ...]
    """Both are the offsets in scratch of four buffers: the results of a scan, and those of the axis before."""
    ddof: Float
    fewest_values: Float


Source = tuple[Pointer, ...]
"""A source is the staged values, or the four buffers of some summaries."""


class _Summary:
    def __init__(self, k: Builder, lanes: int) -> None:
        self._k, self._lanes, self._parts = k, lanes, [k.variable(0, "float64", lanes) for _ in range(4)]

    @property
    def parts(self) -> list[Value]:
        return [part.value for part in self._parts]

    def take(self, source: Source, offset: Value) -> None:
        loaded = [self._k.load(buffer.at(offset), self._lanes) for buffer in source]
        parts = _with_value(self.parts, *loaded) if len(source) == 1 else _merged(self.parts, loaded)
        for variable, part in zip(self._parts, parts, strict=True):
            variable.value = part


def _with_value(summary: list[Value], x: Value) -> list[Value]:
    k, (anchor, n, s, q), is_value = x.k, summary, x.equals(x)
    anchor = k.select(is_value & n.equals(0), x, anchor)
    distance = k.select(is_value, x - anchor, 0)
    return [
        anchor,
        k.add_where(is_value, n, k.value(1, "float64", x.lanes)),
        s + distance,
        k.multiply_add(distance, distance, q),
    ]


def _merged(first: list[Value], second: list[Value]) -> list[Value]:
    """An empty summary is all zeros."""
    (anchor, n, s, q), (other_anchor, other_n, other_s, other_q), k = first, second, first[0].k
    anchor = k.select(n.equals(0), other_anchor, anchor)
    shift = k.select(other_n > 0, other_anchor - anchor, 0)
    moved_s = k.multiply_add(other_n, shift, other_s)
    return [anchor, n + other_n, s + moved_s, q + k.multiply_add(shift, other_s + moved_s, other_q)]


def _store(k: Builder, buffers: Source, offset: Value, parts: list[Value]) -> None:
    for buffer, part in zip(buffers, parts, strict=True):
        k.store(buffer.at(offset), part)


def spread(k: Builder, frame: Frame, schedule: SpreadSchedule, args: SpreadArguments[Value, Value, Pointer]) -> None:
    lanes = schedule.tiles.lanes
    scanned, summarised = (
        tuple([(frame.scratch + offset).of("float64") for offset in each]) for each in (args.scanned, args.summarised)
    )
    with each_staged_tile(k, frame, schedule.tiles, args.tiles) as tile:
        source: Source = (tile.staged,)
        for number, (axis, scans) in enumerate(zip(args.axes, schedule.scans, strict=True), 1):
            pitch, covered = axis.pitch.held(), axis.parts * axis.group if scans else k.value(0)
            if scans:
                _scan(k, lanes, source, scanned, axis)
            with k.loop(axis.outputs, step=lanes) as (offset,):  # no tap lies before its output, so this works in place
                window = _Summary(k, lanes)
                if scans:
                    with k.loop(axis.group, (offset, pitch)) as (_, tap):
                        window.take(scanned, tap)
                with k.loop(axis.size - covered, (offset + covered * pitch, pitch)) as (_, tap):
                    window.take(source, tap)
                if number < len(args.axes):
                    _store(k, summarised, offset, window.parts)
                else:
                    tile.prefetch(offset)
                    k.store(tile.staged.at(offset), _finished(window.parts, args, schedule.takes_root))
            source = summarised
        tile.write([tile.staged], lambda value: rounded_once(value, schedule.tiles.result))


def _scan(k: Builder, lanes: int, source: Source, results: Source, axis: FlatAxis[Value]) -> None:
    """Summarises windows of `parts` taps that lie a group apart, as far as the axis's outputs need them."""
    pitch, parts = axis.group * axis.pitch, axis.parts.held()
    needed = axis.outputs + pitch - axis.pitch
    with k.loop(pitch, step=lanes) as (line,), k.loop(needed - line, step=pitch * parts) as (done,):
        start, ending, beginning = line + done, _Summary(k, lanes), _Summary(k, lanes)
        with k.loop(parts, (start + (parts - 1) * pitch, -pitch)) as (_, offset):
            ending.take(source, offset)
            _store(k, results, offset, ending.parts)
        windows = k.minimum(parts, quotient(needed - start + pitch - 1, pitch))
        with k.loop(windows - 1, (start + pitch, pitch)) as (_, offset):
            beginning.take(source, offset + (parts - 1) * pitch)
            ends = [k.load(buffer.at(offset), lanes) for buffer in results]
            _store(k, results, offset, _merged(ends, beginning.parts))


def _finished(summary: list[Value], args: SpreadArguments[Value, Value, Pointer], takes_root: bool) -> Value:
    """An infinite value makes s infinite or NaN. If only the squares are out of range, so is the variance."""
    (_, n, s, q), k = summary, summary[0].k
    scaled = k.multiply_add(n, q, -(s * s))
    scaled = k.select(abs(scaled) < math.inf, k.maximum(scaled, 0), math.inf)
    variance = scaled / (n * k.maximum(n - args.ddof, 0))
    variance = k.select((abs(s) < math.inf) & (n >= args.fewest_values), variance, math.nan)
    return k.intrinsic("sqrt", variance) if takes_root else variance


def plan_spread(target: Target, work: TileWork, op: Statistic) -> KernelPlan:
    geometry, lanes = work.geometry, target.vector_bytes // 8
    axes = {dim: each.axis for dim, each in enumerate(geometry.dimensions) if each.axis.size > 1}
    axes = axes or {0: geometry.dimensions[0].axis}
    row, cycles = len(geometry.dimensions) - 1, float(_CYCLES_PER_RESULT)
    groups: dict[int, int] = {}
    for dim, axis in axes.items():
        size, per_tap = pinned(axis.size), _CYCLES_PER_MERGE if groups else _CYCLES_PER_ELEMENT
        group = ceil_div(lanes, pinned(geometry.channels.extent * axis.dilation)) if dim == row else 1
        by_scan = (_SCAN_MERGES + group) * _CYCLES_PER_MERGE + size % group * per_tap
        groups[dim] = group if by_scan < size * per_tap else 0
        cycles += min(by_scan, size * per_tap)
    has_buffers = any(groups.values()), len(axes) > 1
    plan = TilePlan(target, work, Costs(cycles / lanes, 0, 8 + 32 * sum(has_buffers), _CACHED_BYTES))
    scanned, summarised = (tuple([plan.reserve(8 * plan.elements * has) for _ in range(4)]) for has in has_buffers)

    outputs = sum([(slots - 1) * pitch for slots, pitch in zip(plan.slots, plan.pitches, strict=True)]) + plan.channels
    flat = []
    for dim, axis in axes.items():
        pitch = axis.dilation * plan.pitches[dim]
        outputs -= (axis.size - 1) * pitch
        flat.append(FlatAxis(pitch, axis.size, axis.size // max(1, groups[dim]), groups[dim], outputs))
    # NumPy's `nanvar` gives NaN for too few values, where its `var` divides by zero.
    fewest = max(op.fewest_values, math.floor(op.parameter) + 1 if op.skips_nan else 1)
    arguments = SpreadArguments(plan.arguments(), tuple(flat), scanned, summarised, op.parameter, float(fewest))
    schedule = SpreadSchedule(plan.schedule(clears_gaps=True), tuple(map(bool, groups.values())), op.reduction == "std")
    return plan.kernel(spread, schedule, arguments)
