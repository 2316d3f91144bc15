"""Plans the kernels of `weight_gradient`: which way the lanes run, the blocks of the weight, and the slots."""

from __future__ import annotations

import math
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Axis, Buffer, Shape, ceil_div, contiguous, round_up
from slidewin._cpu.dense import blocking, lookahead, weight_gradient, weights
from slidewin._cpu.dense.blocking import even_part, few_or_many
from slidewin._cpu.dense.micro import MOST_ROWS, RegisterTile, best_tile, most_columns
from slidewin._cpu.dense.problem import BATCH, Correlation, D, W, WeightStrides
from slidewin._cpu.dense.tiles import Tiling, pixel_step
from slidewin._cpu.dense.viewer import TAG_BYTES
from slidewin._cpu.dense.views import Cut, View, source_footprint, spread_out, staged_view, view_in_place
from slidewin._cpu.dense.weight_gradient import Blocks
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops import moves

_BLOCK_TERMS = 288
_BLOCK_FILTERS = 128
_PIXELS = 160
_MOST_RUN, _LEAST_RUN = 2048, 400
_RUN_VIEW_BYTES = 128 << 10
_SLOT_PIXELS, _LEAST_SLOT_PIXELS = 800, 150
"""A slot costs a weight's worth of stores and loads, which so many multiply-adds for each element repay."""
_MOST_SLOT_ELEMENTS = 8 << 20
_FEW_TASKS = 8
_ALIASING_PIXELS, _ALIASING_PLANES = 1024, 4096
"""Bytes. At a multiple of these pitches, what a register tile reads in place would crowd the cache."""
_MOST_TRANSPOSED_TAPS = 49
_REDUCTION_COST = 4
"""Of adding the lanes of one sum."""
_SLOT_ELEMENTS_PER_CYCLE = 4


class _Choice(NamedTuple):
    problem: Correlation
    along_filters: bool
    tile: RegisterTile
    blocks: tuple[Blocks[int], ...]
    tiling: Tiling[int]
    views: tuple[View, View]
    cost: float


def _blocks(extent: int, size: int) -> Blocks[int]:
    return Blocks(extent, size, ceil_div(extent, size))


def _choose(target: Target, problem: Correlation, along_filters: bool) -> _Choice:
    itemsize = ITEMSIZE[problem.compute]
    lanes = target.vector_bytes // itemsize
    x_is_channels_last = problem.is_channels_last(problem.x, problem.channels)
    least = lanes if x_is_channels_last and problem.taps <= _MOST_TRANSPOSED_TAPS else 1
    chunk = even_part(problem.channels, max(least, _BLOCK_TERMS // problem.taps), lanes)
    terms, groups = chunk * problem.taps, 1
    if along_filters:
        tile = best_tile(target, few_or_many(terms), ceil_div(problem.filters, lanes))
        width = tile.columns * lanes
        filters = min(problem.filters, round_up(even_part(problem.filters, _BLOCK_FILTERS), width))
        pixels, multiple = _PIXELS, 1
    else:
        tile = _dot_tile(target, terms, problem.filters, lanes)
        filters = even_part(problem.filters, _BLOCK_FILTERS, lanes)
        if (chunk, filters) == (problem.channels, problem.filters):
            groups = blocking.groups_to_fill_lanes(problem, lanes)
        pixel_bytes = groups * (chunk * problem.axes[-1].size + filters) * itemsize
        pixels = min(_MOST_RUN, max(_LEAST_RUN, _RUN_VIEW_BYTES // pixel_bytes))
        multiple = lanes
    vector = problem.compute, lanes

    def view_of(extents: Shape) -> View:
        if _can_read_x_in_place(problem, extents, along_filters):
            return view_in_place(problem.axes, problem.x)
        if along_filters:
            cuts = blocking.compact_cuts(problem.axes, extents)
        else:
            cuts = blocking.run_cuts(problem.axes, extents, with_gaps=False)
        planar = not (along_filters and x_is_channels_last and problem.channels > 1)
        return staged_view(problem.axes, cuts, groups * chunk, problem.x, None, vector=vector, planar=planar)

    tiling, x_view = blocking.fitted(problem, pixels, multiple, BATCH, view_of)
    axes, cuts = _dy_axes(tiling), [Cut(1, 1, n) for n in tiling.extents]
    staged_filters = round_up(filters, lanes) if along_filters else groups * filters
    dy_view = staged_view(axes, cuts, staged_filters, problem.y, None, vector=vector, planar=not along_filters)
    if _can_read_dy_in_place(problem, tiling.extents, along_filters, lanes):
        dy_view = view_in_place(axes, problem.y)
    blocks = _blocks(problem.groups, groups), _blocks(problem.filters, filters), _blocks(problem.channels, chunk)
    run = math.prod(tiling.extents)
    if along_filters:
        cost = tile.cost(terms, ceil_div(filters, lanes)) * run
    else:
        cost = tile.cost(terms, round_up(filters, tile.columns)) * (ceil_div(run, lanes) + _REDUCTION_COST)
    cost = (groups * cost + x_view.cost + dy_view.cost) * math.prod([each.parts for each in blocks])
    return _Choice(problem, along_filters, tile, blocks, tiling, (x_view, dy_view), cost * problem.pixels / run)


def _dy_axes(tiling: Tiling[int]) -> list[Axis]:
    return [Axis(outputs, outputs) for outputs in tiling.outputs]


def _can_read_x_in_place(problem: Correlation, extents: Shape, along_filters: bool) -> bool:
    x = problem.x
    if x.dtype != problem.compute or problem.is_padded:
        return False
    steps = tuple([axis.stride * step for axis, step in zip(problem.axes, x.strides.positions, strict=True)])
    if along_filters:
        return steps[W] % _ALIASING_PIXELS != 0 and x.strides.channel % _ALIASING_PLANES != 0
    return pixel_step(extents, steps) == x.itemsize


def _can_read_dy_in_place(problem: Correlation, extents: Shape, along_filters: bool, lanes: int) -> bool:
    dy = problem.y
    step = pixel_step(extents, dy.strides.positions)
    if dy.dtype != problem.compute or step is None:
        return False
    if not along_filters:
        return step == dy.itemsize
    return dy.strides.channel == dy.itemsize and problem.filters % lanes == 0 and step % _ALIASING_PIXELS != 0


def _dot_tile(target: Target, terms: int, filters: int, lanes: int) -> RegisterTile:
    """Its columns are a power of two. With its rows, they must not need more addresses than there are registers."""
    tiles = [
        RegisterTile(rows, columns)
        for columns in (1, 2, 4)
        for rows in range(min(terms, 3), min(terms, MOST_ROWS) + 1)
        if columns <= min(lanes, most_columns(target, rows))
    ]
    return min(tiles, key=lambda tile: tile.cost(terms, round_up(filters, tile.columns)))


def _exchanged(problem: Correlation) -> Correlation:
    """For a pointwise problem, in which x and dy can swap parts."""
    weight = problem.weight._replace(filter=problem.weight.channel, channel=problem.weight.filter)
    return problem._replace(
        filters=problem.channels, channels=problem.filters, x=problem.y, outputs=(problem.x,), weight=weight
    )


def launch_weight_gradient(program: CpuProgram, problem: Correlation, x: Buffer, dy: Buffer, result: Buffer) -> None:
    """The problem's weight is `result`, which is dense."""
    choices = [_choose(program.target, problem, along_filters) for along_filters in (True, False)]
    is_pointwise = all([axis == Axis(axis.length, axis.length, after=axis.after) for axis in problem.axes])
    if is_pointwise:
        choices.append(_choose(program.target, _exchanged(problem), along_filters=True))
    choice = min(choices, key=lambda each: (blocking.is_huge(each.views[0]), each.cost))
    if choice.problem is not problem:
        x, dy = dy, x
    slots = _slots(choice)
    if slots == 1:
        program.launch(_plan(program.target, choice, 1), x, dy, result)
        return
    elements = math.prod(result.shape)
    partial = program.temporary(contiguous(problem.compute, (slots, elements)))
    program.launch(_plan(program.target, choice._replace(problem=_widened(choice.problem)), slots), x, dy, partial)
    arguments = weight_gradient.SlotArguments(ceil_div(elements, weight_gradient.ELEMENTS_PER_TASK), elements, slots)
    dtypes, cycles = (problem.compute, result.dtype), elements * slots / _SLOT_ELEMENTS_PER_CYCLE
    adding = KernelPlan(
        program.target, weight_gradient.add_slots, dtypes, arguments, scratch=0, tasks=arguments.tasks, cycles=cycles
    )
    program.launch(adding, partial, result)


def _slots(choice: _Choice) -> int:
    problem, blocks = choice.problem, math.prod([each.parts for each in choice.blocks])
    for_few_tasks = min(problem.pixels // _LEAST_SLOT_PIXELS, ceil_div(_FEW_TASKS, blocks))
    affordable = max(problem.pixels // _SLOT_PIXELS, for_few_tasks)
    room = _MOST_SLOT_ELEMENTS // (problem.groups * problem.filters * problem.depth)
    slots = min(ceil_div(blocking.wanted_tasks(choice.cost), blocks), math.prod(choice.tiling.counts), affordable, room)
    return max(1, slots - slots * blocks % 2)  # an even number of threads is likely


def _widened(problem: Correlation) -> Correlation:
    """With a weight in the type of the arithmetic."""
    growth, old = ITEMSIZE[problem.compute] // ITEMSIZE[problem.weight_dtype], problem.weight
    taps = tuple([stride * growth for stride in old.taps])
    weight = WeightStrides(old.group * growth, old.filter * growth, old.channel * growth, taps, old.phases)
    return problem._replace(weight_dtype=problem.compute, weight=weight)


def _plan(target: Target, choice: _Choice, slots: int) -> KernelPlan:
    problem, (groups, filters, channels) = choice.problem, choice.blocks
    itemsize, result_itemsize = ITEMSIZE[problem.compute], ITEMSIZE[problem.weight_dtype]
    lanes, terms = target.vector_bytes // itemsize, channels.size * problem.taps
    sum_pitch = spread_out(round_up(filters.size, lanes if choice.along_filters else choice.tile.columns) * itemsize)
    views, extents = tuple([view.arguments for view in choice.views]), choice.tiling.extents
    footprints = lookahead.NOTHING, lookahead.NOTHING
    if choice.cost >= lookahead.LEAST_COST and problem.x_bytes + problem.y_bytes >= lookahead.LEAST_BYTES:
        footprints = (
            source_footprint(problem.axes, extents, groups.size * channels.size, problem.x),
            source_footprint(_dy_axes(choice.tiling), extents, groups.size * filters.size, problem.y),
        )
    starts, end = blocking.laid_out(
        x=views[0].nbytes,
        dy=views[1].nbytes,
        sums=groups.size * terms * sum_pitch,
        tags=2 * TAG_BYTES,
        queue=lookahead.queue_bytes(footprints),
        tap_table=8 * terms,
        pixel_table=8 * math.prod(extents) if choice.along_filters else 0,
    )
    arguments = weight_gradient.GradientArguments(
        tasks=slots * groups.parts * filters.parts * channels.parts,
        slots=slots,
        slot_bytes=problem.groups * problem.filters * problem.depth * result_itemsize,
        tiles=math.prod(choice.tiling.counts),
        blocks=choice.blocks,
        tiling=choice.tiling,
        views=views,
        group_strides=(problem.x.strides.group, problem.y.strides.group),
        footprints=footprints,
        result=problem.weight,
        taps=tuple([axis.size for axis in problem.axes[D:]]),
        scratch=weight_gradient.GradientScratch(**starts),
        dy_step=pixel_step(extents, choice.views[1].advances) or 0,
        sum_pitch=sum_pitch,
        group_sum_bytes=terms * sum_pitch,
    )
    vectors = ceil_div(problem.filters, lanes) if choice.along_filters else choice.tile.columns
    schedule = weight_gradient.GradientSchedule(
        (problem.x.dtype, problem.y.dtype),
        problem.compute,
        lanes,
        choice.along_filters,
        rows=choice.tile.rows,
        widths=choice.tile.widths(vectors),
        staging=(choice.views[0].staging, choice.views[1].staging),
        result=_result(problem),
    )
    cycles = choice.cost * blocking.CYCLES_PER_COST
    return KernelPlan(target, weight_gradient.sum_products, schedule, arguments, end, arguments.tasks, cycles)


def _result(problem: Correlation) -> weight_gradient.Result:
    by_taps, step, run = weights.closest_run(problem)
    along_filters = run == 1 or (problem.filters > 1 and problem.weight.filter < step)
    spacing = moves.spacing_of(problem.weight.filter if along_filters else step, ITEMSIZE[problem.weight_dtype])
    return weight_gradient.Result(problem.weight_dtype, along_filters, spacing, by_taps)
