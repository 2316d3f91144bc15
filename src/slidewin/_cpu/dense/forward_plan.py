"""Turns the `ForwardChoice` for a correlation into its kernel's schedule, arguments and scratch."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core import ITEMSIZE, ceil_div, maximum, round_up, select
from slidewin._cpu.dense import blocking, forward, lookahead, weights
from slidewin._cpu.dense.forward_balance import for_many_threads
from slidewin._cpu.dense.forward_choice import Chooser, ForwardChoice
from slidewin._cpu.dense.lookahead import Footprint, footprint_of, x_footprint
from slidewin._cpu.dense.micro import MicroKernel, most_columns
from slidewin._cpu.dense.problem import BATCH, Correlation, W
from slidewin._cpu.dense.scratch import laid_out
from slidewin._cpu.dense.tiles import TileSpace, tile_space
from slidewin._cpu.dense.viewer import TAG_WORDS
from slidewin._cpu.dense.views import spread_out
from slidewin._cpu.jit import KernelPlan, Target
from slidewin._cpu.loops.epilogue import Epilogue, Output
from slidewin._cpu.loops.moves import spacing_of
from slidewin._runtime.machine import FEW_THREADS

_LEAST_DIRECT_Y_BYTES = 8 << 20
"""A smaller y is not prefetched if its stores come straight from the registers: they overlap with the next sums."""
_LEAST_INTERLEAVED_LANES, _LEAST_INTERLEAVED_TERMS = 8, 24
"""Interleaving was only measured on x86's wide vectors. A shorter sum would not repay adding up its lanes."""
_CYCLES_PER_WEIGHT_BYTE = 0.5
"""A network's weights come from memory, or at best from the last cache."""


class ForwardPlan(NamedTuple):
    kernel: KernelPlan
    packing: tuple[KernelPlan, int] | None
    """If the weights are packed once, this kernel does so, and writes so many bytes."""
    summed_tiles: int
    """A sample has so many tiles whose channels the kernel sums, which may be none."""


def plan_forward(target: Target, problem: Correlation, packs_once: bool, sums_channels: bool) -> ForwardPlan:
    chooser = Chooser(target, problem, packs_once, sums_channels)
    choice = chooser.best()
    sums_channels &= choice.tiles.extents[BATCH] == 1
    if target.threads > FEW_THREADS:
        choice = for_many_threads(chooser, choice, keeps_tiles=sums_channels)
    panels, tiles = choice.panels, choice.tiles
    tasks, source = _tasks(chooser, choice), _weight_source(chooser, choice)
    cached_panels = _cached_panels(chooser, choice, tasks) if isinstance(source, weights.PanelFormat) else 0
    cached_views, footprints = _cached_views(chooser, choice), _footprints(chooser, choice)

    summed_tiles = tiles.total // tiles.counts[BATCH] if sums_channels else 0

    sum_rows, sum_columns = choice.run, choice.block_filters
    if not choice.along_filters:
        sum_rows, sum_columns = sum_columns, sum_rows
    sum_pitch = spread_out(round_up(sum_columns, chooser.lanes) * chooser.itemsize)
    if choice.is_direct and panels.chunks == 1 and chooser.depth <= forward.PIECE_TERMS:
        sum_rows = 0
    table_bytes = 8 * choice.run if choice.along_filters else 0
    parts, end = laid_out(
        views=cached_views * choice.view.arguments.nbytes,
        sums=sum_rows * sum_pitch,
        panels=cached_panels * panels.nbytes,
        view_tags=8 * TAG_WORDS * cached_views,
        panel_tags=8 * cached_panels,
        queue=lookahead.queue_bytes(footprints),
        tap_table=8 * panels.chunk * problem.taps,
        pixel_tables=table_bytes * (1 + len(problem.outputs)),
    )
    arguments = forward.ForwardArguments(
        tasks,
        tiles,
        choice.view.arguments,
        panels,
        outputs=tuple([image.strides for image in problem.outputs]),
        scratch=parts,
        footprints=footprints,
        flipped=int(problem.flipped),
        taps=problem.taps,
        weight_step=chooser.weight_step,
        cold_tiles=select(chooser.keeps(panels, choice.block_panels), 1, tiles.total),
        cached_views=cached_views,
        cached_panels=cached_panels,
        pixel_table_bytes=table_bytes,
        sum_pitch=sum_pitch,
    )
    schedule = forward.ForwardSchedule(
        _micro_kernel(target, problem, choice),
        choice.view.schedule,
        weights=source,
        epilogue=_epilogue(problem, chooser.y_is_channels_last),
        stores_channels=chooser.y_is_channels_last,
        is_direct=choice.is_direct,
        sums_channels=sums_channels,
    )
    cycles = maximum(choice.cost * blocking.CYCLES_PER_COST, chooser.weight_bytes * _CYCLES_PER_WEIGHT_BYTE)
    kernel = KernelPlan(target, forward.correlate, schedule, arguments, scratch=end, tasks=tasks.total, cycles=cycles)
    packing = weights.plan_packing(target, chooser.packing, panels) if packs_once else None
    return ForwardPlan(kernel, packing, summed_tiles)


def _micro_kernel(target: Target, problem: Correlation, choice: ForwardChoice) -> MicroKernel:
    rows, chunk = choice.tile.rows, choice.panels.chunk
    widths = choice.tile.widths(ceil_div(problem.filters, problem.lanes) if choice.along_filters else None)
    is_narrow = choice.along_filters and problem.operands == "float32" and problem.filters <= problem.lanes
    interleaves = bool(
        is_narrow
        and problem.lanes >= _LEAST_INTERLEAVED_LANES
        and _LEAST_INTERLEAVED_TERMS <= chunk * problem.taps <= forward.PIECE_TERMS
        and problem.channels % 2 == chunk % 2 == 0
        and choice.view.arguments.channel_pitch == ITEMSIZE[problem.compute]
    )
    while interleaves and most_columns(target, rows, is_tight=True) < 2:
        rows -= 1
    return MicroKernel(
        problem.compute, problem.operands, problem.lanes, choice.along_filters, rows, widths, interleaves
    )


def _epilogue(problem: Correlation, along_channels: bool) -> Epilogue:
    outputs = []
    for image in problem.outputs:
        step = image.strides.channel if along_channels else image.strides.positions[W]
        outputs.append(Output(image.dtype, spacing_of(step, image.itemsize), any(image.strides.positions)))
    return Epilogue(problem.epilogue, tuple(outputs))


def _tasks(chooser: Chooser, choice: ForwardChoice) -> TileSpace[int]:
    """With tiles outermost, neighbouring tasks share lines of a channels-last y, and their padding."""
    problem, tiles, panels = chooser.problem, choice.tiles.total, choice.panels
    keeps_all = (choice.blocks == 1) & chooser.keeps(panels, problem.groups * panels.per_group)
    tiles_outside = choice.splits_pixels | (keeps_all & (chooser.y_is_channels_last or problem.is_padded))
    outer_tiles, inner_tiles = select(tiles_outside, tiles, 1), select(tiles_outside, 1, tiles)
    shape = outer_tiles, problem.groups, panels.per_group, inner_tiles, *problem.phases
    return tile_space(shape, extents=(1, choice.groups_per_set, choice.panels_per_block, 1, 1, 1, 1))


def _weight_source(chooser: Chooser, choice: ForwardChoice) -> forward.WeightSource:
    if chooser.is_packed:
        return "packed"
    return "in place" if chooser.is_weight_linear and not choice.along_filters else chooser.packing


def _cached_panels(chooser: Chooser, choice: ForwardChoice, tasks: TileSpace[int]) -> int:
    """With tiles outermost, each panel is needed again. Otherwise only those of one block are."""
    panels = choice.panels
    keeps_block = (choice.tiles.total > 1) & chooser.keeps(panels, choice.block_panels)
    of_block = select(keeps_block, choice.block_panels * chooser.phases * panels.chunks, 1)
    return select(tasks.shape[0] > 1, chooser.repeats * panels.per_group * panels.chunks, of_block)


def _cached_views(chooser: Chooser, choice: ForwardChoice) -> int:
    chunks = choice.panels.chunks
    keeps_tile = chooser.phases > 1 and chunks * choice.view.arguments.nbytes <= chooser.kept_bytes
    return select(
        (choice.blocks > 1) & chooser.keeps_views(choice), choice.tiles.total * chunks, select(keeps_tile, chunks, 1)
    )


def _footprints(chooser: Chooser, choice: ForwardChoice) -> tuple[Footprint[int], ...]:
    """Returns what is prefetched of x, of the weight and of y."""
    problem, extents, strides = chooser.problem, choice.tiles.extents, chooser.problem.y.strides
    is_long = choice.cost >= lookahead.LEAST_COST
    x_is_large = problem.x_bytes >= lookahead.LEAST_BYTES
    has_more_weights = problem.groups * choice.blocks * choice.panels.chunks > choice.groups_per_set
    y_is_large = problem.y_bytes * chooser.phases >= (
        _LEAST_DIRECT_Y_BYTES if choice.is_direct else lookahead.LEAST_BYTES
    )
    y_loops = (choice.block_filters, strides.channel), *zip(extents, strides.positions, strict=True)
    return (
        x_footprint(problem, extents, choice.groups_per_set * choice.panels.chunk, is_long & x_is_large),
        _weight_footprint(chooser, choice, is_long & has_more_weights),
        footprint_of(y_loops, problem.y.itemsize, is_long & y_is_large),
    )


def _weight_footprint(chooser: Chooser, choice: ForwardChoice, is_wanted: bool) -> Footprint[int]:
    problem, panels, strides = chooser.problem, choice.panels, chooser.problem.weight
    if chooser.is_packed:
        return footprint_of(
            [(choice.block_panels, panels.nbytes * panels.chunks * chooser.phases)], panels.nbytes, is_wanted
        )
    filters = choice.block_filters // choice.groups_per_set
    loops = [(choice.groups_per_set, strides.group), (filters, strides.filter), (panels.chunk, strides.channel)]
    loops += zip(panels.taps, strides.taps, strict=True)
    return footprint_of(loops, ITEMSIZE[problem.weight_dtype], is_wanted)
