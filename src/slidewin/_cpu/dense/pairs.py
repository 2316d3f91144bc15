"""Products in bfloat16, two at a time.

A *pair* is a word of 32 bits that holds two terms of a sum, in bfloat16. One instruction multiplies two vectors of
pairs, and adds both products to each float32 sum. Since a pair is as large as a float32, a problem in pairs is planned
as one in float32 with half as many terms. Only reading differs: neighbouring bfloat16s are a pair as they lie, and any
other element is joined with its *partner* on its way into a view or a panel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Axis, Buffer, DType, Loop, ceil_div, contiguous, views, with_sizes
from slidewin._cpu.dense.problem import Correlation, Image
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Target, Value, access
from slidewin._cpu.jit.numerics import PAIR
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.grid import Dim, Grid, each_tile

_BOTH, _FIRST = 0xFFFF_FFFF, 0xFFFF
"""These are the bits of both terms of a pair, and those of its first."""


def multiplies_in_pairs(target: Target, *dtypes: DType) -> bool:
    """Returns whether operands of these types go into pairs."""
    accepted = ("bfloat16", "float32") if target.rounds_to_bfloat16 else ("bfloat16",)
    return target.multiplies_pairs and all([dtype in accepted for dtype in dtypes])


def _read_as(dtype: DType, step: int) -> tuple[DType, int]:
    """Returns the type in which to read terms that are `step` bytes apart, and the bytes to any partner."""
    return (PAIR, 0) if dtype == "bfloat16" and step == ITEMSIZE[dtype] else (dtype, step)


def with_paired_channels(target: Target, problem: Correlation) -> Correlation:
    """Returns the problem with a channel for each two, or the same one if it cannot be multiplied in pairs."""
    if not multiplies_in_pairs(target, problem.x.dtype, problem.weight_dtype):
        return problem
    if problem.channels % 2 or not problem.channels:
        return problem

    def paired(image: Image) -> Image:
        dtype, partner = _read_as(image.dtype, image.strides.channel)
        return Image(dtype, image.strides._replace(channel=2 * image.strides.channel, partner=partner))

    weight_dtype, partner = _read_as(problem.weight_dtype, problem.weight.channel)
    return problem._replace(
        operands=PAIR,
        channels=problem.channels // 2,
        x=paired(problem.x),
        x_scale=problem.x_scale and paired(problem.x_scale),
        weight_dtype=weight_dtype,
        weight=problem.weight._replace(channel=2 * problem.weight.channel, partner=partner),
    )


def with_paired_pixels(target: Target, problem: Correlation) -> Correlation:
    """The weight's gradient sums over pixels. They are paired along an even axis that has no window, such as the batch.

    Along any other, one pixel of a pair could lie in the padding.
    """
    if not multiplies_in_pairs(target, problem.x.dtype, problem.y.dtype):
        return problem
    even = [number for number, axis in enumerate(problem.axes) if axis.is_identity and axis.length % 2 == 0]
    if not even:
        return problem
    along = even[-1]

    def paired(image: Image) -> Image:
        step = image.strides.positions[along]
        dtype, partner = _read_as(image.dtype, step)
        positions = with_sizes(image.strides.positions, (along,), (2 * step,))
        return Image(dtype, image.strides._replace(positions=positions, partner=partner))

    length = problem.axes[along].length // 2
    axes = *problem.axes[:along], Axis(length, length), *problem.axes[along + 1 :]
    return problem._replace(operands=PAIR, axes=axes, x=paired(problem.x), outputs=(paired(problem.y),))


class JoiningSchedule(NamedTuple):
    dtype: DType
    style: moves.Style


class JoiningArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    """Its last two dimensions are the rows and the columns of matrices."""
    partner: Int
    kept_bits: Int
    """The other bits of each pair are cleared."""


def join_pairs(k: Builder, frame: Frame, schedule: JoiningSchedule, args: JoiningArguments[Value]) -> None:
    """Its operands are an array, and the pairs that are made of it."""
    vector = k.value(0, PAIR, k.target.vector_bytes // ITEMSIZE[PAIR])

    def write(pairs: Value, at: Sequence[Pointer], count: Value | None) -> None:
        access.store(k, at[0], pairs & args.kept_bits, count)

    with each_tile(k, frame, args.grid) as tile:
        starts = [
            frame.pointer(array, dtype) + tile.offset(array) for array, dtype in enumerate((schedule.dtype, PAIR))
        ]
        levels = [(tile.size(dim), args.grid.dims[dim].strides) for dim in (-2, -1)]
        moves.move(k, schedule.style, starts, levels, vector, write, args.partner)


def in_pairs(program: CpuProgram, array: Buffer, dim: int) -> Buffer:
    """Returns the pairs along an axis of these matrices, as a view if possible. A last, lone term is joined with 0."""
    length, step = array.shape[dim], array.strides[dim]
    shape = with_sizes(array.shape, (dim,), (ceil_div(length, 2),))
    firsts = array._replace(shape=shape, strides=with_sizes(array.strides, (dim,), (2 * step,)))
    if _read_as(array.dtype, step)[0] == PAIR and length % 2 == 0:
        return firsts._replace(dtype=PAIR)
    source = views.without_repeats(firsts)
    source = source._replace(shape=(*source.shape[:-2], *shape[-2:]))
    pairs, whole = program.temporary(contiguous(PAIR, source.shape)), length // 2
    if whole:
        _join(program, source.narrowed(dim, 0, whole), pairs.narrowed(dim, 0, whole), step, _BOTH)
    if length % 2:
        _join(program, source.narrowed(dim, whole, 1), pairs.narrowed(dim, whole, 1), 0, _FIRST)
    return views.broadcast(pairs, shape)


def _join(program: CpuProgram, source: Buffer, pairs: Buffer, partner: int, kept_bits: int) -> None:
    target, lanes = program.target, program.target.vector_bytes // ITEMSIZE[PAIR]
    *batch, rows, columns = map(Loop, pairs.shape, zip(source.strides, pairs.strides, strict=True))
    style = moves.style_of(ITEMSIZE[source.dtype], source.strides[-1], source.strides[-2], lanes, lanes)
    cycles = math.prod(pairs.shape) / lanes * style.cost(lanes)
    dims = [*map(Dim.cut, batch), Dim.cut(rows, lanes), Dim.cut(columns, columns.extent)]
    grid = Grid.of(dims, cycles, target.threads)
    schedule, arguments = JoiningSchedule(source.dtype, style), JoiningArguments(grid, partner, kept_bits)
    program.launch(KernelPlan(target, join_pairs, schedule, arguments, 0, grid.tasks, cycles), source, pairs)
