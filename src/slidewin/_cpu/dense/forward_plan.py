"""Plans the kernel of `forward`: which way its lanes run, its register tile, and its tasks."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.window import Shape, ceil_div, round_up
from slidewin._cpu.dense import blocking, forward, moves, weights
from slidewin._cpu.dense.blocking import MANY, even_part
from slidewin._cpu.dense.epilogue import epilogue_of
from slidewin._cpu.dense.micro import RegisterTile, best_tile
from slidewin._cpu.dense.problem import BATCH, Correlation, W
from slidewin._cpu.dense.tiles import Tiling
from slidewin._cpu.dense.views import Cut, View, spread_out, staged_view, view_in_place
from slidewin._cpu.dense.weights import Panels
from slidewin._cpu.jit.frame import LINE
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target

_CHUNK_TERMS = 640
"""A panel of so many stays in the second-level cache beside a tile of x."""
_KEPT_PANEL_BYTES = 384 << 10
_MOST_SUM_BYTES = 128 << 10
_MOST_PIXELS, _LEAST_PIXELS = 512, 48
_PIXELS_TO_REPAY_PACKING = 400
_MOST_RUN = 2048
_RUN_VIEW_BYTES = 96 << 10
_FILTERS_TO_REPAY_STAGING = 96
_PIXEL_LANE_PANEL = 48
_WELL_FILLED = 0.7
_FEW_PLANES = 8
"""x is read in place from no more planes than a set of the cache has ways."""


class _Choice(NamedTuple):
    along_filters: bool
    tile: RegisterTile
    panels: Panels[int]
    panels_per_block: int
    groups_per_set: int
    tiling: Tiling[int]
    view: View
    run: int
    """The places for a tile's pixels among the sums, any gaps included."""
    is_direct: bool
    cost: float


class _Planner:
    def __init__(self, target: Target, problem: Correlation, is_packed: bool) -> None:
        self.target, self.problem, self.is_packed = target, problem, is_packed
        self.itemsize = ITEMSIZE[problem.compute]
        self.lanes = lanes = target.vector_bytes // self.itemsize
        self.pixels, self.depth = problem.pixels, problem.depth
        self.chunk = even_part(problem.channels, _CHUNK_TERMS // problem.taps, lanes)
        self.repeats = problem.groups * math.prod(problem.phases)
        self.least_cost = self.repeats * self.pixels * problem.filters * (self.depth + moves.COPY_COST) / lanes
        self.tasks = blocking.wanted_tasks(self.least_cost)
        self.y_is_channels_last = problem.is_channels_last(problem.y, problem.filters)
        self.packing = weights.packing_of(problem, lanes)
        _, self.weight_step, run = weights.closest_run(problem)
        self.is_weight_linear = problem.weight_dtype == problem.compute and run == self.depth and self.packing.by_taps

    def best(self) -> _Choice:
        filters = self.problem.filters
        if self.y_is_channels_last and filters >= _WELL_FILLED * round_up(filters, self.lanes):
            return self._filter_lanes()
        choices = [self._pixel_lanes(with_gaps=False)]
        if self.problem.axes[W].size > 1 and math.prod(choices[0].tiling.extents[:W]) > 1:
            choices.append(self._pixel_lanes(with_gaps=True))
        if choices[0].cost > 1.3 * self.least_cost:
            choices.append(self._filter_lanes())
        return min(choices, key=lambda choice: choice.cost)

    def _filter_lanes(self) -> _Choice:
        problem, lanes = self.problem, self.lanes
        vectors = ceil_div(problem.filters, lanes)
        tile = best_tile(self.target, self.pixels if self.pixels < 200 else MANY, vectors)
        panels = weights.panels_of(problem, tile.columns * lanes, self.chunk, lanes)
        is_in_place = self._can_read_in_place()
        panel_bytes = panels.nbytes * panels.chunks * math.prod(problem.phases)

        # Threads that share out the larger operand each read all of the smaller one.
        per_block = panels.per_group
        if self.pixels < problem.filters or per_block * panel_bytes > _KEPT_PANEL_BYTES:
            least = 1 if is_in_place else ceil_div(_FILTERS_TO_REPAY_STAGING, panels.width)
            most = min(_KEPT_PANEL_BYTES // panel_bytes, per_block * self.repeats // self.tasks)
            per_block = even_part(per_block, max(least, most))
        blocks = ceil_div(panels.per_group, per_block)
        pixels = min(_MOST_PIXELS, max(_LEAST_PIXELS, self.pixels * blocks * self.repeats // self.tasks))
        is_repacked = per_block * panel_bytes > _KEPT_PANEL_BYTES
        if is_repacked:
            pixels = max(pixels, _PIXELS_TO_REPAY_PACKING)
        if not self.y_is_channels_last or panels.chunks > 1:
            pixels = min(pixels, max(_LEAST_PIXELS, _MOST_SUM_BYTES // (per_block * panels.pitch)))

        def view_of(extents: Shape) -> View:
            if is_in_place:
                return view_in_place(problem.axes, problem.x)
            planar = not problem.is_channels_last(problem.x, problem.channels) or problem.channels == 1
            return self._staged(blocking.compact_cuts(problem.axes, extents), self.chunk, planar)

        tiling, view = blocking.fitted(problem, pixels, tile.rows, BATCH, view_of)
        run = math.prod(tiling.extents)
        tiles, is_direct = self.pixels / run, self.y_is_channels_last
        cost = tile.cost(run, vectors) * self.depth + self._drain_cost(tiling, is_direct, transposes=True)
        cost = tiles * (self.repeats * cost + view.cost * panels.chunks * blocks * problem.groups)
        cost += self._packing_cost(tiles if is_repacked else 1)
        return _Choice(True, tile, panels, per_block, 1, tiling, view, run, is_direct, cost)

    def _pixel_lanes(self, with_gaps: bool) -> _Choice:
        problem, lanes = self.problem, self.lanes
        tile = best_tile(self.target, problem.filters if problem.filters < 200 else MANY, MANY)
        panels = weights.panels_of(
            problem, round_up(min(problem.filters, _PIXEL_LANE_PANEL), tile.rows), self.chunk, lanes
        )
        groups = 1
        if panels.chunks == 1 and all([each.group == problem.filters * each.channel for _, each in problem.outputs]):
            groups = blocking.groups_to_fill_lanes(problem, lanes)
        sets, multiple = ceil_div(problem.groups, groups), tile.columns * lanes
        copies = 1 if with_gaps else problem.axes[W].size
        most = _RUN_VIEW_BYTES // (groups * self.chunk * copies * self.itemsize)
        most = min(_MOST_RUN, max(4 * multiple, most))
        pixels = min(most, max(2 * multiple, self.pixels * sets * math.prod(problem.phases) // self.tasks))

        def view_of(extents: Shape) -> View:
            return self._staged(blocking.run_cuts(problem.axes, extents, with_gaps), groups * self.chunk, planar=True)

        first_axis = blocking.first_axis_of_run(problem, lanes)
        tiling, view = blocking.fitted(problem, pixels, multiple, first_axis, view_of)
        spanned = [(axis, extent) for axis, extent in enumerate(tiling.extents) if extent > 1]
        advances = view.advances
        run = 1 + sum([(extent - 1) * advances[axis] for axis, extent in spanned]) // self.itemsize
        is_direct = not self.y_is_channels_last and all(
            strides.positions[axis] * self.itemsize == advances[axis] * strides.positions[W]
            for _, strides in problem.outputs
            for axis, _ in spanned
        )
        per_block, tiles = panels.per_group, self.pixels / math.prod(tiling.extents)
        if groups == 1:
            most = per_block * math.prod(tiling.counts) * self.repeats // self.tasks
            if not is_direct or panels.chunks > 1:
                most = min(most, _MOST_SUM_BYTES // (panels.width * run * self.itemsize))
            per_block = even_part(per_block, max(ceil_div(_FILTERS_TO_REPAY_STAGING, panels.width), most))
        blocks = ceil_div(panels.per_group, per_block)
        cost = tile.cost(problem.filters, ceil_div(run, lanes)) * self.depth
        cost += self._drain_cost(tiling, is_direct, transposes=self.y_is_channels_last)
        cost = tiles * (self.repeats * cost + view.cost * panels.chunks * blocks * sets)
        if not self.is_weight_linear:
            is_repacked = per_block * panels.nbytes * panels.chunks * math.prod(problem.phases) > _KEPT_PANEL_BYTES
            cost += self._packing_cost(tiles if is_repacked else 1)
        return _Choice(False, tile, panels, per_block, groups, tiling, view, run, is_direct, cost)

    def _can_read_in_place(self) -> bool:
        problem, x = self.problem, self.problem.x
        if x.dtype != problem.compute or problem.x_scale is not None or problem.is_padded:
            return False
        if problem.channels <= _FEW_PLANES:
            return True
        pitch = x.strides.positions[W] * problem.axes[W].dilation
        return abs(x.strides.channel) < LINE and (problem.taps == 1 or spread_out(pitch) == pitch)

    def _staged(self, cuts: list[Cut], channels: int, planar: bool) -> View:
        problem, vector = self.problem, (self.problem.compute, self.lanes)
        return staged_view(problem.axes, cuts, channels, problem.x, problem.x_scale, vector=vector, planar=planar)

    def _drain_cost(self, tiling: Tiling[int], is_direct: bool, transposes: bool) -> float:
        """For one tile of one group."""
        pixels, filters = math.prod(tiling.extents), self.problem.filters
        vectors = pixels * filters / self.lanes
        if is_direct:
            return vectors * moves.COPY_COST
        fill = tiling.extents[W] / round_up(tiling.extents[W], self.lanes)
        return vectors * (moves.COPY_COST + (moves.TRANSPOSE_COST if transposes else moves.COPY_COST / fill))

    def _packing_cost(self, times: float) -> float:
        vectors = self.repeats * self.depth * ceil_div(self.problem.filters, self.lanes)
        return 0 if self.is_packed else max(2, times) * vectors * self.packing.style.cost(self.lanes)


class ForwardPlan(NamedTuple):
    kernel: KernelPlan
    packing: KernelPlan | None
    """If the weights are packed once, what does so."""
    packed_bytes: int


def plan_forward(target: Target, problem: Correlation, packs_once: bool = False) -> ForwardPlan:
    planner = _Planner(target, problem, packs_once)
    choice, lanes = planner.best(), planner.lanes
    panels, tiles, phases = choice.panels, math.prod(choice.tiling.counts), math.prod(problem.phases)
    sets, blocks = ceil_div(problem.groups, choice.groups_per_set), ceil_div(panels.per_group, choice.panels_per_block)

    all_panels = problem.groups * panels.per_group * phases * panels.chunks
    block_panels = choice.groups_per_set * choice.panels_per_block * phases * panels.chunks
    keeps_all = all_panels * panels.nbytes <= _KEPT_PANEL_BYTES and planner.pixels >= problem.filters
    slots = all_panels if keeps_all else block_panels
    if slots * panels.nbytes > _KEPT_PANEL_BYTES or tiles == 1:
        slots = 1
    source: weights.Packing | Literal["in place", "packed"] = planner.packing
    if packs_once:
        source, slots = "packed", 0
    elif not choice.along_filters and planner.is_weight_linear:
        source, slots = "in place", 0
    tiles_outside = keeps_all and (choice.along_filters or planner.y_is_channels_last or blocks > 1)
    tasks = forward.Tasks(
        total=tiles * sets * blocks * phases,
        outer_tiles=tiles if tiles_outside else 1,
        group_sets=sets,
        blocks=blocks,
        inner_tiles=1 if tiles_outside else tiles,
        groups_per_set=choice.groups_per_set,
        panels_per_block=choice.panels_per_block,
    )

    block_filters = choice.groups_per_set * min(problem.filters, choice.panels_per_block * panels.width)
    sum_rows, sum_columns = (choice.run, block_filters) if choice.along_filters else (block_filters, choice.run)
    sum_pitch = spread_out(round_up(sum_columns, lanes) * planner.itemsize)
    if choice.is_direct and panels.chunks == 1 and planner.depth <= forward.LONGEST_SUM:
        sum_rows = 0
    table_bytes = 8 * choice.run * choice.along_filters
    sizes = [choice.view.arguments.nbytes, sum_rows * sum_pitch, slots * panels.nbytes, 8 * slots]
    *starts, end = blocking.laid_out(
        [*sizes, 8 * panels.chunk * problem.taps, table_bytes * (1 + len(problem.outputs))]
    )
    arguments = forward.Arguments(
        tasks,
        choice.tiling,
        choice.view.arguments,
        panels,
        outputs=tuple([image.strides for image in problem.outputs]),
        scratch=forward.Scratch._make([*starts, table_bytes]),
        x_group=problem.x.strides.group,
        scale_group=problem.x_scale.strides.group if problem.x_scale else 0,
        flipped=int(problem.flipped),
        taps=problem.taps,
        weight_step=planner.weight_step,
        panel_slots=slots,
        sum_pitch=sum_pitch,
    )

    columns = choice.tile.columns
    widths = {columns, ceil_div(problem.filters, lanes) % columns or columns}
    schedule = forward.Schedule(
        problem.x.dtype,
        problem.compute,
        lanes,
        choice.along_filters,
        rows=choice.tile.rows,
        widths=tuple(sorted(widths if choice.along_filters else range(1, columns + 1), reverse=True)),
        staging=choice.view.staging,
        weights=source,
        epilogue=epilogue_of(problem, along_channels=planner.y_is_channels_last),
        is_direct=choice.is_direct,
    )
    cycles = choice.cost * blocking.CYCLES_PER_COST
    kernel = KernelPlan(target, forward.correlate, schedule, arguments, scratch=end, tasks=tasks.total, cycles=cycles)
    if not packs_once:
        return ForwardPlan(kernel, None, 0)
    nbytes = all_panels * panels.nbytes
    packing = KernelPlan(target, weights.pack_weights, planner.packing, (all_panels, panels), 0, all_panels, nbytes / 8)
    return ForwardPlan(kernel, packing, nbytes)
