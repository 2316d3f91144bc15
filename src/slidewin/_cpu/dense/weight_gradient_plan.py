"""Plans the kernel of `weight_gradient`: which way the lanes run, the blocks of the weight, and the slots."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Axis, Buffer, Shape, ceil_div, contiguous, maximum, minimum, round_up
from slidewin._cpu.dense import blocking, lookahead, views, weight_gradient, weights
from slidewin._cpu.dense.blocking import even_part, few_or_many
from slidewin._cpu.dense.micro import MOST_ROWS, MicroKernel, RegisterTile, best_tile, most_columns
from slidewin._cpu.dense.problem import BATCH, Correlation, D, W, WeightStrides
from slidewin._cpu.dense.scratch import laid_out
from slidewin._cpu.dense.tiles import TileSpace, balanced_multiple, pixel_step, tile_space
from slidewin._cpu.dense.viewer import TAG_WORDS
from slidewin._cpu.dense.views import ViewPlan
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.balance import Span, finer_cut
from slidewin._cpu.rows.sums import lower_sums
from slidewin._graph.step import Fusion
from slidewin._ops.formulas import operand
from slidewin._runtime.machine import FEW_THREADS

_BLOCK_TERMS, _BLOCK_FILTERS = 288, 128
"""The sums of a block of the weight stay in the second-level cache, beside the views of a tile."""
_TILE_PIXELS, _CHANNELS_LAST_TILE_PIXELS = 160, 64
"""Where lanes are filters, a tile has so many pixels. Channels-last, more would crowd the first-level cache."""
_MOST_RUN, _LEAST_RUN = 2048, 400
"""Where lanes are pixels, a run must be long enough to repay adding up the lanes of each sum."""
_RUN_VIEW_BYTES = 128 << 10
_SLOT_PIXELS, _LEAST_SLOT_PIXELS = 800, 150
"""A slot costs a weight's worth of stores and loads, which so many multiply-adds for each element repay."""
_MOST_SLOT_ELEMENTS = 8 << 20
_FEW_TASKS = 8
_ALIASING_PIXELS, _ALIASING_PLANES = 1024, 4096
"""At a multiple of these pitches in bytes, what a register tile reads in place would crowd the cache."""
_MOST_TRANSPOSED_TAPS = 49
_FETCH_COST = 4
"""Each further block reads a vector of x or dy again, which costs so much even where nothing is staged."""
_LEAST_PLANES = 4
_REDUCTION_COST = 4
"""Adding the lanes of one sum takes as long as so many steps."""


class _GradientChoice(NamedTuple):
    problem: Correlation
    along_filters: bool
    tile: RegisterTile
    blocks: TileSpace[int]
    """The blocks cut the weight's groups, filters and channels."""
    tiles: TileSpace[int]
    views: tuple[ViewPlan, ViewPlan]
    cost: float


def _choose(target: Target, problem: Correlation, along_filters: bool) -> _GradientChoice:
    lanes = problem.lanes
    x_is_channels_last = problem.is_channels_last(problem.x, problem.channels)
    least = lanes if x_is_channels_last and problem.taps <= _MOST_TRANSPOSED_TAPS else 1
    chunk = even_part(problem.channels, maximum(least, _BLOCK_TERMS // problem.taps), lanes)
    terms, groups = chunk * problem.taps, 1
    if along_filters:
        tile = best_tile(target, few_or_many(terms), ceil_div(problem.filters, lanes))
        filters = minimum(problem.filters, round_up(even_part(problem.filters, _BLOCK_FILTERS), tile.columns * lanes))
        pixels = _CHANNELS_LAST_TILE_PIXELS if x_is_channels_last and problem.channels >= lanes else _TILE_PIXELS
        multiple = 1
    else:
        tile = _dot_tile(target, terms, problem.filters, lanes)
        filters = even_part(problem.filters, _BLOCK_FILTERS, lanes)
        if (chunk, filters) == (problem.channels, problem.filters):
            groups = blocking.groups_to_fill_lanes(problem)
        pixel_bytes = groups * (chunk * problem.axes[W].size + filters) * ITEMSIZE[problem.compute]
        pixels = minimum(_MOST_RUN, maximum(_LEAST_RUN, _RUN_VIEW_BYTES // pixel_bytes))
        multiple = lanes

    view_of = partial(_x_view, problem, channels=groups * chunk, along_filters=along_filters)
    tiles, x_view = blocking.fitted(target, problem, pixels, multiple, BATCH, view_of)
    dy_view = _dy_view(_exchanged(problem), tiles.extents, groups * filters, along_filters)
    blocks = tile_space((problem.groups, problem.filters, problem.channels), (groups, filters, chunk))
    run = math.prod(tiles.extents)
    if along_filters:
        cost = tile.cost(terms, ceil_div(filters, lanes)) * run
    else:
        cost = tile.cost(terms, round_up(filters, tile.columns)) * (ceil_div(run, lanes) + _REDUCTION_COST)
    cost = (groups * cost + x_view.cost + dy_view.cost) * blocks.total
    return _GradientChoice(problem, along_filters, tile, blocks, tiles, (x_view, dy_view), cost * problem.pixels / run)


def _for_many_threads(threads: int, choice: _GradientChoice, slots: int) -> _GradientChoice:
    """Cuts the blocks of the weight further. Each of their sums still meets the same tiles, in the same slots."""
    problem, (groups, filters, channels) = choice.problem, choice.blocks.extents
    if groups > 1:
        return choice
    extents, lanes, (x_view, dy_view) = choice.tiles.extents, problem.lanes, choice.views
    vectors = math.prod(extents) * problem.taps / lanes
    filter_unit = choice.tile.columns * lanes if choice.along_filters else lanes
    channel_unit = lanes if problem.is_channels_last(problem.x, problem.channels) else _LEAST_PLANES
    spans = (
        Span(problem.filters, filters, filter_unit, x_view.cost / (vectors * channels) + _FETCH_COST / problem.taps),
        Span(problem.channels, channels, channel_unit, dy_view.cost / (vectors * filters) + _FETCH_COST / problem.taps),
    )
    _, (filters, channels) = finer_cut(threads, choice.cost * blocking.CYCLES_PER_COST, spans, slots * problem.groups)
    x_view = _x_view(problem, extents, channels, choice.along_filters)
    dy_view = _dy_view(_exchanged(problem), extents, filters, choice.along_filters)
    return choice._replace(blocks=tile_space(choice.blocks.shape, (1, filters, channels)), views=(x_view, dy_view))


def _x_view(problem: Correlation, extents: Shape, channels: int, along_filters: bool) -> ViewPlan:
    if _can_read_x_in_place(problem, extents, along_filters):
        return views.view_in_place(problem)
    if along_filters:
        return views.compact_view(problem, extents, channels)
    return views.flat_view(problem, extents, channels, with_gaps=False)


def _can_read_x_in_place(problem: Correlation, extents: Shape, along_filters: bool) -> bool:
    x = problem.x
    if x.dtype != problem.operands or problem.is_padded:
        return False
    steps = tuple([axis.stride * step for axis, step in zip(problem.axes, x.strides.positions, strict=True)])
    if along_filters:
        return steps[W] % _ALIASING_PIXELS != 0 and x.strides.channel % _ALIASING_PLANES != 0
    return pixel_step(extents, steps) == x.itemsize


def _dy_view(exchanged: Correlation, extents: Shape, filters: int, along_filters: bool) -> ViewPlan:
    """The view is dy itself if that has one stride through the tile, and its lanes are neighbours."""
    dy, lanes = exchanged.x, exchanged.lanes
    step = pixel_step(extents, dy.strides.positions)
    if along_filters:
        has_whole_vectors = dy.strides.channel == dy.itemsize and exchanged.channels % lanes == 0
        is_in_place = has_whole_vectors and step is not None and step % _ALIASING_PIXELS != 0
    else:
        is_in_place = step == dy.itemsize
    if is_in_place and dy.dtype == exchanged.operands:
        return views.view_in_place(exchanged)
    all_runs = [views.AxisRuns(1, 1, extent) for extent in extents]
    staged_filters = round_up(filters, lanes) if along_filters else filters
    return views.staged_view(exchanged, all_runs, staged_filters, planar=not along_filters)


def _dot_tile(target: Target, terms: int, filters: int, lanes: int) -> RegisterTile:
    """Returns the tile for `dot_products`. Its columns are a power of two, and each takes an address register."""
    tiles = [
        RegisterTile(rows, columns)
        for columns in (1, 2, 4)
        for rows in range(min(terms, 3), min(terms, MOST_ROWS) + 1)
        if columns <= min(lanes, most_columns(target, rows))
    ]
    return min(tiles, key=lambda tile: tile.cost(terms, round_up(filters, tile.columns)))


def _exchanged(problem: Correlation) -> Correlation:
    """Returns the pointwise problem whose x is dy. If this one is pointwise too, both have the same gradient."""
    axes = tuple([Axis(axis.outputs, axis.outputs) for axis in problem.axes])
    weight = problem.weight._replace(filter=problem.weight.channel, channel=problem.weight.filter)
    return problem._replace(
        axes=axes, filters=problem.channels, channels=problem.filters, x=problem.y, outputs=(problem.x,), weight=weight
    )


def launch_weight_gradient(program: CpuProgram, problem: Correlation, x: Buffer, dy: Buffer, result: Buffer) -> None:
    """The problem's weight is `result`, which is dense."""
    choices = [_choose(program.target, problem, along_filters) for along_filters in (True, False)]
    is_pointwise = all([axis == Axis(axis.length, axis.length, after=axis.after) for axis in problem.axes])
    if is_pointwise:
        choices.append(_choose(program.target, _exchanged(problem), along_filters=True))
    choice = choices[blocking.cheapest([(each.views[0], each.cost) for each in choices])]
    if choice.problem is not problem:
        x, dy = dy, x
    slots = _slots(choice)
    if program.target.threads > FEW_THREADS:
        choice = _for_many_threads(program.target.threads, choice, slots)
    if slots == 1:
        program.launch(_plan(program.target, choice, 1), x, dy, result)
        return
    elements = math.prod(result.shape)
    sums = program.temporary(contiguous(problem.compute, (slots, elements)))
    program.launch(_plan(program.target, choice._replace(problem=_widened(choice.problem)), slots), x, dy, sums)
    total = result._replace(shape=(1, elements), strides=(0, ITEMSIZE[result.dtype]))
    lower_sums(program, problem.compute, [total], Fusion(operand(0), (sums,)))


def _slots(choice: _GradientChoice) -> int:
    """Returns enough slots to give the threads tasks, as far as the pixels repay them."""
    problem, blocks = choice.problem, choice.blocks.total
    for_few_tasks = minimum(problem.pixels // _LEAST_SLOT_PIXELS, ceil_div(_FEW_TASKS, blocks))
    affordable = maximum(problem.pixels // _SLOT_PIXELS, for_few_tasks)
    room = _MOST_SLOT_ELEMENTS // (problem.groups * problem.filters * problem.depth)
    slots = reduce(
        minimum, [ceil_div(blocking.wanted_tasks(choice.cost), blocks), choice.tiles.total, affordable, room]
    )
    return maximum(1, slots - slots % balanced_multiple(blocks))


def _widened(problem: Correlation) -> Correlation:
    """Returns the problem with a weight in the type of the arithmetic."""
    growth, old = ITEMSIZE[problem.compute] // ITEMSIZE[problem.weight_dtype], problem.weight
    taps = tuple([stride * growth for stride in old.taps])
    weight = WeightStrides(old.group * growth, old.filter * growth, old.channel * growth, taps, old.phases)
    return problem._replace(weight_dtype=problem.compute, weight=weight)


def _plan(target: Target, choice: _GradientChoice, slots: int) -> KernelPlan:
    problem, (x_view, dy_view), extents = choice.problem, choice.views, choice.tiles.extents
    groups, filters, channels = choice.blocks.extents
    terms = channels * problem.taps
    row_length = round_up(filters, problem.lanes if choice.along_filters else choice.tile.columns)
    sum_pitch = views.spread_out(row_length * ITEMSIZE[problem.compute])
    prefetches = (choice.cost >= lookahead.LEAST_COST) & (problem.x_bytes + problem.y_bytes >= lookahead.LEAST_BYTES)
    footprints = (
        lookahead.x_footprint(problem, extents, groups * channels, prefetches),
        lookahead.x_footprint(_exchanged(problem), extents, groups * filters, prefetches),
    )
    parts, end = laid_out(
        views=x_view.arguments.nbytes,
        panels=dy_view.arguments.nbytes,
        sums=groups * terms * sum_pitch,
        view_tags=8 * TAG_WORDS,
        panel_tags=8 * TAG_WORDS,
        queue=lookahead.queue_bytes(footprints),
        tap_table=8 * terms,
        pixel_tables=8 * math.prod(extents) if choice.along_filters else 0,
    )
    arguments = weight_gradient.GradientArguments(
        tasks=tile_space((slots, *choice.blocks.shape), (1, *choice.blocks.extents)),
        tiles=choice.tiles,
        views=(x_view.arguments, dy_view.arguments),
        footprints=footprints,
        result=problem.weight,
        slot_bytes=problem.groups * problem.filters * problem.depth * ITEMSIZE[problem.weight_dtype],
        taps=tuple([axis.size for axis in problem.axes[D:]]),
        scratch=parts,
        dy_step=pixel_step(extents, dy_view.advances) or 0,
        sum_pitch=sum_pitch,
        group_sum_bytes=terms * sum_pitch,
    )
    vectors = ceil_div(problem.filters, problem.lanes) if choice.along_filters else choice.tile.columns
    widths = choice.tile.widths(vectors)
    micro = MicroKernel(
        problem.compute, problem.operands, problem.lanes, choice.along_filters, choice.tile.rows, widths
    )
    schedule = weight_gradient.GradientSchedule(micro, (x_view.schedule, dy_view.schedule), _result_format(problem))
    cycles = choice.cost * blocking.CYCLES_PER_COST
    return KernelPlan(target, weight_gradient.sum_products, schedule, arguments, end, arguments.tasks.total, cycles)


def _result_format(problem: Correlation) -> weights.PanelFormat:
    """The sums lie in vectors of filters. They are transposed if the weight's terms lie closer together than those."""
    by_taps, step, run = weights.closest_run(problem)
    transposes = run > 1 and (problem.filters == 1 or step <= problem.weight.filter)
    spacing = moves.spacing_of(step if transposes else problem.weight.filter, ITEMSIZE[problem.weight_dtype])
    style = moves.Style(spacing, transposes)
    return weights.PanelFormat(problem.weight_dtype, problem.compute, problem.lanes, style, by_taps)
