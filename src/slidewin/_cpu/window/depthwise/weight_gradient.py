"""The gradients of a depthwise convolution's weight and bias.

    dweight[c, t] = Σ_o dy[c, o] * x[c // multiplier, o * stride + t * dilation - before]    dbias[c] = Σ_o dy[c, o]

It must read x and dy once. A lane adds about a thousand terms in float32 before they go to its task's
float64 totals. Tasks depend on the shape alone, and their totals are added in order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import Array, ceil_div, maximum, minimum, opaque, pinned, round_up
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Target, Value, tree_reduce
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.grid import INNER, PLANES
from slidewin._cpu.window.depthwise.packing import ChannelCut, ChannelSets, channel_cuts
from slidewin._cpu.window.depthwise.partial_sums import Terms
from slidewin._cpu.window.depthwise.planning import per_channel, plan_stencil
from slidewin._cpu.window.groups import Groups
from slidewin._cpu.window.stencil.blocks import OutputBlock
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.schedule import StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.taps import tap_numbers
from slidewin._cpu.window.stencil.walk import Walk
from slidewin._cpu.window.stencil.weighted import each_band, summed_source
from slidewin._cpu.window.transposed import TransposedArguments, plan_transposed
from slidewin._ops.conv import Conv

_TOTALS = 2
"""The totals are the launch's operand after x and dy."""
_TERMS_PER_FLUSH = 1024
_MOST_TASKS = 128
_CYCLES_PER_TASK = 100_000
_CYCLES_PER_TOTAL = 100
"""A task has so much work for each of its totals, so that clearing and adding them up stay a small part of it."""


class WeightGradientArguments(NamedTuple, Generic[Int]):
    sums: Int
    """Each set of weights has so many sums: the bias's, and one for each tap."""
    start: Int
    """The `vectors` of partial sums start here in scratch."""
    vectors: Int
    totals: Int
    """Each task has so many totals."""
    tiles_per_flush: Int


def weight_gradient(
    k: Builder,
    frame: Frame,
    constants: tuple[StencilSchedule, bool],
    arguments: tuple[StencilArguments[Value, Pointer], WeightGradientArguments[Value]],
) -> None:
    (schedule, wants_weight), (args, extra) = constants, arguments
    compute, lanes = schedule.compute, schedule.lanes
    source = summed_source(k, frame, schedule, args, watch=lambda x: x - x)  # NaN unless x is finite
    partials = frame.scratch.of(compute) + extra.start
    with k.loop(extra.vectors) as (vector,):
        k.store(partials.at(vector * lanes), k.value(0, compute, lanes))
    unflushed = k.variable(0)
    walk = Walk(frame, source)
    with walk.each_tile() as tile:
        has_nonfinite = source.load(tile) if wants_weight else None
        with walk.each_block(tile) as block:
            gradients = [widen(gradient, compute) for gradient in block.load(0)]
            sums = partials.at(block.channel_group * extra.sums * lanes)
            needs_care = has_nonfinite if block.repeated is None else block.repeated > 0
            if needs_care is None:
                _correlate(block, gradients, sums, wants_weight, careful=False)
            else:
                with k.either(~needs_care, likely=True) as branches:
                    for branch, careful in zip(branches, (False, True), strict=True):
                        with branch:
                            _correlate(block, gradients, sums, wants_weight, careful)
        unflushed.value += 1
        with k.when(tile.is_last_of_task | (unflushed.value >= extra.tiles_per_flush)):
            unflushed.value = 0
            totals = frame.pointer(_TOTALS, "float64").at(tile.task * extra.totals)
            _flush(k, schedule, partials, extra.vectors, totals)


def _correlate(block: OutputBlock, gradients: list[Value], sums: Pointer, wants_weight: bool, careful: bool) -> None:
    """Past the tile's edge dy is 0, which is enough unless x is infinite or NaN there, or rows repeat."""
    k, lanes = block.k, block.schedule.lanes
    if careful:
        real = [k.first_lanes(block.count(output), lanes, sums.dtype) for output in range(len(gradients))]
        gradients = [k.select(mask, gradient, 0) for mask, gradient in zip(real, gradients, strict=True)]
    k.store(sums, k.load(sums, lanes) + tree_reduce(Value.__add__, gradients))
    if not wants_weight:
        return
    for places, rows in each_band(block, sums.at(lanes), lanes * sums.itemsize):
        chains = 1 if len(places) > 4 else 2  # enough independent sums to hide the multiply-add's latency
        totals: dict[tuple[int, int], Value] = {(tap, 0): k.load(place, lanes) for tap, place in enumerate(places)}
        for row, uses in rows:
            x = block.source.read(block, row)
            for output, tap in uses:
                term = k.select(real[output], x, 0) if careful else x
                key = tap, output % chains
                if key in totals:
                    totals[key] = k.multiply_add(term, gradients[output], totals[key])
                else:
                    totals[key] = term * gradients[output]
        for tap, place in enumerate(places):
            k.store(place, tree_reduce(Value.__add__, [total for key, total in totals.items() if key[0] == tap]))


def _flush(k: Builder, schedule: StencilSchedule, partials: Pointer, vectors: Value, totals: Pointer) -> None:
    """Moves the partial sums to the totals. Where all lanes belong to one channel, they are added up first."""
    lanes = schedule.lanes
    taken = lanes if schedule.planar else 1
    cursors = (partials, taken * lanes * partials.itemsize), (totals, 8 * lanes)
    with k.loop(vectors, *cursors, step=taken) as (_, source, total):
        sums = [k.load(source.at(vector * lanes), lanes) for vector in range(taken)]
        for vector in range(taken):
            k.store(source.at(vector * lanes), k.value(0, schedule.compute, lanes))
        if schedule.planar:
            sums = list(k.reduce_each(lambda a, b: (a[0] + b[0],), [(vector,) for vector in sums]))
        k.store(total, k.load(total, lanes) + sums[0].to("float64"))


class GradientSums(NamedTuple):
    """The `kernel` takes x, dy and `size` totals, all zero. The other fields say where it leaves each term."""

    kernel: KernelPlan
    size: int
    biases: Integers
    """This table has a row for each lane that a channel may have, with -1 where it has not."""
    taps: Integers
    """Each of a channel's weights lies so far from its bias."""
    slots: int
    slot_pitch: int

    def terms(self, wants_weight: bool, wants_bias: bool) -> Terms:
        weights = _weight_places(self.biases, self.taps) if wants_weight else None
        return Terms([weights, self.biases if wants_bias else None], self.slots, self.slot_pitch)


@opaque
def _weight_places(biases: Integers, taps: Integers) -> Integers:
    return np.where(biases[:, :, None] < 0, -1, biases[:, :, None] + taps).reshape(len(biases), -1)


def _slots(cycles: float, blocks: int, tiles: int, totals: int) -> int:
    """Returns the tasks for each of so many `blocks` of channels, which share the `tiles`. Each has its `totals`."""
    pairs = ceil_div(math.trunc(cycles), 2 * (_CYCLES_PER_TASK + _CYCLES_PER_TOTAL * totals))
    return minimum(tiles // blocks, ceil_div(minimum(_MOST_TASKS, 2 * pairs), blocks))


def plan_sums(target: Target, op: Conv, x: Array, dz: Array, wants_weight: bool, pieces: int) -> GradientSums:
    plan, groups = plan_stencil(target, op, [x, dz, per_channel(op, op.dtype, 1)], pieces, for_weights=True)
    if groups is None:
        return _sums_of(plan, wants_weight)
    return _transposed_sums(groups, _sums_of(plan, wants_weight, slots=1))


def _sums_of(plan: StencilPlan, wants_weight: bool, slots: int | None = None) -> GradientSums:
    traversal, blocks = plan.traversal, plan.channel_blocks
    taps = tap_numbers(traversal, tuple(slide.tap_step for slide in plan.placement.slides))
    sets = pinned(ChannelSets.of(plan)).channels()
    sums, width = len(taps) + 1, sets.shape[1]
    vectors = round_up(len(sets) * sums, traversal.lanes)
    terms = plan.blocks_per_tile * plan.blocking.height // len(sets)
    extra = WeightGradientArguments(
        sums=sums,
        start=plan.scratch_bytes,
        vectors=vectors,
        totals=vectors * width,
        tiles_per_flush=maximum(1, _TERMS_PER_FLUSH // maximum(1, terms)),
    )
    slots = slots or _slots(plan.cycles, blocks, plan.grid.tiles, extra.totals)
    plan.grid = plan.grid._replace(tasks=blocks * slots)
    scratch = vectors * traversal.lanes * traversal.itemsize
    within = len(plan.sizes) + (PLANES if plan.problem.planar else INNER)
    cuts = [(cut, dim == within) for dim, cut in zip(plan.channel_dims, channel_cuts(plan), strict=True)]
    return GradientSums(
        kernel=plan.with_kernel(weight_gradient, wants_weight, extra, scratch, channels_first=True),
        size=plan.grid.tasks * extra.totals,
        biases=_bias_places(cuts, sets, sums * width, slots * extra.totals),
        taps=(1 + np.argsort(taps)) * width,
        slots=slots,
        slot_pitch=extra.totals,
    )


def _transposed_sums(groups: Groups, inner: GradientSums) -> GradientSums:
    """Returns the sums that run `inner`, which has one slot, for every group of planes."""
    origins = groups.origins
    whole = plan_transposed(groups, inner.kernel, written=())
    assert isinstance(whole.arguments, TransposedArguments)
    slots = _slots(whole.cycles, len(origins), whole.arguments.grid.tiles, inner.size)
    biases = _places_in_groups(inner.biases, origins, slots * inner.size)
    kernel = plan_transposed(groups, inner.kernel, written=(), slots=slots, slot_bytes=8 * inner.size)
    return GradientSums(kernel, kernel.tasks * inner.size, biases, inner.taps, slots=slots, slot_pitch=inner.size)


@opaque
def _places_in_groups(inner: Integers, origins: Sequence[int], group_pitch: int) -> Integers:
    biases = np.empty((len(inner), origins[-1] + inner.shape[1]), np.int64)
    for number, origin in enumerate(origins):
        biases[:, origin : origin + inner.shape[1]] = np.where(inner < 0, -1, inner + number * group_pitch)
    return biases


@opaque
def _bias_places(
    cuts: Sequence[tuple[ChannelCut[int], bool]], sets: Integers, set_pitch: int, block_pitch: int
) -> Integers:
    """Returns the table `GradientSums.biases`: for each channel, where in the totals the lanes that hold it lie.

    Each loop over channels has its cut, and whether a tile's sets run along it.
    """
    real, channel = np.ones((1, *sets.shape), bool), sets[None]
    for (blocks, size, extent, stride), has_sets in cuts:
        origins = counting(blocks)[:, None, None] * size
        inside = origins + sets // stride * has_sets < extent
        real = (real[:, None] & inside).reshape(-1, *sets.shape)
        channel = (channel[:, None] + origins * stride).reshape(-1, *sets.shape)
    block, number, lane = np.nonzero(real)
    order = np.argsort(channel[real], kind="stable")
    channels = channel[real][order]
    row = counting(len(channels)) - np.searchsorted(channels, channels)
    places = np.full((row.max() + 1, channels[-1] + 1), -1, np.int64)
    places[row, channels] = (block * block_pitch + number * set_pitch + lane)[order]
    return places
