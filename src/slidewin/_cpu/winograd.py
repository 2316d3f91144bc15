"""A frozen 3x3 convolution in three launches: a transform of x, a matrix product for each point, and a transform back.

It takes up to four times fewer multiply-adds, for up to four times as many bytes of weights. Its rounding errors follow
the largest value in a tile, and a value that is not finite fails the call. So only whole networks use it.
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
from slidewin._cpu.jit.compiler import Generator
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.winograd import TransformArguments, TransformSchedule, transform_input, transform_output
from slidewin._cpu.loops.epilogue import Epilogue, Fusion, Output
from slidewin._cpu.loops.moves import spacing_of
from slidewin._cpu.loops.pack_once import PackOnce
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import TAPS, TILE_SIZES, WeightTransform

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
_PIECE_BYTES = 2 << 20
"""Of transformed rows, which so stay in the caches. A piece is larger if the weights are."""
_COST_PER_TASK = 10_000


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
        return (size + 2) ** 2 * (tiles * per_point + fetching)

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
    (x, weight, y), points, itemsize = arrays, (size + 2) ** 2, ITEMSIZE[op.dtype]
    counts = tuple([ceil_div(length, size) for length in y.shape[2:]])
    total = y.shape[0] * math.prod(counts)
    room = max(_PIECE_BYTES, points * math.prod(weight.shape[:2]) * itemsize)
    transformed_bytes = total * points * (x.shape[1] + y.shape[1]) * itemsize
    tiles = ceil_div(total, max(1, transformed_bytes // room))

    def rows_for(image: Buffer) -> Buffer:
        pitch = spread_out(points * image.shape[1] * itemsize)
        rows = program.temporary(contiguous(op.dtype, (tiles, pitch // itemsize)))
        return rows._replace(shape=(tiles, points * image.shape[1]))

    factors, sums, outputs = rows_for(x), rows_for(y), [y, *fusion.operands]
    products: Program[KernelPlan] = Program((), ())
    _lower_products(products, target, op, (factors, weight, sums), pack_once, size)
    schedule = TransformSchedule(size, op.dtype, target.vector_bytes // itemsize)
    epilogue = Epilogue(fusion.formula, (Output(y.dtype, "unit"), *map(_operand, fusion.operands)))

    def transform(generator: Generator, first: int, rows: Buffer, images: Sequence[Buffer]) -> None:
        is_input, image = generator is transform_input, images[0]
        cost = tiles * rows.shape[1] / schedule.lanes * _TRANSFORM_COST
        tasks = max(1, min(tiles, int(cost // _COST_PER_TASK)))
        arguments = TransformArguments(
            tasks=tasks,
            first_tile=first,
            tiles=tiles,
            tile_counts=counts,
            lengths=image.shape[2:],
            before=tuple([axis.before if is_input else 0 for axis in op.window.axes]),
            channels=image.shape[1],
            row_pitch=rows.strides[0],
            strides=tuple([each.strides for each in images]),
        )
        code = schedule if is_input else schedule._replace(epilogue=epilogue)
        program.launch(
            KernelPlan(target, generator, code, arguments, image.shape[1] * itemsize, tasks, cost), rows, *images
        )

    for start in range(0, total, tiles):
        first = min(start, total - tiles)
        transform(transform_input, first, factors, [x])
        program.launches += products.launches
        transform(transform_output, first, sums, outputs)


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
    """A convolution of one tap along the tiles, with the groups of `op` for each point."""
    (factors, weight, sums), groups = arrays, (size + 2) ** 2 * op.groups
    window = Window(factors.shape, (0,), (Axis(factors.shape[0], factors.shape[0]),))
    product = replace(op, window=window, order=(0, 1), groups=groups, has_bias=False)
    transformed = Buffer(weight.number, *contiguous(op.dtype, product.weight_shape).layout())

    def pack_transformed(kernel: KernelPlan, _: Sequence[Buffer], form: Form, transform: object = None) -> Buffer:
        return pack_once(kernel, [weight], form, WeightTransform(size))

    arrays = factors, transformed, sums
    lower_correlation(program, target, product, arrays, Fusion(), backwards=False, pack_once=pack_transformed)
