"""A depthwise convolution's weight and other parameters, in the order and the type in which its kernel reads them.

Each block of channels has the taps of all its sets of weights, and then each further parameter for all the sets.
`ChannelBlocks` and a block's number alone decide what the block holds, so it is the same whether the convolution packs
it on the way or a launch of its own does so beforehand.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import Array, DType, Shape, opaque, round_up
from slidewin._core.memory import reach
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import Builder, Frame, Int, Pointer, Scalar, Table, Value, access, quotient
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.grid import INNER, PLANES
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.taps import tap_numbers
from slidewin._cpu.window.stencil.traversal import Traversal

CHANNEL_NUMBERS = 2
"""The problem's array of this number is an imaginary one, whose offsets count channels."""

_MOST_REMEMBERED_TAPS = 2048


class Packer(NamedTuple):
    """The code that packs depends on these."""

    dtypes: tuple[DType, ...]
    """These are the weight's type, and then each other parameter's."""
    compute: Scalar
    lanes: int
    steps_back: bool
    """Whether lanes are channels, and a block's last vector moves back to end on its last channel."""


class ParameterMap(NamedTuple, Generic[Int, Table]):
    """This tells where in a parameter each packed value of a block of channels comes from."""

    start: Int
    size: Int
    set_size: Int
    offsets: Table
    channel_stride: Int
    lowest: Int
    highest: Int


class ChannelCut(NamedTuple, Generic[Int]):
    """A loop over channels is cut into so many `blocks` of `size` steps. The last block may have fewer."""

    blocks: Int
    size: Int
    extent: Int
    stride: Int
    """Each step moves on by so many channels."""


_UNCUT = ChannelCut(blocks=1, size=1, extent=1, stride=0)


class ChannelBlocks(NamedTuple, Generic[Int, Table]):
    """The blocks are numbered along two nested loops, since a multiplier may have a loop of its own."""

    parameters: tuple[ParameterMap[Int, Table], ...]
    block_bytes: Int
    outer: ChannelCut[Int]
    inner: ChannelCut[Int]


def pack_block(
    k: Builder,
    frame: Frame,
    first: int,
    packer: Packer,
    blocks: ChannelBlocks[Value, Pointer],
    number: Value,
    packed: Pointer,
) -> None:
    """Packs the block of this `number`. The parameters are the launch's operands from `first` on."""
    outer, inner, lanes = blocks.outer, blocks.inner, packer.lanes
    outer_block = quotient(number, inner.blocks)
    inner_start = (number - outer_block * inner.blocks) * inner.size
    first_channel = outer_block * outer.size * outer.stride + inner_start * inner.stride
    length = k.minimum(inner.size, inner.extent - inner_start)
    for operand, (dtype, source) in enumerate(zip(packer.dtypes, blocks.parameters, strict=True), first):
        offsets = Pointer(source.offsets.address.held(), source.offsets.dtype)
        start = first_channel * source.channel_stride
        parameter = Pointer((frame.pointer(operand, dtype) + start).address.held(), dtype)
        destination = packed + source.start
        lowest, highest = (k.value(end - start, offsets.dtype, lanes) for end in (source.lowest, source.highest))
        with k.loop(source.size, step=lanes) as (index,):
            places = k.load(offsets.at(index), lanes)
            if packer.steps_back:  # and so does the set of weights for the last vector
                back = (-length & (lanes - 1)) * inner.stride * source.channel_stride
                places -= k.select(index >= length // lanes * source.set_size, back, 0)
            inside = k.clamp(places, lowest, highest)  # the last block may have fewer channels
            k.store(destination.at(index), widen(access.gather(k, parameter, inside), packed.dtype))


def pack_all(k: Builder, frame: Frame, packer: Packer, blocks: ChannelBlocks[Value, Pointer]) -> None:
    """Packs the parameters into the last operand. Only the channels decide its plan, so all image sizes share it."""
    with frame.tasks(), k.loop(blocks.outer.blocks * blocks.inner.blocks) as (number,):
        packed = frame.pointer(len(packer.dtypes), packer.compute) + number * blocks.block_bytes
        pack_block(k, frame, 0, packer, blocks, number, packed)


class ChannelSets(NamedTuple):
    """A tile has a `number` of sets of weights: one for each plane, or for each vector of its pattern of channels."""

    traversal: Traversal
    number: int
    step: int
    """So many channels lie between one plane, or one lane, and the next."""

    @staticmethod
    def of(plan: StencilPlan) -> ChannelSets:
        if plan.traversal.planar:
            return ChannelSets(plan.traversal, plan.sizes[PLANES], plan.strides[PLANES][CHANNEL_NUMBERS])
        return ChannelSets(plan.traversal, plan.scratch.period, plan.strides[INNER][CHANNEL_NUMBERS])

    def channels(self) -> Integers:
        """Returns, for each set and each of its lanes, the channel, counted from the tile's first."""
        traversal = self.traversal
        if traversal.planar:
            return counting(self.number)[:, None] * self.step
        elements = counting(self.number * traversal.lanes).reshape(-1, traversal.lanes)
        return (elements % traversal.channels if traversal.flat else elements) * self.step


def channel_cuts(plan: StencilPlan) -> list[ChannelCut[int]]:
    """Returns how the tiles cut each loop along which the weights change."""
    return [
        ChannelCut(plan.counts[dim], plan.sizes[dim], plan.extents[dim], plan.strides[dim][CHANNEL_NUMBERS])
        for dim in plan.channel_dims
    ]


def plan_blocks(
    plan: StencilPlan, dims: Shape, parameters: Sequence[Array]
) -> tuple[Packer, ChannelBlocks[int, Numbers]]:
    """The first parameter is the weight, whose taps lie along these `dims` of x."""
    sets, traversal, weight = ChannelSets.of(plan), plan.traversal, parameters[0]
    steps = tuple([weight.strides[2 + dims.index(dim)] if dim in dims else 0 for dim in traversal.dims])
    packings: list[ParameterMap[int, Numbers]] = []
    nbytes = 0
    for parameter in parameters:
        packings.append(_parameter_map(sets, None if packings else steps, parameter.shape, parameter.strides, nbytes))
        nbytes += packings[-1].size * traversal.itemsize
    dtypes = tuple([parameter.dtype for parameter in parameters])
    steps_back = traversal.tail == "steps_back" and plan.strides[INNER][CHANNEL_NUMBERS] != 0
    packer = Packer(dtypes, plan.requirements.compute, traversal.lanes, steps_back)
    cuts = channel_cuts(plan)
    outer, inner = [_UNCUT] * (2 - len(cuts)) + cuts
    return packer, ChannelBlocks(tuple(packings), nbytes, outer, inner)


def _plan_packing(
    sets: ChannelSets, tap_strides: Shape | None, shape: Shape, strides: Shape, start: int
) -> ParameterMap[int, Numbers]:
    """Returns the map of a weight with these strides along D, H and W, or else of a value for each channel."""
    offsets = sets.channels() * strides[0]
    if tap_strides is not None:
        offsets = offsets[:, None, :] + tap_numbers(sets.traversal, tap_strides)[:, None]
    lowest, highest = reach(shape, strides, 0)
    is_near = max(highest - lowest, np.abs(offsets).max()) < 2**31
    table = np.zeros(round_up(offsets.size, sets.traversal.lanes), np.int32 if is_near else np.int64)
    table[: offsets.size] = offsets.ravel()
    set_size, channel_stride = offsets[0].size, strides[0]
    return ParameterMap(start, table.size, set_size, table, channel_stride, lowest, highest)


_remembered_packing = lru_cache(maxsize=1024)(_plan_packing)


@opaque
def _parameter_map(sets: ChannelSets, *others: *tuple[Shape | None, Shape, Shape, int]) -> ParameterMap[int, Numbers]:
    is_large = sets.traversal.listed_taps * sets.number > _MOST_REMEMBERED_TAPS
    return (_plan_packing if is_large else _remembered_packing)(sets, *others)
