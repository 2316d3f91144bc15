"""Any window, large or adaptive, and any reduction: y[o] = the reduction of x over the real taps of o.

Bytes: x and y once each where windows do not overlap; overlapping ones read again through the caches. Each output's
real taps are found before the loop, and several threads share a long row. When a few outputs have very long windows,
as in global pooling, the longest axis is cut into pieces for separate blocks, and a second kernel merges those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._core import FLOATS, ITEMSIZE, Buffer, DType, Program, ceil_div, contiguous
from slidewin._cuda.accumulators import Accumulator, collapse, empty, empty_second, merge, norm, single
from slidewin._cuda.axes import (
    DeviceAxis,
    DivisorRule,
    argmax_term,
    average,
    average_in_range,
    device_window,
    divisor_for,
    real_taps,
    start_of,
)
from slidewin._cuda.formulas import evaluate, flattened
from slidewin._cuda.geometry import WIDTH, Geometry
from slidewin._cuda.lanes import Lanes, aligned, block_number, element_at, locate, offset_at, unravel, vector_at
from slidewin._cuda.launch import WARP, Integer, KernelCall, add_launch, fixed, fixed_if, next_power_of_two
from slidewin._cuda.values import LONG_SUM, combine_for, identity_of, masked_load, narrow, sum_dtype, value_range
from slidewin._ops.pool import Pool
from slidewin._ops.reductions import NORMS

WARPS = 4
CHUNK = 1024
"""Elements that a thread block loads in one step."""
ENOUGH_BLOCKS = 1024
SHORTEST_PIECE = 16
"""Steps of the loop, below which a window is not worth cutting."""
STEEPEST_POWER = 2**20
"""A greater finite p takes float64. A GPU's float32 quotient is off by up to 2 ulp, and the error is raised to p."""


class Chunk(NamedTuple):
    """What a thread block holds at once: taps along the width, outputs, and channels of each."""

    taps: tl.constexpr
    outputs: tl.constexpr
    vector: tl.constexpr


class WindowSplit(NamedTuple):
    """Each window is cut along `axis`, or -1 for none, into `pieces` of at most `taps` taps along each axis."""

    axis: tl.constexpr
    pieces: Integer
    taps: tuple[Integer, ...]


class OutputSpec(NamedTuple):
    """All that it takes to turn a whole window's partial result into an output, and to store that."""

    y_strides: tuple[Integer, ...] | None
    argmax_strides: tuple[Integer, ...] | None
    lanes: Lanes
    window: tuple[DeviceAxis, ...]
    divisor: DivisorRule | None
    accumulator: Accumulator


@triton.jit
def _write(
    y: tl.tensor, argmax: tl.tensor, partial: tl.tuple, output: tl.tuple, live: tl.tensor, spec: OutputSpec
) -> None:
    vector: tl.constexpr = partial[0].shape[1]
    value = partial[0]
    if spec.accumulator.combine == "norm":
        value = norm(partial, spec.accumulator.p)
    elif spec.accumulator.combine == "max" and not spec.accumulator.selects:
        for axis in tl.static_range(3):
            value = tl.where(real_taps(output[axis], spec.window[axis])[1] > 0, value, 0)
    if spec.accumulator.combine == "mean":
        value = average_in_range(partial, output, spec.window, spec.divisor)
    elif spec.divisor is not None:
        value = average(value, output, spec.window, spec.divisor)
    value = evaluate(spec.accumulator.finalize, value, None)
    if spec.accumulator.limits is not None:
        lowest, highest = [tl.full(value.shape, limit, value.dtype) for limit in spec.accumulator.limits]
        value = tl.minimum(tl.maximum(value, lowest), highest)
    tl.store(element_at(y, output, output, spec.y_strides, vector), narrow(value, y.dtype.element_ty), live)
    if argmax is not None:
        tl.store(
            element_at(argmax, output, output, spec.argmax_strides, vector),
            partial[1].to(argmax.dtype.element_ty),
            live,
        )


@triton.jit
def pool_looped_kernel(
    x: tl.tensor,
    y: tl.tensor,
    argmax: tl.tensor,
    x_strides: tl.tuple,
    spec: OutputSpec,
    chunk: Chunk,
    split: WindowSplit,
) -> None:
    """With more than one piece, `y` and `argmax` are scratch for the two halves of the partial results."""
    piece = block_number(spec.lanes) % split.pieces
    number = block_number(spec.lanes) // split.pieces * chunk.outputs + tl.arange(0, chunk.outputs)[:, None]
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

    offset = offset_at(corner, output, x_strides, chunk.vector)
    steps = [spec.window[axis].dilation * x_strides[axis] for axis in (0, 1, 2)]
    first_taps = tl.arange(0, chunk.taps)[:, None, None]
    partials = empty((chunk.taps, chunk.outputs, chunk.vector), spec.accumulator)
    for depth in range(split.taps[0]):
        for height in range(split.taps[1]):
            row = vector_at(x, offset + depth * steps[0] + height * steps[1], chunk.vector)[None, :, :]
            row_index = index + depth * spec.window[0].argmax_per_tap + height * spec.window[1].argmax_per_tap
            row_taps = tl.where(live & (depth < counts[0]) & (height < counts[1]), counts[2], 0)
            for width in range(0, split.taps[2], chunk.taps):
                tap = width + first_taps
                real = tap < row_taps[None, :, :]
                value = masked_load(row + tap * aligned(steps[2], chunk.vector), real, spec.accumulator.identity)
                tap_index = row_index[None, :, :] + tap * spec.window[2].argmax_per_tap
                partials = merge(partials, single(value, tap_index, real, spec.accumulator), spec.accumulator)

    partial = collapse(partials, spec.accumulator)
    if split.axis < 0:
        _write(y, argmax, partial, output, live, spec)
    else:
        slot = (piece * spec.lanes.total + number) * chunk.vector
        tl.store(vector_at(y, slot, chunk.vector), partial[0], live)
        tl.store(vector_at(argmax, slot, chunk.vector), partial[1], live)


@triton.jit
def merge_pieces_kernel(
    firsts: tl.tensor,
    seconds: tl.tensor,
    y: tl.tensor,
    argmax: tl.tensor,
    spec: OutputSpec,
    chunk: Chunk,
    count: tl.tensor,
) -> None:
    output, live = locate(spec.lanes, chunk.outputs)
    number = block_number(spec.lanes) * chunk.outputs + tl.arange(0, chunk.outputs)[:, None]
    piece = tl.arange(0, chunk.taps)[:, None, None]
    slot = (piece * spec.lanes.total + number[None, :, :]) * chunk.vector + tl.arange(0, chunk.vector)[None, None, :]
    real = (piece < count) & live[None, :, :]
    first = masked_load(firsts + slot, real, spec.accumulator.identity)
    second = masked_load(seconds + slot, real, empty_second(spec.accumulator.combine))
    _write(y, argmax, collapse((first, second), spec.accumulator), output, live, spec)


def _partial_dtypes(op: Pool, geometry: Geometry, terms: int) -> tuple[DType, DType]:
    """Of the two halves of a partial result. `terms` is how many elements one thread merges in a row."""
    reduction = op.definition
    if op.reduction in NORMS:
        needs_float64 = op.p < 1 or STEEPEST_POWER < op.p < math.inf
        dtype = sum_dtype(op.dtype, terms > LONG_SUM or needs_float64)
        return dtype, dtype
    if combine_for(op) == "mean":
        dtype = sum_dtype(op.dtype, terms > LONG_SUM)
        return dtype, dtype
    if reduction.combine == "sum":
        first = sum_dtype(op.dtype, terms > LONG_SUM or reduction.in_float64)
    elif op.dtype in FLOATS:
        first = sum_dtype(op.dtype, reduction.in_float64)
    else:
        first = "int32" if ITEMSIZE[op.dtype] < 4 else op.dtype
    return first, "int64" if geometry.reach >= 2**30 else "int32"


def _accumulator(op: Pool, partial_dtypes: tuple[DType, DType]) -> Accumulator:
    reduction, is_norm = op.definition, op.reduction in NORMS
    limits = None
    if reduction.combine == "sum" and op.dtype not in FLOATS:
        limits = fixed(value_range(op.dtype))
    combine = combine_for(op)
    return Accumulator(
        combine=combine,
        map=None if is_norm else flattened(reduction.map, op.p),
        finalize=None if is_norm else flattened(reduction.finalize, op.p),
        selects=reduction.selects,
        first_type=getattr(tl, partial_dtypes[0]),
        second_type=getattr(tl, partial_dtypes[1]),
        identity=fixed(identity_of(op.dtype, combine)),
        with_argmax=op.argmax is not None,
        p=op.p,
        limits=limits,
    )


def _chunk(geometry: Geometry, taps: list[int], outputs: int, vector: int) -> Chunk:
    threads, row = WARPS * WARP, next_power_of_two(taps[WIDTH])
    width = geometry.axes[WIDTH]
    if not geometry.channels_last and (width.adaptive or width.stride > 1 or width.outputs == 1):
        # Threads share a row, to coalesce, but few enough that each takes several steps before they are merged.
        at_once = min(row, max(8, next_power_of_two(math.prod(taps)) // 8), CHUNK if outputs < WARP else CHUNK // 4)
        return Chunk(at_once, min(CHUNK // at_once, threads), 1)
    if outputs < WARP:
        at_once = min(row, WARP)
        return Chunk(at_once, min(CHUNK // (at_once * vector), threads), vector)
    return Chunk(min(row, 4), threads, vector)


def _split(taps: Sequence[int], chunk: Chunk, blocks: int) -> tuple[WindowSplit, int, int]:
    """Cut the longest axis, if that gives idle multiprocessors work. Also the pieces, and the loop's steps in each."""
    taps, steps = list(taps), [*taps[:WIDTH], ceil_div(taps[WIDTH], chunk.taps)]
    longest = steps.index(max(steps))
    wanted = max(1, min(ENOUGH_BLOCKS // blocks, math.prod(steps) // SHORTEST_PIECE, steps[longest]))
    steps[longest] = ceil_div(steps[longest], wanted)
    piece_taps = min(taps[longest], steps[longest] * (chunk.taps if longest == WIDTH else 1))
    pieces = ceil_div(taps[longest], piece_taps)
    taps[longest] = piece_taps
    bounds = tuple(fixed_if(size == 1, size) for size in taps)
    split = WindowSplit(fixed(longest if pieces > 1 else -1), fixed_if(pieces == 1, pieces), bounds)
    return split, pieces, math.prod(steps)


def lower(program: Program[KernelCall], op: Pool, geometry: Geometry, operands: Sequence[Buffer | None]) -> None:
    """`operands` are x, y, and the argmax or None."""
    geometry = geometry.with_whole_axes_joined()
    (x,), (y, argmax) = geometry.inputs, geometry.outputs
    vector = min(geometry.channel_width(), 4 if op.reduction in NORMS or argmax else 8)
    lanes = geometry.lanes(geometry.out_shape[:3], vector)
    taps = [min(axis.size, ceil_div(axis.length, axis.dilation)) for axis in geometry.axes]

    chunk = _chunk(geometry, taps, lanes.total, vector)
    blocks = ceil_div(lanes.total, chunk.outputs)
    split, pieces, steps = _split(taps, chunk, blocks)

    partial_dtypes = _partial_dtypes(op, geometry, steps)
    window = device_window(geometry, argmax, unrolled=False)
    spec = OutputSpec(
        geometry.strides(y), geometry.strides(argmax), lanes, window, divisor_for(op), _accumulator(op, partial_dtypes)
    )
    arguments = (geometry.strides(x), spec, fixed(chunk), split)
    launch = functools.partial(add_launch, program, reach=geometry.reach)
    if pieces == 1:
        launch(pool_looped_kernel, operands, arguments, blocks=blocks, warps=WARPS)
        return

    halves = [program.temporary(contiguous(dtype, (pieces, lanes.total, vector))) for dtype in partial_dtypes]
    launch(pool_looped_kernel, (operands[0], *halves), arguments, blocks=blocks * pieces, warps=WARPS)
    at_once = WARP if pieces <= WARP else ENOUGH_BLOCKS
    merged = Chunk(at_once, max(1, CHUNK // (at_once * vector)), vector)
    blocks = ceil_div(lanes.total, merged.outputs)
    launch(merge_pieces_kernel, (*halves, *operands[1:]), (spec, fixed(merged), pieces), blocks=blocks, warps=2 * WARPS)
