"""What the convolution and its weight's gradient share: pieces, their tiles, and a row of a matrix for each tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from slidewin._core import ITEMSIZE, Axis, Buffer, Shape, Window, ceil_div, contiguous, maximum, minimum
from slidewin._cpu.dense.views import spread_out
from slidewin._cpu.dense.winograd.transforms import (
    ARITHMETIC,
    InputArguments,
    PaddedImage,
    Role,
    TileRows,
    TransformSchedule,
    transform_input,
)
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.balance import tasks_for_threads
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import points_of

TRANSFORM_COST = 9
"""This is what a transform costs for each vector of a tile's row, in multiply-adds of vectors."""
_PIECE_BYTES = 2 << 20
"""A piece's transformed rows take about so much, and stay in the caches. They may take twice its weights."""
_MOST_UNCUT_BYTES = 16 << 20
"""Where sizes vary, a step of up to this size stays whole, since each number of pieces needs a path of its own."""
_COST_PER_TASK = 10_000


def products_of(size: int) -> int:
    """There is a matrix product for each point, and one that guards them."""
    return points_of(size) + 1


def _counts(y: Buffer, size: int) -> Shape:
    return tuple([ceil_div(length, size) for length in y.shape[2:]])


def count_in(y: Buffer, size: int) -> int:
    return y.shape[0] * math.prod(_counts(y, size))


def pieces_of(step: Step[Conv], size: int) -> list[Step[Conv]]:
    """A large step goes in pieces of whole tiles, which share their temporaries."""
    (x, weight), y, per_channel = step.inputs, step.output, points_of(size) * ITEMSIZE[ARITHMETIC]
    piece_bytes = maximum(_PIECE_BYTES, 2 * math.prod(weight.shape[:2]) * per_channel)
    nbytes = count_in(y, size) * (x.shape[1] + y.shape[1]) * per_channel
    if step.op.sizes_vary and nbytes <= _MOST_UNCUT_BYTES:
        return [step]
    room = cutter.elements_read(step) * piece_bytes // nbytes
    return [piece.step for piece in cutter.bounded(cutter.whole(step), (0, 2, 3), room, multiple=size)]


def rows_for(program: CpuProgram, pieces: Sequence[Step[Conv]], size: int, channels: int) -> Buffer:
    itemsize, length = ITEMSIZE[ARITHMETIC], products_of(size) * channels
    most_tiles = reduce(maximum, [count_in(piece.output, size) for piece in pieces])
    rows = program.temporary(contiguous(ARITHMETIC, (most_tiles, spread_out(length * itemsize) // itemsize)))
    return rows.narrowed(1, 0, length)


def tile_rows(y: Buffer, size: int, rows: Buffer) -> TileRows[int]:
    return TileRows(count_in(y, size), _counts(y, size), y.shape[2:], rows.strides[0])


def padded_image(piece: Step[Conv]) -> PaddedImage[int]:
    x = piece.inputs[0]
    return PaddedImage(x.shape[2:], tuple([axis.before for axis in piece.op.window.axes]), x.strides)


def tasks_and_cost(target: Target, rows: Buffer) -> tuple[int, float]:
    """Returns the number of tasks and the cost of a transform that reads or writes these rows."""
    cost = math.prod(rows.shape) * ITEMSIZE[rows.dtype] / target.vector_bytes * TRANSFORM_COST
    tasks = maximum(math.trunc(cost // _COST_PER_TASK), tasks_for_threads(target.threads, cost))
    return minimum(rows.shape[0], tasks), cost


def plan_input_transform(
    target: Target, y: Buffer, size: int, rows: Buffer, source: PaddedImage[int], channels: int, role: Role
) -> KernelPlan:
    (tasks, cost), itemsize = tasks_and_cost(target, rows), ITEMSIZE[rows.dtype]
    schedule = TransformSchedule(size, y.dtype, target.vector_bytes // itemsize, role=role)
    arguments = InputArguments(tasks, tile_rows(y, size, rows), channels, source)
    return KernelPlan(target, transform_input, schedule, arguments, channels * itemsize, tasks, cost)


def products(op: Conv, tiles: int, size: int) -> Conv:
    """Returns the matrix products as one convolution of one tap along the tiles, with `op`'s groups for each."""
    groups = products_of(size) * op.groups
    window = Window((tiles, groups * op.channels), (0,), (Axis(tiles, tiles),))
    return replace(op, dtype=ARITHMETIC, window=window, order=(0, 1), groups=groups, gives_means=False)
