"""Depthwise convolution, and its input's gradient, which is the same sum run backwards.

    y[c, o] = activation(bias[c] + Σ_t weight[c, t] * x[c // multiplier, o * stride + t * dilation - before])

It must read x and write y once, and do one multiply-add per tap and output.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core.memory import reach
from slidewin._core.window import Integers, Shape, counting, round_up
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder, Variable
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.frame import LINE, Frame, Int, Numbers, Table
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.jit.values import Pointer, Scalar, Value
from slidewin._cpu.kernels.weighted import each_band, summed_source
from slidewin._cpu.loops.grid import INNER, PLANES, Tile, each_tile
from slidewin._cpu.loops.problem import Array
from slidewin._cpu.stencil.planner import StencilPlan
from slidewin._cpu.stencil.schedule import CHANNEL_BLOCK, StencilArguments, StencilSchedule
from slidewin._cpu.stencil.taps import tap_numbers
from slidewin._cpu.stencil.traversal import Traversal
from slidewin._cpu.stencil.walk import each_block
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import Formula

SOURCE, DESTINATION, WEIGHT, BIAS, GRADIENT = range(5)
"""A launch's operands. The last is dy, where the epilogue is the gradient of an activation."""
CHANNEL_NUMBERS = 2
"""Among a problem's arrays, an imaginary one whose offsets count channels."""

LONG_SUM = 4096
"""Taps, past which sums move to float64 totals in blocks."""
_BANDS_PER_BLOCK = 32
_MOST_REMEMBERED_TAPS = 2048


class ConvConstants(NamedTuple):
    weight_dtype: Scalar
    epilogue: Formula | None
    is_long: bool


class Packing(NamedTuple, Generic[Int, Table]):
    """Where in a parameter each packed value of a block of channels comes from."""

    start: Int
    size: Int
    set_size: Int
    offsets: Table
    channel_stride: Int
    lowest: Int
    highest: Int


class ConvArguments(NamedTuple, Generic[Int, Table]):
    weight: Packing[Int, Table]
    bias: Packing[Int, Table] | None
    taps: Int
    blocks: Int
    block_bytes: Int
    start: Int
    """Of a flag for each block of channels, in scratch. The packed blocks follow."""
    flag_bytes: Int


def convolve(
    k: Builder,
    frame: Frame,
    constants: tuple[StencilSchedule, ConvConstants],
    arguments: tuple[StencilArguments[Value, Pointer], ConvArguments[Value, Pointer]],
) -> None:
    (schedule, (weight_dtype, epilogue, is_long)), (args, extra) = constants, arguments
    compute, lanes = schedule.compute, schedule.lanes
    width = 1 if schedule.planar else lanes
    source = summed_source(k, frame, schedule, args)

    # Weights change between calls, so each thread packs a block of channels when it first meets it.
    is_packed = frame.scratch + extra.start
    with k.loop(extra.blocks, step=16) as (number,):
        k.store(is_packed + number, k.value(0, "uint8", 16))

    def read(place: Pointer) -> Value:
        return k.value(k.load(place, width), compute, lanes)

    with each_tile(k, frame, args.grid, schedule.order) as tile:
        number = tile.offset(CHANNEL_BLOCK)
        packed = (is_packed + extra.flag_bytes + number * extra.block_bytes).of(compute)
        with k.when(is_packed[number].equals(0)):
            is_packed[number] = 1
            for array, packing in ((WEIGHT, extra.weight), (BIAS, extra.bias)):
                if packing is not None:
                    _pack(k, frame.pointer(array, weight_dtype), packing, tile, packed, schedule)
        source.load(tile)
        with each_block(frame, source, tile) as block:
            group = block.channel_group * width
            bias = 0 if extra.bias is None else read((packed + extra.bias.start).at(group))
            sums = [k.variable(bias, compute, lanes) for _ in range(schedule.height)]
            long_sums = _LongSums(k, sums) if is_long else None
            for places, rows in each_band(block, packed.at(group * extra.taps), width * packed.itemsize):
                weights = [read(place) for place in places]
                for row, uses in rows:
                    x = source.read(block, row)
                    for output, tap in uses:
                        sums[output].value = k.multiply_add(x, weights[tap], sums[output].value)
                if long_sums is not None:
                    long_sums.count_band()
            results = [total.value for total in sums] if long_sums is None else long_sums.finish()
            if epilogue is not None and len(schedule.outputs) > 1:
                gradients = [widen(gradient, compute) for gradient in block.load(1)]
                results = [emit(epilogue, x=z, dy=dy) for z, dy in zip(results, gradients, strict=True)]
            elif epilogue is not None:
                results = [emit(epilogue, x=z) for z in results]
            block.store(0, results)


class _LongSums:
    """Empties a block's running sums into float64 totals every few bands, so that their error does not grow."""

    def __init__(self, k: Builder, sums: list[Variable]) -> None:
        self._k, self._sums, self._bands = k, sums, k.variable(0)
        self._totals = k.spill([k.value(0, "float64", each.lanes) for each in sums])

    def count_band(self) -> None:
        k = self._k
        self._bands.value += 1
        with k.when((self._bands.value % _BANDS_PER_BLOCK).equals(0)):
            for number, running in enumerate(self._sums):
                k.store(self._totals.at(number * running.lanes), self._total(number))
                running.value = 0

    def finish(self) -> list[Value]:
        return [self._total(number).to(running.dtype) for number, running in enumerate(self._sums)]

    def _total(self, number: int) -> Value:
        running = self._sums[number]
        return self._k.load(self._totals.at(number * running.lanes), running.lanes) + running.value.to("float64")


def _pack(
    k: Builder,
    parameter: Pointer,
    packing: Packing[Value, Pointer],
    tile: Tile,
    packed: Pointer,
    schedule: StencilSchedule,
) -> None:
    offsets, lanes = Pointer(packing.offsets.address.held(), packing.offsets.dtype), schedule.lanes
    start = tile.offset(CHANNEL_NUMBERS) * packing.channel_stride
    first, destination = Pointer((parameter + start).address.held(), parameter.dtype), packed + packing.start
    lowest, highest = (k.value(end - start, offsets.dtype, lanes) for end in (packing.lowest, packing.highest))
    with k.loop(packing.size, step=lanes) as (index,):
        places = k.load(offsets.at(index), lanes)
        if schedule.steps_back:  # and so does the set of weights for the last vector
            channels = tile.size(INNER)
            back = (-channels & (lanes - 1)) * tile.dims[INNER].strides[CHANNEL_NUMBERS] * packing.channel_stride
            places -= k.select(index >= channels // lanes * packing.set_size, back, 0)
        inside = k.clamp(places, lowest, highest)  # the last block may have fewer channels
        k.store(destination.at(index), widen(access.gather(k, first, inside), packed.dtype))


class ChannelSets(NamedTuple):
    """A tile has a `number` of sets of weights: one for each plane, or for each vector of its pattern of channels."""

    traversal: Traversal
    number: int
    step: int
    """Channels from one plane, or one lane, to the next."""

    @staticmethod
    def of(plan: StencilPlan) -> ChannelSets:
        if plan.traversal.planar:
            return ChannelSets(plan.traversal, plan.sizes[PLANES], plan.strides[PLANES][CHANNEL_NUMBERS])
        return ChannelSets(plan.traversal, plan.scratch.period, plan.strides[INNER][CHANNEL_NUMBERS])

    def channels(self) -> Integers:
        """For each set and each of its lanes, the channel, counted from the tile's first."""
        traversal = self.traversal
        if traversal.planar:
            return counting(self.number)[:, None] * self.step
        elements = counting(self.number * traversal.lanes).reshape(-1, traversal.lanes)
        return (elements % traversal.channels if traversal.flat else elements) * self.step


def plan_conv(plan: StencilPlan, op: Conv, epilogue: Formula | None, weight: Array, bias: Array | None) -> KernelPlan:
    sets, dims, taps = ChannelSets.of(plan), op.window.dims, op.window.taps
    steps = tuple([weight.strides[2 + dims.index(dim)] if dim in dims else 0 for dim in plan.traversal.facts.dims])
    plan_packing = _plan_packing if taps * sets.number > _MOST_REMEMBERED_TAPS else _remembered_packing
    weights = plan_packing(sets, steps, weight.shape, weight.strides, 0)
    size, biases = weights.size, None
    if bias is not None:
        biases = plan_packing(sets, None, bias.shape, bias.strides, size * plan.traversal.itemsize)
        size += biases.size
    blocks, block_bytes = plan.channel_blocks, size * plan.traversal.itemsize
    flag_bytes = round_up(blocks, LINE)
    extra = ConvArguments(
        weights,
        biases,
        taps=taps,
        blocks=blocks,
        block_bytes=block_bytes,
        start=plan.scratch.nbytes,
        flag_bytes=flag_bytes,
    )
    constants = ConvConstants(op.dtype, epilogue, taps > LONG_SUM)
    return plan.with_kernel(convolve, constants, extra, flag_bytes + blocks * block_bytes)


def _plan_packing(
    sets: ChannelSets, tap_strides: Shape | None, shape: Shape, strides: Shape, start: int
) -> Packing[int, Numbers]:
    """Of a weight, with its strides along D, H and W, or of a bias."""
    offsets = sets.channels() * strides[0]
    if tap_strides is not None:
        offsets = offsets[:, None, :] + tap_numbers(sets.traversal, tap_strides)[:, None]
    lowest, highest = reach(shape, strides, 0)
    is_near = max(highest - lowest, np.abs(offsets).max()) < 2**31
    table = np.zeros(round_up(offsets.size, sets.traversal.lanes), np.int32 if is_near else np.int64)
    table[: offsets.size] = offsets.ravel()
    return Packing(
        start,
        size=table.size,
        set_size=offsets[0].size,
        offsets=table,
        channel_stride=strides[0],
        lowest=lowest,
        highest=highest,
    )


_remembered_packing = lru_cache(maxsize=512)(_plan_packing)
