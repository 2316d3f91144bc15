"""The weight's gradient by Winograd's method, in which the tile of dy takes the part of the filter.

    dweight = WEIGHTᵀ Σ_tiles (OUTPUTᵀ dy) * (INPUT x)

The sum over the tiles is a matrix product for each point. One more sums the tiles' *energies*, Σ dy² Σ x², whose
root says how large the rounding errors are. Gradients that are far smaller, as where a huge x lies beside a masked dy,
are summed plainly instead. So are those that are not finite.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Buffer, Form, Loop, ceil_div, contiguous, views
from slidewin._cpu.dense.lowering import lower_batched_product
from slidewin._cpu.dense.winograd import tiles
from slidewin._cpu.dense.winograd.transforms import (
    ARITHMETIC,
    PaddedImage,
    PaddedWindows,
    Position,
    TransformSchedule,
    transformed_tile,
)
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Target, Value, access, tree_reduce
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._cpu.rows.clear import lower_clear
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.rows.pointwise import lower_pointwise
from slidewin._graph.step import Fusion, Step
from slidewin._ops.attention import BatchedProduct
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import operand
from slidewin._ops.winograd import TAPS, points_of, transforms

SUMS, RESULT, X, DY = range(4)
"""These are the last launch's operands."""

_LEAST_SHARE = 2.0**-10
"""Each filter's gradients, and each tap's, must have this share of the energy that independent x and dy would give."""
_CYCLES_PER_VECTOR = 4
"""Transforming the gradient back takes so many cycles for each vector that it reads."""


class FinishArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    """It covers the channels."""
    filters: Int
    point_pitch: Int
    tap_pitch: Int
    samples: Int
    x: PaddedImage[Int]
    dy: PaddedImage[Int]


def finish_weight_gradient(k: Builder, frame: Frame, schedule: TransformSchedule, args: FinishArguments[Value]) -> None:
    """Adds a piece's gradient to the result. Lanes are filters, and its scratch holds a zero."""
    size, lanes = schedule.size, schedule.lanes
    frame.scratch.of(ARITHMETIC)[0] = 0
    with each_tile(k, frame, args.grid) as tile, k.loop(args.filters, step=lanes) as (first,):
        sums, result = (frame.pointer(each, ARITHMETIC).at(first) + tile.offset(each) for each in (SUMS, RESULT))
        count, places = (
            k.minimum(args.filters - first, lanes),
            k.ladder(sums, args.point_pitch, range(points_of(size) + 1)),
        )
        *products, energy = access.load_each(k, list(places), lanes, count, None)
        taps = list(transformed_tile(k, [transforms(size).weight.T], products))
        is_safe = _are_precise(k, taps, energy * (_LEAST_SHARE / points_of(size)))
        plainly = partial(_summed_plainly, k, frame, schedule, args, tile.origin(0), first, count)
        taps = k.branch(is_safe, partial(list, taps), plainly, likely=True)
        targets = list(k.ladder(result, args.tap_pitch, range(TAPS * TAPS)))
        totals = map(Value.__add__, access.load_each(k, targets, lanes, count, None), taps)
        access.store_each(k, targets, list(totals), count, None)


def _are_precise(k: Builder, taps: Sequence[Value], least: Value) -> Value:
    """Whether the squares reach `least` in the mean: those of each filter's taps, and those of each tap's filters.

    Where `least` is 0 it may have underflowed, and only zeros pass.
    """
    squares = [tap * tap for tap in taps]
    by_filter = tree_reduce(operator.add, squares)
    is_zero = tree_reduce(k.maximum, list(map(abs, taps))).equals(0)
    is_good = (by_filter >= least * len(taps)) & (by_filter < math.inf) & ((least > 0) | is_zero)
    weakest_tap = tree_reduce(k.minimum, [_total(k, each) for each in squares])
    return ~k.any(~is_good) & (weakest_tap >= _total(k, least))


def _total(k: Builder, vector: Value) -> Value:
    return k.reduce_each(lambda a, b: (a[0] + b[0],), [(vector,)])[0]


def _summed_plainly(
    k: Builder,
    frame: Frame,
    schedule: TransformSchedule,
    args: FinishArguments[Value],
    channel: Value,
    first_filter: Value,
    count: Value,
) -> Sequence[Value]:
    """Each row is summed apart, so that errors stay small."""
    dtype, lanes, (height, width) = schedule.dtype, schedule.lanes, args.dy.lengths
    x, dy = frame.pointer(X, dtype).at(channel), frame.pointer(DY, dtype).at(first_filter)
    totals = [k.variable(0, ARITHMETIC, lanes) for _ in range(TAPS * TAPS)]
    with k.loop(args.samples) as (sample,), k.loop(height) as (top,):
        sums = [k.variable(0, ARITHMETIC, lanes) for _ in totals]
        with k.loop(width) as (left,):
            pixel = Position(sample, top, left)
            gradient = widen(access.load(k, pixel.place_in(dy, args.dy.strides), lanes, count), ARITHMETIC)
            windows = PaddedWindows(k, x, args.x, pixel, frame.scratch.of(dtype))
            for tap, each in enumerate(sums):
                element = widen(k.load(windows.at(*divmod(tap, TAPS))), ARITHMETIC)
                each.value = k.multiply_add(gradient, element, each.value)
        for total, each in zip(totals, sums, strict=True):
            total.value += each.value
    return [total.value for total in totals]


def lower_winograd_weight_gradient(
    program: CpuProgram, op: Conv, x: Buffer, dy: Buffer, result: Buffer, size: int
) -> None:
    """A large step goes in the pieces that its convolution would have, each of which adds to the total."""
    target, products = program.target, tiles.products_of(size)
    forward = Step(replace(op, gives_means=False), (x, result), (dy,))  # the gradient has the weight's shape
    pieces = tiles.pieces_of(forward, size)
    all_factors, all_gradients = (tiles.rows_for(program, pieces, size, each.shape[1]) for each in (x, dy))
    total = program.temporary(Form(ARITHMETIC, op.weight_shape, (1, 2, 3, 0)))
    sums = program.temporary(contiguous(ARITHMETIC, (products, op.channels, op.filters)))
    lower_clear(program, total)

    def lower_piece(program: CpuProgram, piece: Step[Conv]) -> None:
        (x, _), dy, count = piece.inputs, piece.output, tiles.count_in(piece.output, size)
        factors, gradients = (rows.narrowed(0, 0, count) for rows in (all_factors, all_gradients))
        source, gradient = tiles.padded_image(piece), PaddedImage(dy.shape[2:], (0, 0), dy.strides)
        program.launch(
            tiles.plan_input_transform(target, dy, size, factors, source, x.shape[1], "x and energy"), factors, x
        )
        program.launch(
            tiles.plan_input_transform(target, dy, size, gradients, gradient, dy.shape[1], "dy and energy"),
            gradients,
            dy,
        )
        by_point = [_by_point(rows, products) for rows in (factors, gradients)]
        product = BatchedProduct(sums.shape, ARITHMETIC, (0, 1, 2), count, op.sizes_vary)
        lower_batched_product(program, Step(product, (views.transposed(by_point[0]), by_point[1]), (sums,)))
        program.launch(_plan_finish(target, size, sums, total, dy, source, gradient), sums, total, x, dy)

    lower = PieceLowering(program, lower_piece)
    for piece in pieces:
        lower(piece)
    if result.dtype != total.dtype:
        rounded = program.temporary(Form(result.dtype, op.weight_shape, views.order_of(total)))
        lower_pointwise(program, ARITHMETIC, rounded, Fusion(operand(0), (total,)))
        total = rounded
    lower_copy(program, total, result)


def _by_point(rows: Buffer, products: int) -> Buffer:
    (count, length), (pitch, itemsize) = rows.shape, rows.strides
    return rows._replace(
        shape=(products, count, length // products), strides=(length // products * itemsize, pitch, itemsize)
    )


def _plan_finish(
    target: Target, size: int, sums: Buffer, total: Buffer, images: Buffer, x: PaddedImage[int], dy: PaddedImage[int]
) -> KernelPlan:
    products, channels, filters = sums.shape
    lanes = target.vector_bytes // ITEMSIZE[sums.dtype]
    cycles = products * channels * ceil_div(filters, lanes) * _CYCLES_PER_VECTOR
    grid = Grid.of([Dim.cut(Loop(channels, (sums.strides[1], total.strides[1])))], cycles, target.threads)
    arguments = FinishArguments(grid, filters, sums.strides[0], total.strides[3], images.shape[0], x, dy)
    schedule = TransformSchedule(size, images.dtype, lanes)
    return KernelPlan(target, finish_weight_gradient, schedule, arguments, target.vector_bytes, grid.tasks, cycles)
