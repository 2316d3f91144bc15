"""In the gradients of a depthwise correlation, with i = o s - before + t d, each pair of an input and a tap gives

    dx[i] += weight[t] dy[o]        dweight[t] += x[i] dy[o]        and dbias is the sum of dy.

Bytes: x, dy and dx, once each, when the window is small and the multiplier is 1; otherwise dx is a pass of its own.
A warp walks over tiles of the same channels, keeps its sums in registers and leaves them in its own slot, for
`add_slots_kernel` to total. Before all this, an activation costs one pass that writes its input's gradient.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._core import Buffer, Form, arithmetic_type, ceil_div, contiguous
from slidewin._cuda.correlation import WEIGHT_REGISTERS, lower_correlation
from slidewin._cuda.elementwise import lower_fill
from slidewin._cuda.geometry import CHANNEL, DEPTH, HEIGHT, MULTIPLIER, WIDTH, WindowGeometry, conv_geometry
from slidewin._cuda.lanes import Lanes, block_number, lanes_over, unravel
from slidewin._cuda.launch import WARP, CudaProgram, KernelCall, fixed, next_power_of_two
from slidewin._cuda.schedule import Schedule
from slidewin._cuda.slots import entry_count, lower_add_slots
from slidewin._cuda.tiles import (
    columns_inside,
    cursor_at,
    filled,
    load_row,
    row_inside,
    source_corner,
    store_row,
    target_corner,
    zip_columns,
)
from slidewin._cuda.tiling import (
    SMALL_WINDOW,
    Patch,
    RegisterTiling,
    TileGrid,
    backward_register_limit,
    choose_tiles,
    patch,
    unrolled_taps,
)
from slidewin._cuda.values import multiply_add, sum_type
from slidewin._cuda.weights import WeightLayout, correlate, load_weights, packed, tap_number, weight_layout
from slidewin._graph.step import Step
from slidewin._ops.conv import Conv, ConvGradient

MAX_WARPS = 4096
"""Slots are added until this many warps have work, which bounds the scratch whatever the batch."""
TAP_REGISTERS = 40
"""The sums of a weight's gradient may take so many registers, together with any weights for dx."""
LINE_BYTES = 128
"""With channels last, a warp spans at most one cache line of channels, and takes several tiles at once."""
SLOT = MULTIPLIER + 1
"""This is the last axis of `WarpWalk.blocks`."""


class WarpWalk(NamedTuple):
    """A warp is `warp_width` vectors of channels wide, and takes `steps` groups of tiles.

    `blocks` spans the rounds of each axis, the sets of channels, the multiplier and the slots.
    """

    blocks: Lanes
    tiles: Lanes
    steps: int
    channels: int
    warp_width: tl.constexpr
    padded_taps: tl.constexpr


class SlotLayout(NamedTuple):
    """A slot has `size` entries: any sums for the weight, and from `bias_first` on any for the bias."""

    size: int
    bias_first: int
    has_weight: tl.constexpr
    has_bias: tl.constexpr


@triton.jit
def _real_pairs(inputs_real: tl.tuple, dy_real: tl.tuple, column_sources: tl.tuple) -> tl.tuple:
    """Returns, for each column of x and each tap, whether both x and the dy that it meets lie in their tensors."""
    pairs: tl.tuple = ()
    for column in tl.static_range(len(inputs_real)):
        pairs += ([inputs_real[column] & dy_real[source] for source in column_sources[column]],)
    return pairs


@triton.jit
def _add_to_tap_row(
    sums: tl.tuple,
    inputs: tl.tuple,
    dy_row: tl.tuple,
    rows_real: tl.tensor,
    pairs_real: tl.tuple,
    column_sources: tl.tuple,
) -> tl.tuple:
    """Adds x dy to one row of taps. Pairs outside a tensor are left out, since 0 times a NaN is not 0."""
    updated: tl.tuple = ()
    for tap in tl.static_range(len(sums)):
        total = sums[tap]
        for column in tl.static_range(len(inputs)):
            if column_sources[column][tap] >= 0:
                more = multiply_add(inputs[column], dy_row[column_sources[column][tap]], total)
                total = tl.where(pairs_real[column][tap], more, total)
        updated += (tl.where(rows_real, total, sums[tap]),)
    return updated


@triton.jit
def _sum_over_threads(sums: tl.tensor, warp_width: tl.constexpr) -> tl.tensor:
    """Returns the totals over the threads that share channels, as a column with one row a channel."""
    totals = tl.sum(tl.reshape(sums, (sums.shape[0] // warp_width, warp_width, sums.shape[1])), 0)
    return tl.reshape(totals, (warp_width * sums.shape[1], 1))


@triton.jit
def _weight_totals(weight_sums: tl.tuple, warp_width: tl.constexpr, padded: tl.constexpr) -> tl.tensor:
    """Returns the totals of all taps as (channels, `padded` taps), for a single store."""
    totals: tl.tuple = ()
    for row in tl.static_range(len(weight_sums)):
        for column in tl.static_range(len(weight_sums[row])):
            totals += (_sum_over_threads(weight_sums[row][column], warp_width),)
    return zip_columns(totals + (totals[0],) * (padded - len(totals)))


@triton.jit
def conv_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    slots: tl.tensor,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    dx_strides: tl.tuple,
    walk: WarpWalk,
    tiling: RegisterTiling,
    bias_patch: Patch,
    layout: WeightLayout,
    in_slot: SlotLayout,
    total_type: tl.constexpr,
) -> None:
    """`bias_patch` is a tile's share of dy for the bias: the shares cover dy once, while the sources overlap."""
    vector: tl.constexpr = tiling.target.vector
    depth, height, width, channel_set, copy, slot = unravel(block_number(walk.blocks), walk.blocks)
    rounds = (depth, height, width)
    thread = tl.arange(0, 32)[:, None]
    group = channel_set if walk.warp_width == 1 else channel_set * walk.warp_width + thread % walk.warp_width
    has_channel = group * vector < walk.channels
    if dx is not None:
        weights = load_weights(weight, tl.where(has_channel, group * vector, 0), rounds, tiling, layout)
    zero = tl.full((32, vector), 0, total_type)
    weight_sums = filled(zero, tiling.axes[0].taps * tiling.axes[1].taps, tiling.axes[2].taps)
    bias_sum = zero

    for step in range(slot * walk.steps, (slot + 1) * walk.steps):
        number = step * (32 // walk.warp_width) + thread // walk.warp_width
        live = has_channel & (number < walk.tiles.total)
        place = unravel(number, walk.tiles)
        tile = (place[0], place[1], place[2], group, copy, place[5])
        corner = target_corner(tile, tiling)
        dy_reader = cursor_at(dy, dy_strides, tile, source_corner(tile, rounds, tiling), live, tiling.source)
        if in_slot.has_weight:
            x_reader = cursor_at(x, x_strides, tile, corner, live, tiling.target)
            inputs = [load_row(x_reader, at, tiling.target, 0) for at in tiling.target.rows]
            rows_real = [row_inside(x_reader, at, tiling.target) for at in tiling.target.rows]
            pairs_real = _real_pairs(
                columns_inside(x_reader, tiling.target), columns_inside(dy_reader, tiling.source), tiling.column_sources
            )
        dx_sums = filled(zero, len(tiling.target.rows), tiling.axes[2].tile)

        for row in tl.static_range(len(tiling.source.rows)):
            dy_row = load_row(dy_reader, tiling.source.rows[row], tiling.source, 0)
            if dx is not None:
                dx_sums = correlate(dx_sums, dy_row, weights, tiling.row_taps[row], tiling.column_sources)
            if in_slot.has_weight:
                row_real = row_inside(dy_reader, tiling.source.rows[row], tiling.source)
                updated: tl.tuple = ()
                for tap in tl.static_range(len(weight_sums)):
                    sums = weight_sums[tap]
                    for target_row in tl.static_range(len(inputs)):
                        if tiling.row_taps[row][target_row] == tap:
                            real = row_real & rows_real[target_row]
                            sums = _add_to_tap_row(
                                sums, inputs[target_row], dy_row, real, pairs_real, tiling.column_sources
                            )
                    updated += (sums,)
                weight_sums = updated

        if dx is not None:
            writer = cursor_at(dx, dx_strides, tile, corner, live, tiling.target)
            for row in tl.static_range(len(dx_sums)):
                store_row(writer, tiling.target.rows[row], tiling.target, dx_sums[row])
        if in_slot.has_bias:  # this comes last, when the registers of dx are free again
            share = [tile[axis] * tiling.axes[axis].step for axis in (0, 1, 2)]
            bias_reader = cursor_at(dy, dy_strides, tile, share, live, bias_patch)
            for row in tl.static_range(len(bias_patch.rows)):
                dy_share = load_row(bias_reader, bias_patch.rows[row], bias_patch, 0)
                for column in tl.static_range(len(dy_share)):
                    bias_sum += dy_share[column]

    channel = channel_set * walk.warp_width * vector + tl.arange(0, walk.warp_width * vector)[:, None]
    entries = slots + slot * in_slot.size + channel * layout.multiplier + copy
    if in_slot.has_weight:
        unrolled = tl.arange(0, walk.padded_taps)[None, :]
        taps = tap_number(rounds, unrolled // tiling.axes[2].taps, unrolled % tiling.axes[2].taps, tiling, layout)
        mask = (channel < walk.channels) & (unrolled < len(weight_sums) * tiling.axes[2].taps)
        pointers = entries + taps * (walk.channels * layout.multiplier)
        tl.store(pointers, _weight_totals(weight_sums, walk.warp_width, walk.padded_taps), mask)
    if in_slot.has_bias:
        in_first_round = (channel < walk.channels) & (depth + height + width == 0)
        tl.store(entries + in_slot.bias_first, _sum_over_threads(bias_sum, walk.warp_width), in_first_round)


def _can_fuse_dx(op: Conv, geometry: WindowGeometry) -> bool:
    """Whether a thread can hold every weight beside its gradient. With channels first, a warp shares its weights."""
    taps = math.prod(unrolled_taps(geometry.axes, backward=True))
    registers = 2 * taps if geometry.channels_last else taps
    return op.filters == 1 and taps == op.window.taps and registers <= TAP_REGISTERS


def _parameter_tiles(op: Conv, geometry: WindowGeometry) -> TileGrid:
    """These tiles decide the order of the sums, so they are the same whether or not dx is fused."""
    taps = math.prod(unrolled_taps(geometry.axes, backward=True))
    is_small = taps <= SMALL_WINDOW
    if geometry.channels_last and not is_small:  # each row of the window then has its own warps, and whole vectors
        targets, tap_registers = 16, WEIGHT_REGISTERS
    else:
        takes_more = geometry.channels_last or geometry.itemsize == 2  # for addresses, or for values still packed
        targets = 16 if taps <= (9 if takes_more else SMALL_WINDOW) else 8
        tap_registers = TAP_REGISTERS // 2 if _can_fuse_dx(op, geometry) else TAP_REGISTERS
    schedule = Schedule(narrows_vectors=is_small)
    return choose_tiles(geometry, targets, schedule, backward=True, tap_registers=tap_registers, min_threads=0)


def _lower_parameter_gradients(program: CudaProgram, step: Step[ConvGradient], dy: Buffer, dx: Buffer | None) -> None:
    """Appends the pass that fills the slots, and any `dx` with them, and then the sums of the slots."""
    op = step.op.conv
    x, weight = step.inputs[1:3]
    _, dweight, dbias = step.op.arrange(step.outputs)
    geometry = conv_geometry(op, (x, step.output if step.op.wants_x else None), (dy,))
    tiles = _parameter_tiles(op, geometry)
    tiling, vector, channels = tiles.tiling, tiles.vector, geometry.others[0]

    shares = [along.step.value for along in tiling.axes]
    bias_patch = patch(geometry.out_shape, list(map(range, shares)), tiling.source.alignment.value, vector)
    counts = tuple(map(max, tiles.counts, map(ceil_div, geometry.out_shape, shares))) if dbias else tiles.counts
    walked = [axis for axis in geometry.order if axis not in (CHANNEL, MULTIPLIER)]
    lanes = lanes_over((*counts, *geometry.others), walked)

    warp_width = 1
    if geometry.channels_last:
        warp_width = min(WARP, LINE_BYTES // (vector * geometry.itemsize), next_power_of_two(channels // vector))
    rounds = [axis.size // along.taps.value for axis, along in zip(geometry.axes, tiling.axes, strict=True)]
    per_slot = (*rounds, ceil_div(channels, warp_width * vector), op.filters)
    groups = ceil_div(lanes.total, WARP // warp_width)
    walk_steps = ceil_div(groups, max(1, MAX_WARPS // math.prod(per_slot)))
    slots = ceil_div(groups, walk_steps)
    inner = [axis for axis in (WIDTH, HEIGHT, DEPTH, MULTIPLIER) if per_slot[axis] > 1]
    blocks = lanes_over((*per_slot, slots), [*inner, CHANNEL, SLOT])

    padded_taps = next_power_of_two(op.window.taps // math.prod(rounds))
    in_slot = SlotLayout(entry_count(dweight) + entry_count(dbias), entry_count(dweight), bool(dweight), bool(dbias))
    sums = program.temporary(contiguous(arithmetic_type(op.dtype), (slots, in_slot.size)))
    operands = (dy, x, dx and packed(program, weight, geometry.channels_last), dx, sums)
    arguments = (
        *map(geometry.strides, (geometry.outputs[0], geometry.inputs[0], dx and geometry.inputs[1])),
        WarpWalk(blocks, lanes, walk_steps, channels, fixed(warp_width), fixed(padded_taps)),
        tiling,
        bias_patch,
        weight_layout(op, geometry, tiling),
        in_slot,
        sum_type(x.dtype),
    )
    reach = max(tiles.reach, slots * in_slot.size, slots * walk_steps * WARP)
    limit = backward_register_limit(geometry)
    program.add(KernelCall(conv_backward_kernel, operands, arguments, blocks.total, reach, 1, most_registers=limit))
    lower_add_slots(program, sums, dweight, dbias)


def lower_conv_gradient(program: CudaProgram, step: Step[ConvGradient]) -> None:
    op, conv = step.op, step.op.conv
    dy, x, *parameters = step.inputs
    if 0 in dy.shape:
        for result in step.outputs:
            if 0 not in result.shape:
                lower_fill(program, result, 0)
        return
    dz = dy  # the gradient of the activation's input
    if conv.activation is not None:
        dz = program.temporary(Form(arithmetic_type(conv.dtype), conv.out_shape, conv.order))
        lower_correlation(program, conv, x, parameters, dz, dy=dy)
    dx = step.output if op.wants_x else None
    wants_parameters = op.wants_weight or op.wants_bias
    may_fuse = wants_parameters and program.schedule.fuses_dx
    if dx is not None and not (may_fuse and _can_fuse_dx(conv, conv_geometry(conv, (x, dx), (dz,)))):
        lower_correlation(program, conv, dz, parameters, dx, backward=True)
        dx = None
    if wants_parameters:
        _lower_parameter_gradients(program, step, dz, dx)
