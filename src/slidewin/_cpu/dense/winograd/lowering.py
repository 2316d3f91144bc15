"""A frozen 3x3 convolution as a transform of x, a matrix product for each point, and a transform back.

It takes up to four times fewer multiply-adds, for up to five times as many bytes of weights. A fourth launch sums
plainly those few tiles in which a value would reach beyond its own windows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from slidewin._core import ITEMSIZE, Axis, Buffer, Form, Shape, Window, ceil_div, contiguous, maximum, minimum
from slidewin._cpu.dense.lowering import lower_correlation
from slidewin._cpu.dense.views import spread_out
from slidewin._cpu.dense.winograd.plain import PlainArguments, PlainSchedule, plain_panels, plan_packing, sum_plainly
from slidewin._cpu.dense.winograd.transforms import (
    InputArguments,
    OutputArguments,
    PaddedImage,
    TileRows,
    TransformSchedule,
    transform_input,
    transform_output,
)
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.balance import tasks_for_threads
from slidewin._cpu.loops.epilogue import Epilogue, Output
from slidewin._cpu.loops.moves import spacing_of
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._graph import cutter
from slidewin._graph.step import Fusion, Step
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import TAPS, TILE_SIZES, WeightTransform, points_of

_TRANSFORM_COST = 9
"""This is what a transform costs for each vector of a tile's row."""
_SUM_COST = 10
"""This is what it costs to start and to store a vector of sums."""
_WEIGHT_BYTE_COST = 0.25
"""A network's weights come from memory. All three are in multiply-adds of vectors, as measured on Zen 4."""
_LEAST_GROUP = 32
"""With fewer channels in a group, each product is too short for the task that it takes."""
_MOST_COST = 0.85
"""The method is used if it costs at most this share of the plain convolution."""
_TYPICAL_IMAGE = 1, 28, 28
"""Where sizes vary, these samples, height and width stand for them all, so that the weights are packed only once."""
_PIECE_BYTES = 2 << 20
"""A piece's transformed rows take about so much, and stay in the caches. They may take twice its weights."""
_COST_PER_TASK = 10_000
_PLAIN_PIXELS_PER_TASK = 256
"""So many pixels share the fetching of a panel of weights, if all are summed plainly."""


def _products_of(size: int) -> int:
    """There is a matrix product for each point, and one for the margin."""
    return points_of(size) + 1


def best_tile_size(target: Target, op: Conv, x: Buffer, y: Buffer, fusion: Fusion) -> int | None:
    """Returns the cheapest size of tile, or None if the plain convolution is better."""
    axes, itemsize = op.window.axes, ITEMSIZE[op.dtype]
    if op.is_plain_sum or op.transposed or fusion.x_scale is not None:
        return None
    if op.dtype != "float32" or op.window.dims != (2, 3):
        return None
    if any([(axis.size, axis.stride, axis.dilation) != (TAPS, 1, 1) for axis in axes]):
        return None
    if op.groups > 1 and op.channels < _LEAST_GROUP:
        return None
    is_channels_last = x.strides[1] == itemsize == y.strides[1]
    if not is_channels_last or y.dtype != op.dtype:
        return None
    samples, *lengths = _TYPICAL_IMAGE if op.sizes_vary else (y.shape[0], *y.shape[2:])
    lanes = target.vector_bytes // itemsize
    columns, channel_vectors = ceil_div(op.filters, lanes), op.channels / lanes
    fetching = op.filters * op.channels * itemsize * _WEIGHT_BYTE_COST

    def cost(size: int) -> float:
        tiles = samples * math.prod([ceil_div(length, size) for length in lengths])
        per_point = columns * (op.channels + _SUM_COST) + (columns + channel_vectors) * _TRANSFORM_COST
        return _products_of(size) * (tiles * per_point + fetching)

    plain = TAPS * TAPS * max(samples * math.prod(lengths) * columns * op.channels, fetching)
    best = min(TILE_SIZES, key=cost)
    return best if cost(best) < _MOST_COST * plain else None


def lower_winograd(program: CpuProgram, step: Step[Conv], size: int) -> None:
    """A large step goes in pieces of whole tiles, which share their temporaries."""
    op, (x, weight), y = step.op, step.inputs, step.output
    itemsize, points = ITEMSIZE[op.dtype], points_of(size)
    piece_bytes = max(_PIECE_BYTES, 2 * points * math.prod(weight.shape[:2]) * itemsize)
    transformed_bytes = _tiles_of(y, size) * points * (x.shape[1] + y.shape[1]) * itemsize
    room = cutter.elements_read(step) * piece_bytes // transformed_bytes
    pieces = [piece.step for piece in cutter.bounded(cutter.whole(step), (0, 2, 3), room, multiple=size)]
    most_tiles = reduce(maximum, [_tiles_of(piece.output, size) for piece in pieces])

    def rows_for(image: Buffer) -> Buffer:
        length = _products_of(size) * image.shape[1]
        rows = program.temporary(contiguous(op.dtype, (most_tiles, spread_out(length * itemsize) // itemsize)))
        return rows.narrowed(1, 0, length)

    all_factors, all_sums = rows_for(x), rows_for(y)
    lower_products = PieceLowering(program, partial(_lower_products, size=size))
    packing, packed_bytes = _Planner(program.target, step, size).packing()
    plain_weights = program.pack_once(packing, [weight], contiguous("uint8", (packed_bytes,)))

    def lower_piece(program: CpuProgram, piece: Step[Conv]) -> None:
        planner, x, outputs = _Planner(program.target, piece, size), piece.inputs[0], piece.outputs + piece.operands
        factors, sums = (rows.narrowed(0, 0, _tiles_of(piece.output, size)) for rows in (all_factors, all_sums))
        margins = sums.narrowed(1, points * y.shape[1], y.shape[1])
        program.launch(planner.input_transform(factors), factors, x)
        lower_products(Step(_products(op, factors, size), (factors, weight), (sums,)))
        program.launch(planner.output_transform(sums), sums, *outputs)
        program.launch(planner.plain_sum(sums), margins, x, plain_weights, *outputs)

    lower = PieceLowering(program, lower_piece)
    for piece in pieces:
        lower(piece)


def _tile_counts(y: Buffer, size: int) -> Shape:
    return tuple([ceil_div(length, size) for length in y.shape[2:]])


def _tiles_of(y: Buffer, size: int) -> int:
    return y.shape[0] * math.prod(_tile_counts(y, size))


class _Planner:
    """A planner plans the kernels that run before and after the matrix products of a piece."""

    def __init__(self, target: Target, step: Step[Conv], size: int) -> None:
        op, (x, weight), y, fusion = step.op, step.inputs, step.output, step.fusion
        itemsize = ITEMSIZE[op.dtype]
        self._piece = TileRows(_tiles_of(y, size), _tile_counts(y, size), y.shape[2:], row_pitch=0)
        self.lanes = target.vector_bytes // itemsize
        self.panels = plain_panels(op, weight, self.lanes)
        self._target, self._schedule = target, TransformSchedule(size, op.dtype, self.lanes)
        self._channels, self._filters, self._pixel_bytes = x.shape[1], y.shape[1], x.shape[1] * itemsize
        self._source = PaddedImage(x.shape[2:], tuple([axis.before for axis in op.window.axes]), x.strides)
        self._epilogue = Epilogue(fusion.formula, (Output(y.dtype, "unit"), *map(_operand, fusion.operands)))
        self._strides = tuple([each.strides for each in (y, *fusion.operands)])

    def packing(self) -> tuple[KernelPlan, int]:
        """Returns the kernel that packs the weights for the plain sum, and the bytes that it writes."""
        return plan_packing(self._target, self._schedule.dtype, self.lanes, self.panels)

    def input_transform(self, rows: Buffer) -> KernelPlan:
        piece = self._piece._replace(row_pitch=rows.strides[0])
        tasks, cost = self._tasks_and_cost(piece, self._channels)
        arguments = InputArguments(tasks, piece, self._channels, self._source)
        return KernelPlan(self._target, transform_input, self._schedule, arguments, self._pixel_bytes, tasks, cost)

    def output_transform(self, rows: Buffer) -> KernelPlan:
        piece = self._piece._replace(row_pitch=rows.strides[0])
        tasks, cost = self._tasks_and_cost(piece, self._filters)
        schedule = self._schedule._replace(epilogue=self._epilogue)
        arguments = OutputArguments(tasks, piece, self._filters, self._strides)
        return KernelPlan(self._target, transform_output, schedule, arguments, 0, tasks, cost)

    def plain_sum(self, rows: Buffer) -> KernelPlan:
        """Its cost is that of reading the margins, which is all that it usually does."""
        piece = self._piece._replace(row_pitch=rows.strides[0])
        (size, dtype, lanes, _), panels = self._schedule, self.panels
        parts = ceil_div(piece.tiles * size * size, _PLAIN_PIXELS_PER_TASK)
        schedule = PlainSchedule(size, dtype, lanes, panels.width // lanes, self._epilogue)
        arguments = PlainArguments(parts, piece, panels, self._source, self._strides)
        tasks, cost = parts * panels.groups * panels.per_group, piece.tiles * self._filters / lanes * _TRANSFORM_COST
        return KernelPlan(self._target, sum_plainly, schedule, arguments, self._pixel_bytes, tasks, cost)

    def _tasks_and_cost(self, piece: TileRows[int], channels: int) -> tuple[int, float]:
        cost = piece.tiles * _products_of(self._schedule.size) * channels / self.lanes * _TRANSFORM_COST
        tasks = maximum(math.trunc(cost // _COST_PER_TASK), tasks_for_threads(self._target.threads, cost))
        return minimum(piece.tiles, tasks), cost


def _operand(array: Buffer) -> Output:
    return Output(array.dtype, spacing_of(array.strides[1], ITEMSIZE[array.dtype]), any(array.strides[2:]))


def _products(op: Conv, factors: Buffer, size: int) -> Conv:
    """They are a convolution of one tap along the tiles, with the groups of `op` for each point and for the margin."""
    window = Window(factors.shape, (0,), (Axis(factors.shape[0], factors.shape[0]),))
    return replace(op, window=window, order=(0, 1), groups=_products_of(size) * op.groups)


def _lower_products(program: CpuProgram, step: Step[Conv], size: int) -> None:
    """The step's weight is still the plain one. It is transformed when it is packed."""
    factors, weight = step.inputs
    transformed = Buffer(weight.number, *contiguous(weight.dtype, step.op.weight_shape).layout())

    def pack(kernel: KernelPlan, _: Sequence[Buffer], form: Form) -> Buffer:
        return program.pack_once(kernel, [weight], form, WeightTransform(size))

    lower_correlation(program, step.op, (factors, transformed, step.output), Fusion(), pack)
