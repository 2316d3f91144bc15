"""Depthwise convolution, and its input's gradient, which is the same sum run backwards.

    y[c, o] = epilogue(bias[c] + Σ_t weight[c, t] * x[c // multiplier, o * stride + t * dilation - before])

It must read x and write y once, and do one multiply-add per tap and output.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core import round_up
from slidewin._cpu.jit import LINE, Builder, Frame, Int, KernelPlan, Pointer, Table, Value
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.channel_sums import sum_channels
from slidewin._cpu.loops.grid import INNER, PLANES, Tile
from slidewin._cpu.window.depthwise.packing import ChannelBlocks, Packer, pack_block
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.schedule import CHANNEL_BLOCK, WINDOW_DIMS, StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.walk import Walk
from slidewin._cpu.window.stencil.weighted import each_band, summed_source
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import Formula

SOURCE, DESTINATION, WEIGHT = range(3)
"""These are a launch's first operands. Then come any bias, the epilogue's operands, and any partial sums."""

LONG_SUM = 4096
"""Past so many taps, sums move to float64 totals in blocks."""
_BANDS_PER_BLOCK = 32


class ConvConstants(NamedTuple):
    packer: Packer
    is_packed: bool
    """Whether the weight's place holds the blocks of all parameters, packed already."""
    has_bias: bool
    epilogue: Formula
    """Its first operands have a value for each channel, and are packed. The others are among the stencil's outputs."""
    sums_channels: bool
    is_long: bool


class ConvArguments(NamedTuple, Generic[Int, Table]):
    blocks: ChannelBlocks[Int, Table]
    block_count: Int
    taps: Int
    start: Int
    """A flag for each block of channels lies here in scratch. The packed blocks follow."""
    flag_bytes: Int


def convolve(
    k: Builder,
    frame: Frame,
    constants: tuple[StencilSchedule, ConvConstants],
    arguments: tuple[StencilArguments[Value, Pointer], ConvArguments[Value, Pointer]],
) -> None:
    (schedule, conv), (args, extra) = constants, arguments
    compute, lanes = schedule.compute, schedule.lanes
    width = 1 if schedule.planar else lanes
    source = summed_source(k, frame, schedule, args)
    parameters = _Parameters(k, frame, conv, extra)

    def read(place: Pointer) -> Value:
        return k.value(k.load(place, width), compute, lanes)

    walk = Walk(frame, source)
    with walk.each_tile() as tile:
        packed = parameters.of(tile)
        source.load(tile)
        with walk.each_block(tile) as block:
            group = block.channel_group * width
            vectors = [(packed + packing.start).at(group) for packing in extra.blocks.parameters[1:]]
            bias = read(vectors.pop(0)) if conv.has_bias else 0
            sums = [k.variable(bias, compute, lanes) for _ in range(schedule.height)]
            long_sums = _LongSums(k, sums) if conv.is_long else None
            for places, rows in each_band(block, packed.at(group * extra.taps), width * packed.itemsize):
                weights = [read(place) for place in places]
                for row, uses in rows:
                    x = source.read(block, row)
                    for output, tap in uses:
                        sums[output].value = k.multiply_add(x, weights[tap], sums[output].value)
                if long_sums is not None:
                    long_sums.count_band()
            results = [total.value for total in sums] if long_sums is None else long_sums.finish()
            per_channel = list(map(read, vectors))
            loaded = [block.load(output) for output in range(1, len(schedule.outputs))]
            results = [
                emit(conv.epilogue, *per_channel, *[widen(value, compute) for value in others], x=total)
                for total, *others in zip(results, *loaded, strict=True)
            ]
            block.store(0, results)
        if conv.sums_channels:
            last_operand = WEIGHT + len(conv.packer.dtypes) + len(schedule.outputs) - 1
            _sum_tile(k, frame.pointer(DESTINATION, compute), tile, frame.pointer(last_operand, compute))


class _Parameters:
    """Parameters that do not come packed change between calls, so each thread packs a block when it first meets it."""

    def __init__(self, k: Builder, frame: Frame, conv: ConvConstants, args: ConvArguments[Value, Pointer]) -> None:
        self._k, self._frame, self._conv, self._args = k, frame, conv, args
        self._flags = frame.scratch + args.start
        if not conv.is_packed:
            with k.loop(args.block_count, step=16) as (number,):
                k.store(self._flags + number, k.value(0, "uint8", 16))

    def of(self, tile: Tile) -> Pointer:
        k, packer, blocks, number = self._k, self._conv.packer, self._args.blocks, tile.offset(CHANNEL_BLOCK)
        if self._conv.is_packed:
            return self._frame.pointer(WEIGHT, packer.compute) + number * blocks.block_bytes
        packed = (self._flags + self._args.flag_bytes + number * blocks.block_bytes).of(packer.compute)
        with k.when(self._flags[number].equals(0)):
            self._flags[number] = 1
            pack_block(k, self._frame, WEIGHT, packer, blocks, number, packed)
        return packed


def _sum_tile(k: Builder, y: Pointer, tile: Tile, partial_sums: Pointer) -> None:
    """Sums each channel of a tile, which is one sample thick."""
    slot = tile.indices[PLANES]
    for dim in WINDOW_DIMS:
        slot = slot * tile.dims[dim].tiles + tile.indices[dim]
    pixels = [(tile.size(dim), tile.dims[dim].strides[DESTINATION]) for dim in WINDOW_DIMS]
    destination = partial_sums.at(slot * tile.dims[INNER].extent + tile.origin(INNER))
    sum_channels(k, y + tile.offset(DESTINATION), pixels, tile.size(INNER), destination)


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


def plan_conv(plan: StencilPlan, op: Conv, constants: ConvConstants, blocks: ChannelBlocks[int, Numbers]) -> KernelPlan:
    count = plan.channel_blocks
    flag_bytes = round_up(count, LINE)
    extra = ConvArguments(blocks, count, op.window.taps, start=plan.scratch_bytes, flag_bytes=flag_bytes)
    scratch = 0 if constants.is_packed else flag_bytes + count * blocks.block_bytes
    return plan.with_kernel(convolve, constants, extra, scratch)
