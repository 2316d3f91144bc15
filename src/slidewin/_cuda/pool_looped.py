"""The looped pool takes any window and any reduction: y[o] = the reduction of x over the real taps of o.

Bytes: x and y once each where windows do not overlap; overlapping ones read again through the caches. Each output's
real taps are found before the loop, and several threads share a long row. When a few outputs have very long windows,
as in global pooling, the longest axis is cut into pieces for separate blocks, and a second kernel merges those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._core import ceil_div, contiguous
from slidewin._cuda import accumulators
from slidewin._cuda.accumulators import Accumulator, collapse, empty, empty_second, finish, merge, single
from slidewin._cuda.axes import DeviceAxis, argmax_term, device_window, real_taps, start_of
from slidewin._cuda.geometry import WIDTH, WindowGeometry
from slidewin._cuda.lanes import Lanes, aligned, block_number, element_at, locate, offset_at, unravel, vector_at
from slidewin._cuda.launch import (
    THREADS,
    WARP,
    WARPS,
    CudaProgram,
    Integer,
    KernelCall,
    fixed,
    fixed_if,
    next_power_of_two,
)
from slidewin._cuda.values import LONG_SUM, masked_load, narrow
from slidewin._ops.pool import Pool
from slidewin._ops.reductions import NORMS

BLOCK_ELEMENTS = 1024
"""A thread block loads so many elements in one step."""
ENOUGH_BLOCKS = 1024
"""Windows are cut into pieces until so many thread blocks have work, which is several for each multiprocessor."""
SHORTEST_PIECE = 16
"""A piece takes at least so many steps of the loop, or it would not be worth its merging."""


class BlockShape(NamedTuple):
    """A thread block holds so many taps along the width, outputs, and channels of each output at once."""

    taps: tl.constexpr
    outputs: tl.constexpr
    vector: tl.constexpr


class WindowSplit(NamedTuple):
    """Each window is cut along `axis`, or -1 for none, into `pieces` of at most `taps` taps along each axis."""

    axis: tl.constexpr
    pieces: Integer
    taps: tuple[Integer, ...]


class OutputSpec(NamedTuple):
    """This is all that it takes to turn a whole window's partial result into an output, and to store that."""

    y_strides: tuple[Integer, ...] | None
    argmax_strides: tuple[Integer, ...] | None
    lanes: Lanes
    window: tuple[DeviceAxis, ...]
    accumulator: Accumulator


@triton.jit
def _write(
    y: tl.tensor, argmax: tl.tensor, partial: tl.tuple, output: tl.tuple, live: tl.tensor, spec: OutputSpec
) -> None:
    vector: tl.constexpr = partial[0].shape[1]
    value = finish(partial, output, spec.window, spec.accumulator)
    tl.store(element_at(y, output, output, spec.y_strides, vector), narrow(value, y.dtype.element_ty), live)
    if argmax is not None:
        pointers = element_at(argmax, output, output, spec.argmax_strides, vector)
        tl.store(pointers, partial[1].to(argmax.dtype.element_ty), live)


@triton.jit
def pool_looped_kernel(
    x: tl.tensor,
    y: tl.tensor,
    argmax: tl.tensor,
    x_strides: tl.tuple,
    spec: OutputSpec,
    block: BlockShape,
    split: WindowSplit,
) -> None:
    """With more than one piece, `y` and `argmax` are scratch for the two halves of the partial results."""
    piece = block_number(spec.lanes) % split.pieces
    number = block_number(spec.lanes) // split.pieces * block.outputs + tl.arange(0, block.outputs)[:, None]
    output, live = unravel(number, spec.lanes), number < spec.lanes.total
    corner: tl.tuple = ()
    counts: tl.tuple = ()
    index = number * 0
    for axis in tl.static_range(3):
        first, count = real_taps(output[axis], spec.window[axis])
        if axis == split.axis:
            first, count = first + piece * split.taps[axis], count - piece * split.taps[axis]
        corner += (start_of(output[axis], spec.window[axis]) + first * spec.window[axis].dilation,)
        index += argmax_term(output[axis], first, spec.window[axis])
        counts += (tl.minimum(count, split.taps[axis]),)

    offset = offset_at(corner, output, x_strides, block.vector)
    steps = [spec.window[axis].dilation * x_strides[axis] for axis in (0, 1, 2)]
    first_taps = tl.arange(0, block.taps)[:, None, None]
    partials = empty((block.taps, block.outputs, block.vector), spec.accumulator)
    for depth in range(split.taps[0]):
        for height in range(split.taps[1]):
            row = vector_at(x, offset + depth * steps[0] + height * steps[1], block.vector)[None, :, :]
            row_index = index + depth * spec.window[0].argmax_per_tap + height * spec.window[1].argmax_per_tap
            row_taps = tl.where(live & (depth < counts[0]) & (height < counts[1]), counts[2], 0)
            for width in range(0, split.taps[2], block.taps):
                tap = width + first_taps
                real = tap < row_taps[None, :, :]
                value = masked_load(row + tap * aligned(steps[2], block.vector), real, spec.accumulator.identity)
                tap_index = row_index[None, :, :] + tap * spec.window[2].argmax_per_tap
                element = single(value, tap_index, real, spec.accumulator)
                partials = merge(partials, element, spec.accumulator, may_be_empty=True)

    partial = collapse(partials, spec.accumulator)
    if split.axis < 0:
        _write(y, argmax, partial, output, live, spec)
    else:
        slot = (piece * spec.lanes.total + number) * block.vector
        tl.store(vector_at(y, slot, block.vector), partial[0], live)
        tl.store(vector_at(argmax, slot, block.vector), partial[1], live)


@triton.jit
def merge_pieces_kernel(
    firsts: tl.tensor,
    seconds: tl.tensor,
    y: tl.tensor,
    argmax: tl.tensor,
    spec: OutputSpec,
    block: BlockShape,
    count: tl.tensor,
) -> None:
    output, live = locate(spec.lanes, block.outputs)
    number = block_number(spec.lanes) * block.outputs + tl.arange(0, block.outputs)[:, None]
    piece = tl.arange(0, block.taps)[:, None, None]
    slot = (piece * spec.lanes.total + number[None, :, :]) * block.vector + tl.arange(0, block.vector)[None, None, :]
    real = (piece < count) & live[None, :, :]
    first = masked_load(firsts + slot, real, spec.accumulator.identity)
    second = masked_load(seconds + slot, real, empty_second(spec.accumulator.combine))
    _write(y, argmax, collapse((first, second), spec.accumulator), output, live, spec)


def _block_shape(geometry: WindowGeometry, taps: list[int], outputs: int, vector: int) -> BlockShape:
    threads, row = THREADS.value, next_power_of_two(taps[WIDTH])
    width = geometry.axes[WIDTH]
    if not geometry.channels_last and (width.adaptive or width.stride > 1 or width.outputs == 1):
        # Threads share a row, to coalesce, but few enough that each takes several steps before they are merged.
        most = BLOCK_ELEMENTS if outputs < WARP else BLOCK_ELEMENTS // 4
        at_once = min(row, max(8, next_power_of_two(math.prod(taps)) // 8), most)
        return BlockShape(at_once, min(BLOCK_ELEMENTS // at_once, threads), 1)
    if outputs < WARP:
        at_once = min(row, WARP)
        return BlockShape(at_once, min(BLOCK_ELEMENTS // (at_once * vector), threads), vector)
    return BlockShape(min(row, 4), threads, vector)


def _split(taps: Sequence[int], block: BlockShape, blocks: int) -> tuple[WindowSplit, int, int]:
    """Cuts the longest axis, if that gives idle multiprocessors work. Also returns the pieces, and each's steps."""
    taps, steps = list(taps), [*taps[:WIDTH], ceil_div(taps[WIDTH], block.taps)]
    longest = steps.index(max(steps))
    wanted = max(1, min(ENOUGH_BLOCKS // blocks, math.prod(steps) // SHORTEST_PIECE, steps[longest]))
    steps[longest] = ceil_div(steps[longest], wanted)
    piece_taps = min(taps[longest], steps[longest] * (block.taps if longest == WIDTH else 1))
    pieces = ceil_div(taps[longest], piece_taps)
    taps[longest] = piece_taps
    bounds = tuple(fixed_if(size == 1, size) for size in taps)
    split = WindowSplit(fixed(longest if pieces > 1 else -1), fixed_if(pieces == 1, pieces), bounds)
    return split, pieces, math.prod(steps)


def lower(program: CudaProgram, op: Pool, geometry: WindowGeometry) -> None:
    geometry = geometry.with_whole_axes_joined()
    (x,), (y, argmax) = geometry.inputs, geometry.outputs
    vector = min(geometry.channel_width(), 4 if op.reduction in NORMS or argmax else 8)
    lanes = geometry.lanes(geometry.out_shape[:3], vector)
    taps = [min(axis.size, ceil_div(axis.length, axis.dilation)) for axis in geometry.axes]

    block = _block_shape(geometry, taps, lanes.total, vector)
    blocks = ceil_div(lanes.total, block.outputs)
    split, pieces, steps = _split(taps, block, blocks)

    reach = geometry.reach
    dtypes = accumulators.partial_dtypes(op, steps > LONG_SUM, index="int64" if reach >= 2**30 else "int32")
    accumulator = accumulators.accumulator_for(op, dtypes)
    window = device_window(geometry, argmax, unrolled=False)
    spec = OutputSpec(geometry.strides(y), geometry.strides(argmax), lanes, window, accumulator)
    arguments = (geometry.strides(x), spec, fixed(block), split)
    if pieces == 1:
        program.add(KernelCall(pool_looped_kernel, (x, y, argmax), arguments, blocks, reach))
        return

    halves = [program.temporary(contiguous(dtype, (pieces, lanes.total, vector))) for dtype in dtypes]
    program.add(KernelCall(pool_looped_kernel, (x, *halves), arguments, blocks * pieces, reach))
    at_once = WARP if pieces <= WARP else ENOUGH_BLOCKS
    block = BlockShape(at_once, max(1, BLOCK_ELEMENTS // (at_once * vector)), vector)
    blocks = ceil_div(lanes.total, block.outputs)
    operands = (*halves, y, argmax)
    program.add(KernelCall(merge_pieces_kernel, operands, (spec, fixed(block), pieces), blocks, reach, 2 * WARPS))
