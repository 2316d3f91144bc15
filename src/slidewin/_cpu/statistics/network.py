"""The kernel for small windows. Each lane runs a sorting network for one output, in each of a few rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Generic, NamedTuple

from slidewin._core import pinned
from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Pointer, Table, Target, Value, tree_reduce
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.statistics.comparisons import Tap, Wire, network_for, rows_of, windows_below
from slidewin._cpu.statistics.keys import FloatKeys, Found, KeyBuffers, Selection, Wanted, bytes_per_input
from slidewin._cpu.statistics.tile_search import Costs
from slidewin._cpu.statistics.tiles import TileArguments, TilePlan, TileSchedule, TileWork, each_staged_tile

MOST_TAPS = 230
_MOST_WIRES = 6500
"""A network of so many compiles in about a second."""
_WIRES_PER_ROW = 5
"""The address of each row of taps takes the compiler as long as so many."""
_HEIGHTS = 8, 4, 2, 1
_CYCLES_PER_WIRE = 0.7
_SLOW_COMPARISONS = 3
"""Without masks, x86 takes so many instructions to compare integers of 64 bits."""
_CYCLES_PER_STAGED_VECTOR, _CYCLES_PER_WRITTEN_VECTOR = 3, 4
_CACHED_BYTES = 48 << 10


class NetworkSchedule(NamedTuple):
    tiles: TileSchedule
    selection: Selection
    taps: tuple[Tap, ...]
    ranks: range
    height: int
    row_stride: int
    channels: int


class NetworkArguments(NamedTuple, Generic[Int, Float, Table]):
    tiles: TileArguments[Int, Table]
    wanted: Wanted[Int, Float]
    buffers: KeyBuffers[Int]


def rank_by_network(
    k: Builder, frame: Frame, schedule: NetworkSchedule, args: NetworkArguments[Value, Value, Pointer]
) -> None:
    found, height = Found(frame, schedule.selection, args.wanted, args.buffers), schedule.height
    with each_staged_tile(k, frame, schedule.tiles, args.tiles) as tile:
        pitches, row_step = [pitch.held() for pitch in tile.pitches[:-1]], tile.steps[-2].held()
        run = (tile.sizes[-1] - 1) * tile.steps[-1] + schedule.channels
        bands = (tile.sizes[-2] + (height - 1)) // height, [row_step * height]
        with k.nest([k.value(0)], *tile.levels(range(len(pitches) - 1)), bands) as (_, (band,)):
            with k.loop(run, (band, schedule.tiles.lanes), step=schedule.tiles.lanes) as (_, corner):
                block = _Block(k, schedule, found, tile.staged.at(corner), pitches)
                for row, taps in enumerate(windows_below(schedule.taps, height, schedule.row_stride)):
                    found.store(corner + row_step * row, *block.keys_of(row, rows_of(taps)))
        found.write(tile)


class _Block:
    """A block is a vector of outputs in each of a few rows. It emits each wire when that is first asked for."""

    def __init__(
        self, k: Builder, schedule: NetworkSchedule, found: Found, corner: Pointer, pitches: Sequence[Value]
    ) -> None:
        self._k, self._schedule, self._found, self._corner, self._pitches = k, schedule, found, corner, pitches
        self._network = network_for(schedule.taps, schedule.ranks, schedule.height, schedule.row_stride)
        self._wires: dict[Wire, Value] = {}
        self._row_start = cache(self._start_of_row)
        self._largest = self._by_row(k.maximum, lambda key: key)
        self._missing = self._by_row(Value.__add__, self._is_nan)

    def keys_of(self, window: int, rows: Sequence[tuple[Tap, ...]]) -> list[Value]:
        """Returns what `Found.store` takes."""
        k, selection = self._k, self._schedule.selection
        keys = list(map(self._value, self._network.results[window]))
        if selection.is_counted:
            missing = tree_reduce(Value.__add__, [*map(self._missing, rows)])
            return self._picked(keys, len(self._schedule.taps) - missing)
        if isinstance(selection.keys, FloatKeys):
            largest = tree_reduce(k.maximum, list(map(self._largest, rows)))
            keys[0] = k.select(largest > selection.keys.infinity, largest, keys[0])
        return keys

    def _picked(self, keys: Sequence[Value], count: Value) -> list[Value]:
        """NaNs and padding sort last, so each lane picks its own rank from the first."""
        k, (rank, fraction) = self._k, self._found.position_among(count)
        following = [*keys[1:], keys[-1]]
        lower, upper = keys[0], following[0]
        for number in range(1, len(keys)):
            is_reached = rank >= number
            lower, upper = k.select(is_reached, keys[number], lower), k.select(is_reached, following[number], upper)
        return [lower, upper, fraction]

    def _is_nan(self, key: Value) -> Value:
        assert isinstance(self._schedule.selection.keys, FloatKeys)
        return (key > self._schedule.selection.keys.infinity).to(key.dtype)

    def _by_row(
        self, combine: Callable[[Value, Value], Value], term: Callable[[Value], Value]
    ) -> Callable[[tuple[Tap, ...]], Value]:
        return cache(lambda row: tree_reduce(combine, [term(self._value(Wire(None, tap))) for tap in row]))

    def _start_of_row(self, row: Tap) -> Pointer:
        start = self._corner
        for index, pitch in zip(row, self._pitches, strict=True):
            start = start.at(pitch * index) if index else start
        return start

    def _value(self, wire: Wire) -> Value:
        if wire not in self._wires:
            if wire.comparison is None:
                assert isinstance(wire.source, tuple)
                place = self._row_start(wire.source[:-1]).at(wire.source[-1] * self._schedule.channels)
                self._wires[wire] = self._k.load(place, self._schedule.tiles.lanes)
            else:
                self._compare(wire.comparison)
        return self._wires[wire]

    def _compare(self, number: int) -> None:
        """Where only one port takes a minimum of the widest vectors, one logical instruction gives the other result."""
        k, smaller, larger = self._k, Wire(number, False), Wire(number, True)
        a, b = map(self._value, self._network.comparisons[number])
        if smaller in self._network.needed:
            self._wires[smaller] = k.minimum(a, b)
        if larger in self._network.needed:
            has_shortcut = k.target.has_masks and smaller in self._wires
            self._wires[larger] = a ^ b ^ self._wires[smaller] if has_shortcut else k.maximum(a, b)


@lru_cache(maxsize=256)
def _best_height(taps: tuple[Tap, ...], ranks: range, stride: int, is_counted: bool) -> tuple[int, float] | None:
    """Returns the most rows whose network is not too large, and its wires for each."""
    shares_rows = len({tap[-2] for tap in taps}) > stride
    for height in _HEIGHTS if shares_rows else [1]:
        wires = len(network_for(taps, ranks, height, stride).needed)
        wires += _WIRES_PER_ROW * len(rows_of(taps))
        wires += height * (3 * len(ranks) + len(taps)) * is_counted
        if wires <= _MOST_WIRES:
            return height, wires / height
    return None


def plan_network(
    target: Target, work: TileWork, selection: Selection, wanted: Wanted[int, float], taps: tuple[Tap, ...]
) -> KernelPlan | None:
    """Returns None if the network would be too large. A counted selection must be one that skips NaNs."""
    *_, rows, pixels = [each.axis for each in work.geometry.dimensions]
    stop = min(wanted.taps, wanted.rank + 1 + selection.interpolates)
    ranks, row_stride = range(0 if selection.is_counted else wanted.rank, stop), pinned(rows.stride)
    if (best := _best_height(taps, ranks, row_stride, selection.is_counted)) is None:
        return None
    (height, wires), bits = best, BITS[selection.keys.compute]
    lanes = 8 * target.vector_bytes // bits
    per_vector = wires * _CYCLES_PER_WIRE * (_SLOW_COMPARISONS if bits == 64 and not target.has_masks else 1)
    per_output = (per_vector * pinned(pixels.stride) + _CYCLES_PER_WRITTEN_VECTOR) / lanes
    costs = Costs(
        _CYCLES_PER_STAGED_VECTOR / lanes, per_output, bytes_per_input(selection), _CACHED_BYTES, height=height
    )
    plan = TilePlan(target, work, costs._replace(per_row=per_vector / 2))
    buffers = KeyBuffers.reserved(plan, selection)
    schedule = NetworkSchedule(plan.schedule(), selection, taps, ranks, height, row_stride, plan.channels)
    return plan.kernel(rank_by_network, schedule, NetworkArguments(plan.arguments(), wanted, buffers))
