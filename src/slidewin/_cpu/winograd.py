"""A frozen 3x3 convolution as a transform of x, a matrix product for each point, and a transform back.

It takes up to four times fewer multiply-adds, for up to five times as many bytes of weights. A fourth launch sums
plainly those few tiles in which a value would reach beyond its own windows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.memory import Form, contiguous
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Axis, Window, ceil_div
from slidewin._cpu.dense.lowering import lower_correlation
from slidewin._cpu.dense.views import spread_out
from slidewin._cpu.dense.winograd_plain import PlainArguments, PlainSchedule, plain_panels, plan_packing, sum_plainly
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.winograd import (
    InputArguments,
    OutputArguments,
    Piece,
    Source,
    TransformSchedule,
    transform_input,
    transform_output,
)
from slidewin._cpu.loops.epilogue import Epilogue, Fusion, Output
from slidewin._cpu.loops.moves import spacing_of
from slidewin._cpu.loops.pack_once import PackOnce
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import TAPS, TILE_SIZES, WeightTransform, points_of

_TRANSFORM_COST = 9
"""For each vector of a tile's row."""
_SUM_COST = 10
"""Of starting and storing a vector of sums."""
_WEIGHT_BYTE_COST = 0.25
"""A network's weights come from memory. All three are in multiply-adds of vectors, as measured on Zen 4."""
_LEAST_GROUP = 32
"""Channels. With fewer, each product is too short for the task that it takes."""
_MOST_COST = 0.85
"""Times that of the plain convolution."""
_TYPICAL_IMAGE = 1, 28, 28
"""Samples, height and width. Where sizes vary it stands for them all, so that the weights are packed only once."""
_PIECE_BYTES = 1 << 20
"""Of transformed rows, which so stay in the caches. A piece is larger if the weights are."""
_COST_PER_TASK = 10_000
_PLAIN_PIXELS_PER_TASK = 256
"""So many share the fetching of a panel of weights, if all are summed plainly."""


def _products_of(size: int) -> int:
    """There is a matrix product for each point, and one for the margin."""
    return points_of(size) + 1


def best_tile_size(target: Target, op: Conv, x: Buffer, y: Buffer, fusion: Fusion) -> int | None:
    """None if the plain convolution is better."""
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


def lower_winograd(
    program: Program[KernelPlan],
    target: Target,
    op: Conv,
    arrays: tuple[Buffer, Buffer, Buffer],
    fusion: Fusion,
    pack_once: PackOnce,
    size: int,
) -> None:
    """`arrays` are x, the weight and y. All pieces have as many tiles, and the last steps back to end on the last."""
    (x, weight, y), itemsize = arrays, ITEMSIZE[op.dtype]
    counts = tuple([ceil_div(length, size) for length in y.shape[2:]])
    total = y.shape[0] * math.prod(counts)
    room = max(_PIECE_BYTES, points_of(size) * math.prod(weight.shape[:2]) * itemsize)
    transformed_bytes = total * points_of(size) * (x.shape[1] + y.shape[1]) * itemsize
    tiles = ceil_div(total, max(1, transformed_bytes // room))

    def rows_for(image: Buffer) -> Buffer:
        length = _products_of(size) * image.shape[1]
        rows = program.temporary(contiguous(op.dtype, (tiles, spread_out(length * itemsize) // itemsize)))
        return rows._replace(shape=(tiles, length))

    factors, sums, outputs = rows_for(x), rows_for(y), [y, *fusion.operands]
    margins = sums.narrowed(1, points_of(size) * y.shape[1], y.shape[1])
    products: Program[KernelPlan] = Program((), ())
    _lower_products(products, target, op, (factors, weight, sums), pack_once, size)
    planner = _Planner(target, op, size, (x, weight, y), fusion)
    packing, packed_bytes = plan_packing(target, op.dtype, planner.lanes, planner.panels)
    plain_weights = pack_once(packing, [weight], contiguous("uint8", (packed_bytes,)))

    for start in range(0, total, tiles):
        of_factors = Piece(min(start, total - tiles), tiles, counts, y.shape[2:], row_pitch=factors.strides[0])
        of_sums = of_factors._replace(row_pitch=sums.strides[0])
        program.launch(planner.input_transform(of_factors), factors, x)
        program.launches += products.launches
        program.launch(planner.output_transform(of_sums), sums, *outputs)
        program.launch(planner.plain_sum(of_sums), margins, x, plain_weights, *outputs)


class _Planner:
    """Plans the kernels that run before and after the matrix products of a piece."""

    def __init__(
        self, target: Target, op: Conv, size: int, arrays: tuple[Buffer, Buffer, Buffer], fusion: Fusion
    ) -> None:
        (x, weight, y), itemsize = arrays, ITEMSIZE[op.dtype]
        self.lanes = target.vector_bytes // itemsize
        self.panels = plain_panels(op, weight, self.lanes)
        self._target, self._schedule = target, TransformSchedule(size, op.dtype, self.lanes)
        self._channels, self._filters, self._pixel_bytes = x.shape[1], y.shape[1], x.shape[1] * itemsize
        self._source = Source(x.shape[2:], tuple([axis.before for axis in op.window.axes]), x.strides)
        self._epilogue = Epilogue(fusion.formula, (Output(y.dtype, "unit"), *map(_operand, fusion.operands)))
        self._strides = tuple([each.strides for each in (y, *fusion.operands)])

    def input_transform(self, piece: Piece[int]) -> KernelPlan:
        tasks, cost = self._tasks_and_cost(piece, self._channels)
        arguments = InputArguments(tasks, piece, self._channels, self._source)
        return KernelPlan(self._target, transform_input, self._schedule, arguments, self._pixel_bytes, tasks, cost)

    def output_transform(self, piece: Piece[int]) -> KernelPlan:
        tasks, cost = self._tasks_and_cost(piece, self._filters)
        schedule = self._schedule._replace(epilogue=self._epilogue)
        arguments = OutputArguments(tasks, piece, self._filters, self._strides)
        return KernelPlan(self._target, transform_output, schedule, arguments, 0, tasks, cost)

    def plain_sum(self, piece: Piece[int]) -> KernelPlan:
        """Its cost is that of reading the margins, which is all that it usually does."""
        (size, dtype, lanes, _), panels = self._schedule, self.panels
        parts = ceil_div(piece.tiles * size * size, _PLAIN_PIXELS_PER_TASK)
        schedule = PlainSchedule(size, dtype, lanes, panels.width // lanes, self._epilogue)
        arguments = PlainArguments(parts, piece, panels, self._source, self._strides)
        tasks, cost = parts * panels.groups * panels.per_group, piece.tiles * self._filters / lanes * _TRANSFORM_COST
        return KernelPlan(self._target, sum_plainly, schedule, arguments, self._pixel_bytes, tasks, cost)

    def _tasks_and_cost(self, piece: Piece[int], channels: int) -> tuple[int, float]:
        cost = piece.tiles * _products_of(self._schedule.size) * channels / self.lanes * _TRANSFORM_COST
        return max(1, min(piece.tiles, int(cost // _COST_PER_TASK))), cost


def _operand(array: Buffer) -> Output:
    return Output(array.dtype, spacing_of(array.strides[1], ITEMSIZE[array.dtype]), any(array.strides[2:]))


def _lower_products(
    program: Program[KernelPlan],
    target: Target,
    op: Conv,
    arrays: tuple[Buffer, Buffer, Buffer],
    pack_once: PackOnce,
    size: int,
) -> None:
    """A convolution of one tap along the tiles, with the groups of `op` for each point and for the margin."""
    (factors, weight, sums), groups = arrays, _products_of(size) * op.groups
    window = Window(factors.shape, (0,), (Axis(factors.shape[0], factors.shape[0]),))
    product = replace(op, window=window, order=(0, 1), groups=groups, has_bias=False)
    transformed = Buffer(weight.number, *contiguous(op.dtype, product.weight_shape).layout())

    def pack_transformed(kernel: KernelPlan, _: Sequence[Buffer], form: Form, transform: object = None) -> Buffer:
        return pack_once(kernel, [weight], form, WeightTransform(size))

    arrays = factors, transformed, sums
    lower_correlation(program, target, product, arrays, Fusion(), backwards=False, pack_once=pack_transformed)
