"""A product of a few rows and a matrix, as in a classifier at batch 1. It must read the weight once, where it lies.

Lanes follow the weight's memory. If they are terms, each sum is a dot product. If they are filters, a few of the
weight's rows at a time are added to sums that wait in the first-level cache. A pointwise layer of a few
filters, such as the last one of a segmentation network, is the same product once x and the weight swap roles.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Axis, DType, Loop, ceil_div, maximum, minimum, pinned, round_up
from slidewin._cpu.dense.micro import Accumulators
from slidewin._cpu.dense.problem import NO_PHASES, UNIT_AXIS, Correlation, Image, Strides, W
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Target, Value, access
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Epilogue, Output, finish
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.loops.moves import Style, spacing_of

X, WEIGHT, Y = range(3)
"""These are a launch's operands. Those of the epilogue follow y."""

_MOST_ROWS, _MOST_UNPACKED_ROWS = 5, 24
"""The second holds where lanes are filters, for a weight that would otherwise be packed in each call."""
_LEAST_TERMS_PER_FILTER = 16
"""Shorter dot products would not repay adding up their lanes."""
_CHUNK = 1024
"""So many terms are staged and summed at a time."""
_STREAMS = 8
"""So many of the weight's rows are read side by side, which keeps enough lines in flight."""
_MOST_FILTERS = _CHUNK
"""A task has at most so many filters, since their sums must fit in a row of scratch."""
_DOT_FILTERS, _DOT_TERMS = 64, 256
"""Where lanes are terms, a task has so many filters. For fewer terms than these it has more, to repay its overhead."""
_CYCLES_PER_BYTE = 0.25
_SUM_BYTES = 24 << 10
_ROW = _CHUNK + 16
"""Rows of x and of sums lie so many elements apart in scratch, which spreads them over the cache."""


class FewRowsSchedule(NamedTuple):
    dot_rows: int
    """Where lanes are terms, there are so many rows. Where they are filters, this is 0."""
    compute: DType
    x: Output
    weight: DType
    epilogue: Epilogue
    swaps_operands: bool
    """Whether the launch's weight has the role of x here, and its x that of the weight."""


class FewRowsArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    """It covers the groups and the filters."""
    rows: Int
    terms: Int
    term_strides: tuple[Int, Int]
    """The terms of a sum lie so many bytes apart in x and in the weight."""
    row_strides: tuple[Int, ...]
    """The rows lie so many bytes apart in x and in each output."""


def multiply_few_rows(k: Builder, frame: Frame, schedule: FewRowsSchedule, args: FewRowsArguments[Value]) -> None:
    """Its scratch holds a chunk of each row of x, and then each row's sums."""
    staged, (x_step, weight_step) = frame.scratch.of(schedule.compute), args.term_strides
    zeros = k.value(0, schedule.compute, k.target.vector_bytes // staged.itemsize)
    sums, filter_strides = staged.at(args.rows * _ROW), args.grid.dims[-1].strides
    add_chunk = partial(_add_dot_products, rows=schedule.dot_rows) if schedule.dot_rows else _add_weight_rows
    x_operand, weight_operand = (WEIGHT, X) if schedule.swaps_operands else (X, WEIGHT)
    with each_tile(k, frame, args.grid) as tile:
        x = frame.pointer(x_operand, schedule.x.dtype) + tile.offset(X)
        weight = frame.pointer(weight_operand, schedule.weight)
        filters, stride = tile.size(-1), filter_strides[WEIGHT] if schedule.dot_rows else weight_step
        with k.loop(args.rows) as (row,):
            access.zero(k, sums.at(row * _ROW), (filters + zeros.lanes - 1) & -zeros.lanes)
        with k.loop(args.terms, step=_CHUNK) as (first,):
            terms = k.minimum(args.terms - first, _CHUNK)
            levels = (
                (args.rows, (args.row_strides[0], _ROW * staged.itemsize)),
                (terms, (x_step, staged.itemsize)),
            )
            starts = [x + first * x_step, staged]
            moves.move(k, Style(schedule.x.spacing), starts, levels, zeros, lambda value, at, _: k.store(at[0], value))
            corner = weight + tile.offset(WEIGHT) + first * weight_step
            add_chunk(k, _Chunk(args.rows, zeros.lanes, staged, corner, stride.held(), terms, filters, sums))
        outputs = [frame.pointer(n, each.dtype) + tile.offset(n) for n, each in enumerate(schedule.epilogue.outputs, Y)]
        by_row: Level = args.rows, (_ROW * sums.itemsize, *args.row_strides[1:])

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            finish(k, schedule.epilogue, [value], [[place] for place in at], filter_strides[Y:], count)

        moves.move(
            k, Style("unit"), [sums, *outputs], [by_row, (filters, (sums.itemsize, *filter_strides[Y:]))], zeros, write
        )


class _Chunk(NamedTuple):
    rows: Value
    lanes: int
    x: Pointer
    weight: Pointer
    stride: Value
    """The weight's rows are so many bytes apart."""
    terms: Value
    filters: Value
    sums: Pointer

    def load(self, places: Sequence[Pointer], count: Value | None) -> list[Value]:
        k = self.stride.k
        return [widen(each, self.x.dtype) for each in access.load_each(k, places, self.lanes, count, None)]


def _add_dot_products(k: Builder, chunk: _Chunk, rows: int) -> None:
    """Past the last filter, that one is read again. No sum depends on those beside it."""
    width = _STREAMS if rows == 1 else _STREAMS // 2 if rows <= k.target.registers // 6 else 2
    with k.loop(chunk.filters, step=width) as (first,):
        starts = [chunk.weight + k.minimum(first + each, chunk.filters - 1) * chunk.stride for each in range(width)]
        sums = Accumulators(k, rows, width, chunk.x.dtype, chunk.lanes)

        def step(term: Value, count: Value | None) -> None:
            vectors = chunk.load([start.at(term) for start in starts], count)
            sums.step(
                (access.load(k, chunk.x.at(row * _ROW + term), chunk.lanes, count) for row in range(rows)), vectors
            )

        access.each_vector(k, chunk.terms, chunk.lanes, step)
        for row, vectors in enumerate(sums.values):
            for start in range(0, width, chunk.lanes):  # a vector of totals holds only so many
                some = [(vector,) for vector in vectors[start : start + chunk.lanes]]
                (totals,) = k.reduce_each(lambda a, b: (a[0] + b[0],), some)
                place = chunk.sums.at(row * _ROW + first + start)
                k.store(place, k.load(place, len(some)) + totals)


def _add_weight_rows(k: Builder, chunk: _Chunk) -> None:
    def add(term: Value, streams: int) -> None:
        starts = [chunk.weight + (term + each) * chunk.stride for each in range(streams)]

        def step(first: Value, count: Value | None) -> None:
            vectors = chunk.load([start.at(first) for start in starts], count)
            pitch = _ROW * chunk.x.itemsize
            with k.loop(chunk.rows, (chunk.x.at(term), pitch), (chunk.sums.at(first), pitch)) as (_, factors, place):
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


def plan_few_rows(target: Target, problem: Correlation, is_constant: bool) -> KernelPlan | None:
    """Returns None unless the problem is a product of a few rows, or of a few filters with long sums."""
    is_pointwise = problem.taps == 1 and problem.phases == (1, 1, 1) and problem.axes[W].is_identity
    if not is_pointwise or problem.axes[:W] != (UNIT_AXIS,) * W or problem.x_scale is not None:
        return None
    if plan := _plan(target, problem, is_constant, swaps_operands=False):
        return plan
    are_terms_adjacent = problem.x.strides.channel == problem.x.itemsize
    has_long_sums = are_terms_adjacent and problem.channels >= _LEAST_TERMS_PER_FILTER * problem.filters
    if has_long_sums and problem.filters <= _MOST_ROWS < problem.pixels:
        return _plan(target, _with_filters_as_rows(problem), is_constant=False, swaps_operands=True)
    return None


def _with_filters_as_rows(problem: Correlation) -> Correlation:
    """Pixels are then read as a weight's rows are. A vector of so few filters would have most of its lanes empty."""
    x, weight = problem.x.strides, problem.weight

    def by_rows(dtype: DType, group: int, channel: int, row: int) -> Image:
        return Image(dtype, Strides(group, channel, (0, 0, 0, row), NO_PHASES))

    return problem._replace(
        axes=(*problem.axes[:W], Axis(problem.filters, problem.filters)),
        filters=problem.pixels,
        x=by_rows(problem.weight_dtype, weight.group, weight.channel, weight.filter),
        weight_dtype=problem.x.dtype,
        weight=weight._replace(group=x.group, filter=x.positions[W], channel=x.channel),
        outputs=tuple([by_rows(dtype, y.group, y.positions[W], y.channel) for dtype, y in problem.outputs]),
    )


def _plan(target: Target, problem: Correlation, is_constant: bool, swaps_operands: bool) -> KernelPlan | None:
    """Returns None unless the rows are few, and the weight has whole vectors along one of its axes."""
    rows, weight, itemsize = problem.axes[W], problem.weight, ITEMSIZE[problem.weight_dtype]
    along_filters = weight.filter == itemsize and problem.filters >= problem.lanes // 2
    most_rows = _MOST_UNPACKED_ROWS if along_filters and not is_constant else _MOST_ROWS
    if problem.pixels > most_rows:
        return None
    if not along_filters and not (weight.channel == itemsize and problem.channels >= problem.lanes // 2):
        return None
    x, outputs = problem.x.strides, [image.strides for image in problem.outputs]
    cycles = (
        problem.groups
        * problem.filters
        * problem.channels
        * (itemsize * _CYCLES_PER_BYTE + rows.outputs / problem.lanes)
    )
    if along_filters:  # long runs of the weight stream best
        most = minimum(_MOST_FILTERS, _SUM_BYTES // (rows.outputs * target.vector_bytes) * problem.lanes)
        tiles = ceil_div(problem.filters * problem.groups, most * target.threads) * target.threads
        width = minimum(most, round_up(ceil_div(problem.filters * problem.groups, tiles), 4 * problem.lanes))
    else:
        width = minimum(_MOST_FILTERS, _DOT_FILTERS * maximum(1, _DOT_TERMS // problem.channels))
    groups = Loop(problem.groups, (x.group, weight.group, *[each.group for each in outputs]))
    filters = Loop(problem.filters, (0, weight.filter, *[each.channel for each in outputs]))
    grid = Grid.of([Dim.cut(groups), Dim.cut(filters, width)], cycles, target.threads)
    described = [
        Output(each.dtype, spacing_of(each.strides.channel, each.itemsize)) for each in (problem.x, *problem.outputs)
    ]
    epilogue = Epilogue(problem.epilogue, tuple(described[1:]))
    dot_rows = 0 if along_filters else pinned(rows.outputs)
    schedule = FewRowsSchedule(dot_rows, problem.compute, described[0], problem.weight_dtype, epilogue, swaps_operands)
    row_strides = tuple([each.positions[W] for each in (x, *outputs)])
    arguments = FewRowsArguments(grid, rows.outputs, problem.channels, (x.channel, weight.channel), row_strides)
    scratch = 2 * rows.outputs * _ROW * ITEMSIZE[problem.compute]
    return KernelPlan(target, multiply_few_rows, schedule, arguments, scratch, grid.tasks, cycles)
