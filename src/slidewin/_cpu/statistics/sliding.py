"""The kernel for any window and type.

Each plane of a tile is sorted once, which gives each of its elements a distinct *ordinal*. The window then snakes
through the plane, and keeps a byte for each ordinal that says whether it holds that. It also keeps a *pivot*, and how
many of its ordinals lie below it. The wanted rank is mostly near the last one, so the pivot seldom moves far.

    ordinals   0  1  2  3 | 4  5  6  7 | 8  9 10 11       the pivot is 4, and 2 lie below it,
    held       .  x  .  x | x  .  x  x | .  .  x  .       so rank 3 is the second from there: ordinal 6
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from slidewin._core import Shape, pinned
from slidewin._core.window import offsets_of
from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Pointer, Table, Target, Value, access, quotient
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.statistics import radix_sort
from slidewin._cpu.statistics.footprints import WindowTaps
from slidewin._cpu.statistics.keys import FloatKeys, Found, KeyBuffers, Selection, Wanted, bytes_per_input
from slidewin._cpu.statistics.tile_search import Costs
from slidewin._cpu.statistics.tiles import StagedTile, TileArguments, TilePlan, TileSchedule, TileWork, each_staged_tile

_BLOCK = 64
"""The pivot moves by so many ordinals, whose bytes make one word of bits."""
_ORDINAL_BYTES = 4

# These were measured on Ice Lake.
_CYCLES_PER_INPUT, _CYCLES_PER_KEY_BYTE, _CYCLES_PER_PASS = 6, 4.5, 150
_CYCLES_PER_OUTPUT, _CYCLES_PER_CHANGE, _CYCLES_PER_BLOCK = 25, 2.6, 5
_CACHED_BYTES = 128 << 10


class SlidingSchedule(NamedTuple):
    tiles: TileSchedule
    selection: Selection
    dims: Shape
    """The window snakes along these dimensions, and most often along the last."""
    is_padded: bool
    """Whether it must leave out padding."""


class Move(NamedTuple, Generic[Int, Table]):
    """A step forwards changes so many taps. Their offsets count bytes of ordinals, from the window before the step."""

    changes: Int
    leaving: Table
    entering: Table
    step: Int


class Inside(NamedTuple, Generic[Int]):
    """These fields of an `Axis` tell how many taps lie inside the input."""

    length: Int
    size: Int
    stride: Int
    dilation: Int
    before: Int


class PlaneScratch(NamedTuple, Generic[Int]):
    """These are offsets in scratch."""

    keys: Int
    words: Int
    spare_words: Int
    tallies: Int
    ordinals: Int
    held: Int


class SlidingArguments(NamedTuple, Generic[Int, Float, Table]):
    tiles: TileArguments[Int, Table]
    wanted: Wanted[Int, Float]
    buffers: KeyBuffers[Int]
    scratch: PlaneScratch[Int]
    taps: Table
    moves: tuple[Move[Int, Table], ...]
    insides: tuple[Inside[Int], ...]


class _Plane:
    """This is a sorted plane. Its first `numbers` ordinals are numbers, and so many `nans` follow."""

    def __init__(
        self, frame: Frame, schedule: SlidingSchedule, args: SlidingArguments[Value, Value, Pointer], corner: Pointer
    ) -> None:
        k, keys, scratch, staged = frame.k, schedule.selection.keys, args.scratch, args.tiles.staging.staged
        self._keys = (frame.scratch + scratch.keys).of(keys.compute)
        self.ordinals, self.held = (frame.scratch + scratch.ordinals).of("uint32"), frame.scratch + scratch.held
        count, numbers, real = k.variable(0), k.variable(0), k.variable(0)
        loops = [(staged[dim].slots, [staged[dim].pitch]) for dim in sorted(schedule.dims)]
        with k.nest([corner], *loops) as (_, (at,)):
            self._keys[count.value] = key = at[0]
            count.value += 1
            if isinstance(keys, FloatKeys):
                numbers.value += (key <= keys.infinity).to("int64")
                real.value += (key < keys.identity).to("int64")
        self.numbers, self.nans = numbers.value, real.value - numbers.value
        words = frame.scratch + scratch.words, frame.scratch + scratch.spare_words
        order = radix_sort.sort(k, self._keys, count.value, words, (frame.scratch + scratch.tallies).of("uint32"))
        self._indices = order.of("uint32")
        with k.loop(count.value) as (ordinal,):
            self.ordinals[self._indices[2 * ordinal].to("int64")] = ordinal
        access.zero(k, self.held, count.value + _BLOCK)

    def key_of(self, ordinal: Value) -> Value:
        return self._keys[self._indices[2 * ordinal].to("int64")]


class _Window:
    def __init__(self, k: Builder, plane: _Plane, counts_nans: bool) -> None:
        self._k, self._plane, self._counts_nans = k, plane, counts_nans
        self._pivot, self._below, self.nans = k.variable(0), k.variable(0), k.variable(0)

    def change(self, ordinal_at: Pointer, enters: bool) -> None:
        plane, ordinal = self._plane, ordinal_at[0].to("int64")
        plane.held[ordinal] = 255 if enters else 0
        add = Value.__add__ if enters else Value.__sub__
        self._below.value = add(self._below.value, (ordinal.to("uint64") < self._pivot.value).to("int64"))
        if self._counts_nans:
            self.nans.value = add(self.nans.value, ((ordinal - plane.numbers).to("uint64") < plane.nans).to("int64"))

    def key_at(self, rank: Value) -> Value:
        k, pivot, below = self._k, self._pivot, self._below

        def bits_at_pivot() -> Value:
            return (k.load(self._plane.held.of("int8").at(pivot.value), _BLOCK) < 0).bits_as("int64")

        with k.repeat_while(lambda: below.value > rank):
            pivot.value -= _BLOCK
            below.value -= k.intrinsic("ctpop", bits_at_pivot())
        bits = k.variable(bits_at_pivot())
        with k.repeat_while(lambda: below.value + k.intrinsic("ctpop", bits.value) <= rank):
            below.value += k.intrinsic("ctpop", bits.value)
            pivot.value += _BLOCK
            bits.value = bits_at_pivot()
        return self._plane.key_of(pivot.value + _place_of_set_bit(k, bits.value, rank - below.value))


def _place_of_set_bit(k: Builder, bits: Value, number: Value) -> Value:
    """Returns where the set bit lies that has so many set bits below it."""
    if k.target.deposit_bits is not None:
        bit = k.compute(k.call("i64", k.target.deposit_bits, 1 << number, bits), "int64")
        return k.intrinsic("ctpop", bit - 1)
    place = k.value(0)
    for width in 32, 16, 8, 4, 2, 1:
        count = k.intrinsic("ctpop", bits >> place & (1 << width) - 1)
        is_higher = 0 - (number >= count).to("int64")
        number, place = number - (count & is_higher), place + (is_higher & width)
    return place


def rank_by_sliding(
    k: Builder, frame: Frame, schedule: SlidingSchedule, args: SlidingArguments[Value, Value, Pointer]
) -> None:
    found = Found(frame, schedule.selection, args.wanted, args.buffers)
    with each_staged_tile(k, frame, schedule.tiles, args.tiles) as tile:
        others = [dim for dim in range(len(tile.sizes)) if dim not in schedule.dims]
        with k.nest([k.value(0)], *tile.levels(others), (tile.channels, [1])) as (indices, (corner,)):
            plane = _Plane(frame, schedule, args, tile.staged.at(corner))
            outputs = dict(zip(others, indices, strict=False))

            def slide(counts_nans: bool) -> None:
                _Snake(k, schedule, args, tile, found, plane, counts_nans).run(corner, outputs)

            if isinstance(schedule.selection.keys, FloatKeys):
                with k.either(plane.nans > 0) as branches:
                    for branch, counts_nans in zip(branches, (True, False), strict=True):
                        with branch:
                            slide(counts_nans)
            else:
                slide(counts_nans=False)
        found.write(tile)


class _Snake:
    """It takes the window to every output of a plane. Each dimension turns round whenever it reaches an end."""

    def __init__(
        self,
        k: Builder,
        schedule: SlidingSchedule,
        args: SlidingArguments[Value, Value, Pointer],
        tile: StagedTile,
        found: Found,
        plane: _Plane,
        counts_nans: bool,
    ) -> None:
        self._k, self._schedule, self._args, self._tile, self._found = k, schedule, args, tile, found
        self._window, self._counts_nans = _Window(k, plane, counts_nans), counts_nans
        self._corner, self._directions = k.variable(plane.ordinals.address), [k.variable(1) for _ in schedule.dims]

    def run(self, offset: Value, outputs: dict[int, Value]) -> None:
        """The plane's first output has this offset in the buffers, and these indices along the other dimensions."""
        k = self._k
        with k.loop(self._args.wanted.taps) as (tap,):
            self._window.change(Pointer(self._corner.value, "uint32") + self._args.taps[tap], enters=True)
        count = self._args.wanted.taps
        if self._schedule.is_padded:
            count = math.prod([self._taps_inside(dim, index) for dim, index in outputs.items()], start=k.value(1))
        self._along(0, offset, count)

    def _along(self, level: int, offset: Value, count: Value) -> None:
        k, tile = self._k, self._tile
        if level == len(self._schedule.dims):
            self._select(offset, count)
            return
        dim, move, is_forwards = self._schedule.dims[level], self._args.moves[level], self._directions[level].value > 0
        leaving = Pointer(k.select(is_forwards, move.leaving.address, move.entering.address), "int64")
        entering = Pointer(k.select(is_forwards, move.entering.address, move.leaving.address), "int64")
        with k.loop(tile.sizes[dim]) as (number,):
            with k.when(number > 0):
                before = Pointer(self._corner.value - k.select(is_forwards, 0, move.step), "uint32")
                self._corner.value = before.address + k.select(is_forwards, move.step, 0)
                with k.loop(move.changes) as (change,):
                    self._window.change(before + leaving[change], enters=False)
                    self._window.change(before + entering[change], enters=True)
            index = k.select(is_forwards, number, tile.sizes[dim] - 1 - number)
            inside = count * self._taps_inside(dim, index) if self._schedule.is_padded else count
            self._along(level + 1, offset + index * tile.steps[dim], inside)
        self._directions[level].value = -self._directions[level].value

    def _taps_inside(self, dim: int, index: Value) -> Value:
        k, (length, size, stride, dilation, before) = self._k, self._args.insides[dim]
        start = (self._tile.first_output(dim) + index) * stride - before

        def taps_before(limit: Value | int) -> Value:
            return k.minimum(quotient(k.maximum(limit - start, 0) + dilation - 1, dilation), size)

        is_inside = (start >= 0) & (start + (size - 1) * dilation < length)
        taps = k.branch(is_inside, lambda: [size.held()], lambda: [taps_before(length) - taps_before(0)], likely=True)
        return taps[0]

    def _select(self, offset: Value, count: Value) -> None:
        k, selection, window, wanted = self._k, self._schedule.selection, self._window, self._args.wanted
        rank, fractions = wanted.rank, []
        if selection.is_counted:
            rank, fraction = self._found.position_among(count - window.nans.value if selection.skips_nan else count)
            fractions.append(fraction)
        keys = [window.key_at(rank)]
        if selection.interpolates:
            keys.append(window.key_at(k.minimum(rank + 1, wanted.taps - 1)))
        if self._counts_nans and not selection.skips_nan:
            keys[0] = k.select(window.nans.value > 0, selection.keys.identity, keys[0])
        self._found.store(offset, *keys, *fractions)


def plan_sliding(
    target: Target, work: TileWork, selection: Selection, wanted: Wanted[int, float], footprint: WindowTaps
) -> KernelPlan:
    axes = [each.axis for each in work.geometry.dimensions]
    strides = pinned(tuple([axis.stride for axis in axes]))
    changes = {dim: footprint.changes(dim, strides[dim]) for dim, axis in enumerate(axes) if axis.size > 1}
    # Along a dimension of one output the window never moves.
    dims = sorted(changes, key=lambda dim: -len(changes[dim][0]) if axes[dim].outputs > 1 else -math.inf)
    plan = TilePlan(target, work, _costs(selection, wanted.taps, len(changes[dims[-1]][0]) if dims else 0))
    slots = [plan.slots[dim] if dim in changes else 1 for dim in range(len(axes))]
    pitches, elements = [_ORDINAL_BYTES * math.prod(slots[dim + 1 :]) for dim in range(len(axes))], math.prod(slots)
    moves: list[Move[int, Numbers]] = [
        Move(len(leaving), offsets_of(leaving, pitches), offsets_of(entering, pitches), strides[dim] * pitches[dim])
        for dim in dims
        for leaving, entering in [changes[dim]]
    ]
    sizes = elements * plan.itemsize, 8 * elements, 8 * elements, radix_sort.TALLY_BYTES, _ORDINAL_BYTES * elements
    buffers = KeyBuffers.reserved(plan, selection)
    scratch = PlaneScratch(*map(plan.reserve, (*sizes, elements + _BLOCK)))
    insides = [Inside(axis.length, axis.size, axis.stride, axis.dilation, axis.before) for axis in axes]
    taps = offsets_of(footprint.taps(), pitches)
    arguments = SlidingArguments(plan.arguments(), wanted, buffers, scratch, taps, tuple(moves), tuple(insides))
    schedule = SlidingSchedule(plan.schedule(), selection, tuple(dims), work.leaves_out_padding)
    return plan.kernel(rank_by_sliding, schedule, arguments)


def _costs(selection: Selection, taps: int, changes: int) -> Costs:
    """Among noise, the wanted rank wanders by about the root of the changes, and ordinals lie `inputs / taps` apart."""
    key_bytes = BITS[selection.keys.compute] // 8
    return Costs(
        per_input=_CYCLES_PER_INPUT + key_bytes * _CYCLES_PER_KEY_BYTE,
        per_output=_CYCLES_PER_OUTPUT + changes * _CYCLES_PER_CHANGE,
        bytes_per_input=bytes_per_input(selection),
        cached_bytes=_CACHED_BYTES,
        per_plane=key_bytes * _CYCLES_PER_PASS + taps,
        per_output_and_input=(math.sqrt(changes) + 2 * selection.interpolates) * _CYCLES_PER_BLOCK / (taps * _BLOCK),
        bytes_per_input_of_a_plane=key_bytes + 16 + _ORDINAL_BYTES + 1,
    )
