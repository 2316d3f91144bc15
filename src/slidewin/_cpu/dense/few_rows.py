"""A product of a few rows and a matrix, as in a classifier at batch 1. It must read the weight once, where it lies.

Lanes follow the weight's memory. If they are terms, each sum is a dot product. If they are filters, a few of the
weight's rows at a time are added to sums that wait in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, DType, Loop, ceil_div, minimum, pinned, round_up
from slidewin._cpu.dense.micro import Accumulators
from slidewin._cpu.dense.problem import UNIT_AXIS, Correlation, W
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Target, Value, access
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Epilogue, Output, finish
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.loops.moves import Style, spacing_of

X, WEIGHT, Y = range(3)
"""These are a launch's operands. Those of the epilogue follow y."""

_MOST_ROWS = 5
_CHUNK = 1024
"""So many terms are staged and summed at a time."""
_STREAMS = 8
"""So many of the weight's rows are read side by side, which keeps enough lines in flight."""
_DOT_FILTERS, _MOST_FILTERS = 64, 1024
"""A task has so many filters, where lanes are terms and where they are filters."""
_CYCLES_PER_BYTE = 0.25
_AHEAD = 512


class FewRowsSchedule(NamedTuple):
    rows: int
    compute: DType
    x: Output
    weight: DType
    along_filters: bool
    epilogue: Epilogue


class FewRowsArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    """It covers the groups and the filters."""
    terms: Int
    term_strides: tuple[Int, Int]
    """These are those of x and of the weight."""
    row_strides: tuple[Int, ...]
    """These are those of x and of each output."""


def multiply_few_rows(k: Builder, frame: Frame, schedule: FewRowsSchedule, args: FewRowsArguments[Value]) -> None:
    """Its scratch holds a chunk of each row of x, and then each row's sums."""
    staged, (x_step, weight_step) = frame.scratch.of(schedule.compute), args.term_strides
    zeros = k.value(0, schedule.compute, k.target.vector_bytes // staged.itemsize)
    sums, filter_strides = staged.at(schedule.rows * _CHUNK), args.grid.dims[-1].strides
    add_chunk = _add_weight_rows if schedule.along_filters else _add_dot_products
    with each_tile(k, frame, args.grid) as tile:
        x, weight = frame.pointer(X, schedule.x.dtype) + tile.offset(X), frame.pointer(WEIGHT, schedule.weight)
        filters, stride = tile.size(-1), weight_step if schedule.along_filters else filter_strides[WEIGHT]
        for row in range(schedule.rows):
            access.zero(k, sums.at(row * _MOST_FILTERS), filters + zeros.lanes - 1 & -zeros.lanes)
        with k.loop(args.terms, step=_CHUNK) as (first,):
            terms = k.minimum(args.terms - first, _CHUNK)
            levels = (
                (schedule.rows, (args.row_strides[0], _CHUNK * staged.itemsize)),
                (terms, (x_step, staged.itemsize)),
            )
            starts = [x + first * x_step, staged]
            moves.move(k, Style(schedule.x.spacing), starts, levels, zeros, lambda value, at, _: k.store(at[0], value))
            corner = weight + tile.offset(WEIGHT) + first * weight_step
            add_chunk(k, _Chunk(schedule.rows, zeros.lanes, staged, corner, stride.held(), terms, filters, sums))
        outputs = [frame.pointer(n, each.dtype) + tile.offset(n) for n, each in enumerate(schedule.epilogue.outputs, Y)]
        by_row: Level = schedule.rows, (_MOST_FILTERS * sums.itemsize, *args.row_strides[1:])

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            finish(k, schedule.epilogue, [value], [[place] for place in at], filter_strides[Y:], count)

        moves.move(
            k, Style("unit"), [sums, *outputs], [by_row, (filters, (sums.itemsize, *filter_strides[Y:]))], zeros, write
        )


class _Chunk(NamedTuple):
    rows: int
    lanes: int
    x: Pointer
    weight: Pointer
    stride: Value
    """The weight's rows are so many bytes apart."""
    terms: Value
    filters: Value
    sums: Pointer

    def load(self, places: Sequence[Pointer], count: Value | None, ahead: Value | int) -> list[Value]:
        k = self.stride.k
        for place in places:
            k.prefetch(place + ahead)
        return [widen(each, self.x.dtype) for each in access.load_each(k, places, self.lanes, count, None)]


def _add_dot_products(k: Builder, chunk: _Chunk) -> None:
    """Past the last filter, that one is read again. No sum depends on those beside it."""
    width = _STREAMS if chunk.rows == 1 else _STREAMS // 2 if chunk.rows <= k.target.registers // 6 else 2
    with k.loop(chunk.filters, step=width) as (first,):
        starts = [chunk.weight + k.minimum(first + each, chunk.filters - 1) * chunk.stride for each in range(width)]
        sums = Accumulators(k, chunk.rows, width, chunk.x.dtype, chunk.lanes)

        def step(term: Value, count: Value | None) -> None:
            vectors = chunk.load([start.at(term) for start in starts], count, width * chunk.stride)
            rows = (access.load(k, chunk.x.at(row * _CHUNK + term), chunk.lanes, count) for row in range(chunk.rows))
            sums.step(rows, vectors)

        access.each_vector(k, chunk.terms, chunk.lanes, step)
        for row, vectors in enumerate(sums.values):
            (totals,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(vector,) for vector in vectors])
            place = chunk.sums.at(row * _MOST_FILTERS + first)
            k.store(place, k.load(place, width) + totals)


def _add_weight_rows(k: Builder, chunk: _Chunk) -> None:
    def add(term: Value, streams: int) -> None:
        starts = [chunk.weight + (term + each) * chunk.stride for each in range(streams)]

        def step(first: Value, count: Value | None) -> None:
            vectors = chunk.load([start.at(first) for start in starts], count, streams * chunk.stride)
            for row in range(chunk.rows):
                factors, place = chunk.x.at(row * _CHUNK + term), chunk.sums.at(row * _MOST_FILTERS + first)
                total = vectors[0] * factors[0]
                for number, vector in enumerate(vectors[1:], 1):
                    total = k.multiply_add(vector, factors[number], total)
                k.store(place, k.load(place, chunk.lanes) + total)

        access.each_vector(k, chunk.filters, chunk.lanes, step)

    whole = chunk.terms & -_STREAMS
    with k.loop(whole, step=_STREAMS) as (term,):
        add(term, _STREAMS)
    with k.loop(chunk.terms - whole, (whole, 1)) as (_, term):
        add(term, 1)


def plan_few_rows(target: Target, problem: Correlation) -> KernelPlan | None:
    """Returns None unless the problem is such a product, and its weight has whole vectors along one of its axes."""
    rows, weight, itemsize = problem.axes[W], problem.weight, ITEMSIZE[problem.weight_dtype]
    is_product = problem.taps == 1 and problem.phases == (1, 1, 1) and problem.x_scale is None
    if not is_product or problem.pixels > _MOST_ROWS or problem.axes[:W] != (UNIT_AXIS,) * W or not rows.is_identity:
        return None
    along_filters = weight.filter == itemsize and problem.filters >= problem.lanes // 2
    if not along_filters and not (weight.channel == itemsize and problem.channels >= problem.lanes // 2):
        return None
    x, outputs = problem.x.strides, [image.strides for image in problem.outputs]
    cycles = problem.groups * problem.filters * problem.channels * itemsize * _CYCLES_PER_BYTE
    width = _DOT_FILTERS
    if along_filters:  # long runs of the weight stream best
        tiles = ceil_div(problem.filters * problem.groups, _MOST_FILTERS * target.threads) * target.threads
        width = minimum(_MOST_FILTERS, round_up(ceil_div(problem.filters * problem.groups, tiles), 4 * problem.lanes))
    groups = Loop(problem.groups, (x.group, weight.group, *[each.group for each in outputs]))
    filters = Loop(problem.filters, (0, weight.filter, *[each.channel for each in outputs]))
    grid = Grid.of([Dim.cut(groups), Dim.cut(filters, width)], cycles, target.threads)
    described = [
        Output(each.dtype, spacing_of(each.strides.channel, each.itemsize)) for each in (problem.x, *problem.outputs)
    ]
    epilogue = Epilogue(problem.epilogue, tuple(described[1:]))
    count = pinned(rows.outputs)
    schedule = FewRowsSchedule(count, problem.compute, described[0], problem.weight_dtype, along_filters, epilogue)
    row_strides = tuple([each.positions[W] for each in (x, *outputs)])
    arguments = FewRowsArguments(grid, problem.channels, (x.channel, weight.channel), row_strides)
    scratch = count * (_CHUNK + _MOST_FILTERS) * ITEMSIZE[problem.compute]
    return KernelPlan(target, multiply_few_rows, schedule, arguments, scratch, grid.tasks, cycles)
