"""Turns the `ForwardChoice` for a correlation into its kernel's schedule, arguments and scratch."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core import ITEMSIZE, ceil_div, round_up
from slidewin._cpu.dense import blocking, forward, lookahead, weights
from slidewin._cpu.dense.forward_choice import KEPT_BYTES, Chooser, ForwardChoice
from slidewin._cpu.dense.lookahead import NOTHING, Footprint, footprint_of, x_footprint
from slidewin._cpu.dense.micro import MicroKernel
from slidewin._cpu.dense.problem import BATCH, Correlation, W
from slidewin._cpu.dense.scratch import laid_out
from slidewin._cpu.dense.tiles import TileSpace, tile_space
from slidewin._cpu.dense.viewer import TAG_WORDS
from slidewin._cpu.dense.views import spread_out
from slidewin._cpu.jit import KernelPlan, Target
from slidewin._cpu.loops.epilogue import Epilogue, Output
from slidewin._cpu.loops.moves import spacing_of

_LEAST_DIRECT_Y_BYTES = 8 << 20
"""A smaller y is not prefetched if its stores come straight from the registers: they overlap with the next sums."""
_CYCLES_PER_WEIGHT_BYTE = 0.5
"""A network's weights come from memory, or at best from the last cache."""


class ForwardPlan(NamedTuple):
    kernel: KernelPlan
    packing: tuple[KernelPlan, int] | None
    """If the weights are packed once, this kernel does so, and writes so many bytes."""
    summed_tiles: int
    """A sample has so many tiles whose channels the kernel sums, which may be none."""


def plan_forward(target: Target, problem: Correlation, packs_once: bool, sums_channels: bool) -> ForwardPlan:
    chooser = Chooser(target, problem, packs_once)
    choice = chooser.best()
    panels, tiles = choice.panels, choice.tiles
    tasks, source = _tasks(chooser, choice), _weight_source(chooser, choice)
    cached_panels = _cached_panels(chooser, choice, tasks) if isinstance(source, weights.PanelFormat) else 0
    cached_views, footprints = _cached_views(chooser, choice), _footprints(chooser, choice)

    sums_channels &= tiles.extents[BATCH] == 1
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
        cold_tiles=1 if chooser.keeps(panels, choice.block_panels) else tiles.total,
        cached_views=cached_views,
        cached_panels=cached_panels,
        pixel_table_bytes=table_bytes,
        sum_pitch=sum_pitch,
    )
    widths = choice.tile.widths(ceil_div(problem.filters, problem.lanes) if choice.along_filters else None)
    schedule = forward.ForwardSchedule(
        MicroKernel(problem.compute, problem.lanes, choice.along_filters, choice.tile.rows, widths),
        choice.view.schedule,
        weights=source,
        epilogue=_epilogue(problem, chooser.y_is_channels_last),
        stores_channels=chooser.y_is_channels_last,
        is_direct=choice.is_direct,
        sums_channels=sums_channels,
    )
    fetched = chooser.repeats * problem.filters * chooser.depth * chooser.itemsize
    cycles = max(choice.cost * blocking.CYCLES_PER_COST, fetched * _CYCLES_PER_WEIGHT_BYTE)
    kernel = KernelPlan(target, forward.correlate, schedule, arguments, scratch=end, tasks=tasks.total, cycles=cycles)
    packing = weights.plan_packing(target, chooser.packing, panels) if packs_once else None
    return ForwardPlan(kernel, packing, summed_tiles)


def _epilogue(problem: Correlation, along_channels: bool) -> Epilogue:
    outputs = []
    for image in problem.outputs:
        step = image.strides.channel if along_channels else image.strides.positions[W]
        outputs.append(Output(image.dtype, spacing_of(step, image.itemsize), any(image.strides.positions)))
    return Epilogue(problem.epilogue, tuple(outputs))


def _tasks(chooser: Chooser, choice: ForwardChoice) -> TileSpace[int]:
    """With tiles outermost, neighbouring tasks share lines of a channels-last y, and their padding."""
    problem, tiles, panels = chooser.problem, choice.tiles.total, choice.panels
    keeps_all = choice.blocks == 1 and chooser.keeps(panels, problem.groups * panels.per_group)
    tiles_outside = chooser.splits_pixels or (keeps_all and (chooser.y_is_channels_last or problem.is_padded))
    outer_tiles, inner_tiles = (tiles, 1) if tiles_outside else (1, tiles)
    shape = outer_tiles, problem.groups, panels.per_group, inner_tiles, *problem.phases
    return tile_space(shape, extents=(1, choice.groups_per_set, choice.panels_per_block, 1, 1, 1, 1))


def _weight_source(chooser: Chooser, choice: ForwardChoice) -> forward.WeightSource:
    if chooser.is_packed:
        return "packed"
    return "in place" if chooser.is_weight_linear and not choice.along_filters else chooser.packing


def _cached_panels(chooser: Chooser, choice: ForwardChoice, tasks: TileSpace[int]) -> int:
    panels = choice.panels
    if tasks.shape[0] > 1:  # tiles are outermost, so each panel is needed again
        return chooser.repeats * panels.per_group * panels.chunks
    if choice.tiles.total > 1 and chooser.keeps(panels, choice.block_panels):
        return choice.block_panels * chooser.phases * panels.chunks
    return 1


def _cached_views(chooser: Chooser, choice: ForwardChoice) -> int:
    chunks = choice.panels.chunks
    if choice.blocks > 1 and choice.keeps_views:
        return choice.tiles.total * chunks
    return chunks if chooser.phases > 1 and chunks * choice.view.arguments.nbytes <= KEPT_BYTES else 1


def _footprints(chooser: Chooser, choice: ForwardChoice) -> tuple[Footprint[int], ...]:
    problem, extents = chooser.problem, choice.tiles.extents
    x = weight = y = NOTHING
    if choice.cost < lookahead.LEAST_COST:
        return x, weight, y
    if problem.x_bytes >= lookahead.LEAST_BYTES:
        x = x_footprint(problem, extents, choice.groups_per_set * choice.panels.chunk)
    if problem.groups * choice.blocks * choice.panels.chunks > choice.groups_per_set:
        weight = _weight_footprint(chooser, choice)
    if problem.y_bytes * chooser.phases >= (_LEAST_DIRECT_Y_BYTES if choice.is_direct else lookahead.LEAST_BYTES):
        strides = problem.y.strides
        loops = (choice.block_filters, strides.channel), *zip(extents, strides.positions, strict=True)
        y = footprint_of(loops, problem.y.itemsize)
    return x, weight, y


def _weight_footprint(chooser: Chooser, choice: ForwardChoice) -> Footprint[int]:
    problem, panels, strides = chooser.problem, choice.panels, chooser.problem.weight
    if chooser.is_packed:
        return footprint_of([(choice.block_panels, panels.nbytes * panels.chunks * chooser.phases)], panels.nbytes)
    filters = choice.block_filters // choice.groups_per_set
    loops = [(choice.groups_per_set, strides.group), (filters, strides.filter), (panels.chunk, strides.channel)]
    return footprint_of([*loops, *zip(panels.taps, strides.taps, strict=True)], ITEMSIZE[problem.weight_dtype])
