"""From the `Choice` for a correlation to its kernel's schedule, arguments and scratch."""

from __future__ import annotations

from typing import NamedTuple

from slidewin._core import ITEMSIZE, ceil_div, round_up
from slidewin._cpu.dense import blocking, forward, lookahead, weights
from slidewin._cpu.dense.forward_choice import KEPT_BYTES, Choice, Chooser
from slidewin._cpu.dense.lookahead import NOTHING, Footprint, footprint_of
from slidewin._cpu.dense.problem import BATCH, Correlation, W
from slidewin._cpu.dense.viewer import TAG_BYTES
from slidewin._cpu.dense.views import source_footprint, spread_out
from slidewin._cpu.jit import KernelPlan, Target
from slidewin._cpu.loops.epilogue import Epilogue, Output
from slidewin._cpu.loops.moves import spacing_of

_LEAST_DIRECT_Y_BYTES = 8 << 20
"""To be prefetched. Stores that come straight from the registers overlap with the next sums anyway."""
_CYCLES_PER_WEIGHT_BYTE = 0.5
"""A network's weights come from memory, or at best from the last cache."""
_PACKED_BYTES_PER_CYCLE = 8


class ForwardPlan(NamedTuple):
    kernel: KernelPlan
    packing: KernelPlan | None
    """If the weights are packed once, what does so."""
    packed_bytes: int
    summed_tiles: int
    """Of one sample, if the kernel leaves the sums of each one's channels."""


def plan_forward(
    target: Target, problem: Correlation, packs_once: bool = False, sums_channels: bool = False
) -> ForwardPlan:
    chooser = Chooser(target, problem, packs_once)
    choice = chooser.best()
    panels, tasks, source = choice.panels, _tasks(chooser, choice), _weight_source(chooser, choice)
    cached_panels = _cached_panels(chooser, choice, tasks) if isinstance(source, weights.Packing) else 0
    cached_views, footprints = _cached_views(chooser, choice), _footprints(chooser, choice)

    sums_channels &= choice.tiling.extents[BATCH] == 1
    summed_tiles = choice.tiles // choice.tiling.counts[BATCH] if sums_channels else 0

    sum_rows, sum_columns = choice.run, choice.block_filters
    if not choice.along_filters:
        sum_rows, sum_columns = sum_columns, sum_rows
    sum_pitch = spread_out(round_up(sum_columns, chooser.lanes) * chooser.itemsize)
    if choice.is_direct and panels.chunks == 1 and chooser.depth <= forward.PIECE_TERMS:
        sum_rows = 0
    table_bytes = 8 * choice.run if choice.along_filters else 0
    starts, end = blocking.laid_out(
        views=cached_views * choice.view.arguments.nbytes,
        sums=sum_rows * sum_pitch,
        panels=cached_panels * panels.nbytes,
        view_tags=cached_views * TAG_BYTES,
        panel_tags=8 * cached_panels,
        queue=lookahead.queue_bytes(footprints),
        tap_table=8 * panels.chunk * problem.taps,
        pixel_tables=table_bytes * (1 + len(problem.outputs)),
    )
    arguments = forward.ForwardArguments(
        tasks,
        choice.tiling,
        choice.view.arguments,
        panels,
        outputs=tuple([image.strides for image in problem.outputs]),
        scratch=forward.ForwardScratch(**starts, pixel_table_bytes=table_bytes),
        footprints=footprints,
        x_group=problem.x.strides.group,
        scale_group=problem.x_scale.strides.group if problem.x_scale else 0,
        flipped=int(problem.flipped),
        taps=problem.taps,
        weight_step=chooser.weight_step,
        cold_tiles=1 if chooser.keeps(panels, choice.block_panels) else choice.tiles,
        cached_views=cached_views,
        cached_panels=cached_panels,
        sum_pitch=sum_pitch,
    )
    schedule = forward.ForwardSchedule(
        problem.x.dtype,
        problem.compute,
        chooser.lanes,
        choice.along_filters,
        rows=choice.tile.rows,
        widths=choice.tile.widths(ceil_div(problem.filters, chooser.lanes) if choice.along_filters else None),
        staging=choice.view.staging,
        weights=source,
        epilogue=_epilogue(problem, chooser.y_is_channels_last),
        stores_channels=chooser.y_is_channels_last,
        is_direct=choice.is_direct,
        sums_channels=sums_channels,
    )
    fetched = chooser.repeats * problem.filters * chooser.depth * chooser.itemsize
    cycles = max(choice.cost * blocking.CYCLES_PER_COST, fetched * _CYCLES_PER_WEIGHT_BYTE)
    kernel = KernelPlan(target, forward.correlate, schedule, arguments, scratch=end, tasks=tasks.total, cycles=cycles)
    if not packs_once:
        return ForwardPlan(kernel, None, 0, summed_tiles)
    count = chooser.repeats * panels.per_group * panels.chunks
    nbytes = count * panels.nbytes
    cycles = nbytes / _PACKED_BYTES_PER_CYCLE
    packing = KernelPlan(
        target, weights.pack_weights, chooser.packing, (count, panels), scratch=0, tasks=count, cycles=cycles
    )
    return ForwardPlan(kernel, packing, nbytes, summed_tiles)


def _epilogue(problem: Correlation, along_channels: bool) -> Epilogue:
    outputs = []
    for image in problem.outputs:
        step = image.strides.channel if along_channels else image.strides.positions[W]
        outputs.append(Output(image.dtype, spacing_of(step, image.itemsize), any(image.strides.positions)))
    return Epilogue(problem.epilogue, tuple(outputs))


def _tasks(chooser: Chooser, choice: Choice) -> forward.Tasks[int]:
    """With tiles outermost, neighbouring tasks share lines of a channels-last y, and their padding."""
    problem, tiles = chooser.problem, choice.tiles
    sets = ceil_div(problem.groups, choice.groups_per_set)
    keeps_all = choice.blocks == 1 and chooser.keeps(choice.panels, problem.groups * choice.panels.per_group)
    tiles_outside = chooser.splits_pixels or (keeps_all and (chooser.y_is_channels_last or problem.is_padded))
    return forward.Tasks(
        total=tiles * sets * choice.blocks * chooser.phases,
        outer_tiles=tiles if tiles_outside else 1,
        group_sets=sets,
        blocks=choice.blocks,
        inner_tiles=1 if tiles_outside else tiles,
        groups_per_set=choice.groups_per_set,
        panels_per_block=choice.panels_per_block,
    )


def _weight_source(chooser: Chooser, choice: Choice) -> forward.WeightSource:
    if chooser.is_packed:
        return "packed"
    return "in place" if chooser.is_weight_linear and not choice.along_filters else chooser.packing


def _cached_panels(chooser: Chooser, choice: Choice, tasks: forward.Tasks[int]) -> int:
    panels = choice.panels
    if tasks.outer_tiles > 1:
        return chooser.repeats * panels.per_group * panels.chunks
    if choice.tiles > 1 and chooser.keeps(panels, choice.block_panels):
        return choice.block_panels * chooser.phases * panels.chunks
    return 1


def _cached_views(chooser: Chooser, choice: Choice) -> int:
    if choice.blocks > 1 and choice.keeps_views:
        return choice.views
    chunks = choice.panels.chunks
    return chunks if chooser.phases > 1 and chunks * choice.view.arguments.nbytes <= KEPT_BYTES else 1


def _footprints(chooser: Chooser, choice: Choice) -> forward.Footprints[int]:
    problem, extents = chooser.problem, choice.tiling.extents
    x = weight = y = NOTHING
    if choice.cost < lookahead.LEAST_COST:
        return forward.Footprints(x, weight, y)
    if problem.x_bytes >= lookahead.LEAST_BYTES:
        x = source_footprint(problem.axes, extents, choice.groups_per_set * choice.panels.chunk, problem.x)
    if problem.groups * choice.blocks * choice.panels.chunks > choice.groups_per_set:
        weight = _weight_footprint(chooser, choice)
    if problem.y_bytes * chooser.phases >= (_LEAST_DIRECT_Y_BYTES if choice.is_direct else lookahead.LEAST_BYTES):
        strides = problem.y.strides
        loops = (choice.block_filters, strides.channel), *zip(extents, strides.positions, strict=True)
        y = footprint_of(loops, problem.y.itemsize)
    return forward.Footprints(x, weight, y)


def _weight_footprint(chooser: Chooser, choice: Choice) -> Footprint[int]:
    problem, panels, strides = chooser.problem, choice.panels, chooser.problem.weight
    if chooser.is_packed:
        return footprint_of([(choice.block_panels, panels.nbytes * panels.chunks * chooser.phases)], panels.nbytes)
    filters = choice.block_filters // choice.groups_per_set
    loops = [(choice.groups_per_set, strides.group), (filters, strides.filter), (panels.chunk, strides.channel)]
    return footprint_of([*loops, *zip(panels.taps, strides.taps, strict=True)], ITEMSIZE[problem.weight_dtype])
