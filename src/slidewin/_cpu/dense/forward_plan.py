"""Plans the kernel of `forward`: which way its lanes run, its register tile, and its tasks."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.window import Shape, ceil_div, round_up
from slidewin._cpu.dense import blocking, forward, lookahead, moves, weights
from slidewin._cpu.dense.blocking import MANY, even_part
from slidewin._cpu.dense.epilogue import epilogue_of
from slidewin._cpu.dense.lookahead import Footprint, footprint_of
from slidewin._cpu.dense.micro import RegisterTile, best_tile
from slidewin._cpu.dense.problem import BATCH, Correlation, W
from slidewin._cpu.dense.tiles import Tiling
from slidewin._cpu.dense.views import TAG_BYTES, Cut, View, prefetched, spread_out, staged_view, view_in_place
from slidewin._cpu.dense.weights import Panels
from slidewin._cpu.jit.frame import LINE
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target

_CHUNK_TERMS = 640
"""A panel of so many stays in the second-level cache beside a tile of x."""
_KEPT_PANEL_BYTES = 384 << 10
_KEPT_VIEW_BYTES = 384 << 10
_MOST_SUM_BYTES = 128 << 10
_MOST_PIXELS, _LEAST_PIXELS = 512, 24
_PIXELS_TO_REPAY_PACKING = 400
_MOST_RUN = 2048
_RUN_VIEW_BYTES = 96 << 10
_PIXEL_LANE_PANEL = 48
_WELL_FILLED = 0.7
_FEW_PLANES = 8
"""x is read in place from no more planes than a set of the cache has ways."""
_LIKELY_THREADS = 4
_LEAST_PREFETCHED_COST = 100_000
MIN_TILES = 4
DEEP = 64
Y_FROM = 8 << 20
X_FROM = 1 << 20
PLANES_IN_PLACE = 512
FORCE = None
LEAST_RUN_TILES = 2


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

    @property
    def blocks(self) -> int:
        return ceil_div(self.panels.per_group, self.panels_per_block)

    @property
    def views(self) -> int:
        """Of one set of groups."""
        return math.prod(self.tiling.counts) * self.panels.chunks

    @property
    def keeps_views(self) -> bool:
        return self.views * self.view.arguments.nbytes <= _KEPT_VIEW_BYTES


class _Planner:
    def __init__(self, target: Target, problem: Correlation, is_packed: bool) -> None:
        self.target, self.problem, self.is_packed = target, problem, is_packed
        self.itemsize = ITEMSIZE[problem.compute]
        self.lanes = lanes = target.vector_bytes // self.itemsize
        self.pixels, self.depth = problem.pixels, problem.depth
        self.chunk = even_part(problem.channels, _CHUNK_TERMS // problem.taps, lanes)
        self.phases = math.prod(problem.phases)
        self.repeats = problem.groups * self.phases
        self.least_cost = self.repeats * self.pixels * problem.filters * (self.depth + moves.COPY_COST) / lanes
        self.tasks = blocking.wanted_tasks(self.least_cost)
        self.y_is_channels_last = problem.is_channels_last(problem.y, problem.filters)
        self.packing = weights.packing_of(problem, lanes)
        self.packing_cost = 1 if is_packed else self.packing.style.cost(lanes)
        _, self.weight_step, run = weights.closest_run(problem)
        self.is_weight_linear = problem.weight_dtype == problem.compute and run == self.depth and self.packing.by_taps

    def best(self) -> _Choice:
        filters = self.problem.filters
        if FORCE: return self._filter_lanes() if FORCE == "F" else self._pixel_lanes(FORCE == "G")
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
        per_block = self._panels_per_block(panels, 1 if is_in_place else moves.COPY_COST, self.packing_cost)
        blocks = ceil_div(panels.per_group, per_block)
        pixels = min(_MOST_PIXELS, max(_LEAST_PIXELS, self.pixels * blocks * self.repeats // self.tasks))
        if not self.keeps(panels, per_block):
            pixels = max(pixels, _PIXELS_TO_REPAY_PACKING)
        pixels = min(pixels, max(_LEAST_PIXELS, _MOST_SUM_BYTES // (per_block * panels.pitch)))

        def view_of(extents: Shape) -> View:
            if is_in_place:
                return view_in_place(problem.axes, problem.x)
            planar = not problem.is_channels_last(problem.x, problem.channels) or problem.channels == 1
            return self._staged(blocking.compact_cuts(problem.axes, extents), self.chunk, planar)

        tiling, view = blocking.fitted(problem, pixels, tile.rows, BATCH, view_of)
        run, is_direct = math.prod(tiling.extents), self.y_is_channels_last
        cost = tile.cost(run, vectors) * self.depth + self._drain_cost(tiling, is_direct, transposes=True)
        choice = _Choice(True, tile, panels, per_block, 1, tiling, view, run, is_direct, cost)
        return self._priced(choice, self.packing_cost)

    def _pixel_lanes(self, with_gaps: bool) -> _Choice:
        problem, lanes = self.problem, self.lanes
        tile = best_tile(self.target, problem.filters if problem.filters < 200 else MANY, MANY, self.depth >= DEEP)
        width = round_up(even_part(problem.filters, _PIXEL_LANE_PANEL), tile.rows)
        panels = weights.panels_of(problem, width, self.chunk, lanes)
        packing_cost = 1 if self.is_weight_linear else self.packing_cost
        groups, per_block = 1, self._panels_per_block(panels, moves.COPY_COST, packing_cost)
        if panels.chunks == 1 and all([each.group == problem.filters * each.channel for _, each in problem.outputs]):
            groups = blocking.groups_to_fill_lanes(problem, lanes)
        if groups > 1:
            per_block = panels.per_group
        blocks = ceil_div(panels.per_group, per_block) * ceil_div(self.repeats, groups)
        tile_pixels, copies = tile.columns * lanes, 1 if with_gaps else problem.axes[W].size
        most = min(_RUN_VIEW_BYTES // (self.chunk * copies), _MOST_SUM_BYTES // (per_block * width)) // (groups * self.itemsize)
        pixels = min(_MOST_RUN, max(MIN_TILES * tile_pixels, most), max(LEAST_RUN_TILES * tile_pixels, self.pixels * blocks // self.tasks))

        def view_of(extents: Shape) -> View:
            return self._staged(blocking.run_cuts(problem.axes, extents, with_gaps), groups * self.chunk, planar=True)

        tiling, view = blocking.fitted(problem, pixels, lanes, blocking.first_axis_of_run(problem, lanes), view_of)
        spanned = [(axis, extent) for axis, extent in enumerate(tiling.extents) if extent > 1]
        advances = view.advances
        run = 1 + sum([(extent - 1) * advances[axis] for axis, extent in spanned]) // self.itemsize
        is_direct = not self.y_is_channels_last and all(
            strides.positions[axis] * self.itemsize == advances[axis] * strides.positions[W]
            for _, strides in problem.outputs
            for axis, _ in spanned
        )
        if groups == 1 and (not is_direct or panels.chunks > 1):
            per_block = even_part(per_block, _MOST_SUM_BYTES // (panels.width * run * self.itemsize))
        cost = tile.even_cost(problem.filters, ceil_div(run, lanes)) * self.depth
        cost += self._drain_cost(tiling, is_direct, transposes=self.y_is_channels_last)
        choice = _Choice(False, tile, panels, per_block, groups, tiling, view, run, is_direct, cost)
        return self._priced(choice, packing_cost)

    def _panels_per_block(self, panels: Panels[int], staging_cost: float, packing_cost: float) -> int:
        """Each block reads all of x again, and threads that share a block each read all of its weights."""
        problem = self.problem
        x_elements = problem.channels * math.prod([min(a.length, a.outputs * a.size) for a in problem.axes])
        ratio = packing_cost * problem.filters * self.depth * self.phases / (staging_cost * x_elements + 1)
        if ratio > 1 and x_elements * self.itemsize <= _KEPT_VIEW_BYTES // 2:
            return 1
        threads = _LIKELY_THREADS / problem.groups
        blocks = max(1, round(min(threads, math.sqrt(threads * ratio))))
        most = _KEPT_PANEL_BYTES // (panels.nbytes * panels.chunks * self.phases)
        return even_part(panels.per_group, min(most, ceil_div(panels.per_group, blocks)))

    def keeps(self, panels: Panels[int], count: int) -> bool:
        """Whether so many panels stay in the cache, with all their chunks and phases."""
        return count * panels.nbytes * panels.chunks * self.phases <= _KEPT_PANEL_BYTES

    def _priced(self, choice: _Choice, packing_cost: float) -> _Choice:
        """From the cost of one group's arithmetic for one tile, to that of everything."""
        problem, blocks = self.problem, choice.blocks
        tiles = self.pixels / math.prod(choice.tiling.extents)
        stagings = min(blocks, 2) if choice.keeps_views else blocks
        packings = max(1, 2 / blocks) if self.keeps(choice.panels, choice.panels_per_block) else tiles
        staging = choice.view.cost * choice.panels.chunks * ceil_div(problem.groups, choice.groups_per_set)
        packing = self.repeats * self.depth * ceil_div(problem.filters, self.lanes) * packing_cost
        return choice._replace(cost=tiles * (self.repeats * choice.cost + stagings * staging) + packings * packing)

    def _can_read_in_place(self) -> bool:
        problem, x = self.problem, self.problem.x
        if x.dtype != problem.compute or problem.x_scale is not None or problem.is_padded:
            return False
        if problem.channels <= _FEW_PLANES or problem.filters <= PLANES_IN_PLACE and problem.taps == 1 and x.strides.channel % 256:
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

    def weight_footprint(self, choice: _Choice) -> Footprint[int]:
        problem, panels, strides = self.problem, choice.panels, self.problem.weight
        if self.is_packed:
            count = choice.groups_per_set * choice.panels_per_block
            return footprint_of([(count, panels.nbytes * panels.chunks * self.phases)], panels.nbytes)
        filters = min(problem.filters, choice.panels_per_block * panels.width)
        loops = [(choice.groups_per_set, strides.group), (filters, strides.filter), (panels.chunk, strides.channel)]
        return footprint_of([*loops, *zip(panels.taps, strides.taps, strict=True)], ITEMSIZE[problem.weight_dtype])


class ForwardPlan(NamedTuple):
    kernel: KernelPlan
    packing: KernelPlan | None
    """If the weights are packed once, what does so."""
    packed_bytes: int


def plan_forward(target: Target, problem: Correlation, packs_once: bool = False) -> ForwardPlan:
    planner = _Planner(target, problem, packs_once)
    choice, lanes = planner.best(), planner.lanes
    panels, tiles, phases = choice.panels, math.prod(choice.tiling.counts), math.prod(problem.phases)
    sets, blocks = ceil_div(problem.groups, choice.groups_per_set), choice.blocks

    all_panels = problem.groups * panels.per_group * phases * panels.chunks
    block_panels = choice.groups_per_set * choice.panels_per_block * phases * panels.chunks
    keeps_block = planner.keeps(panels, choice.groups_per_set * choice.panels_per_block)
    tiles_outside = planner.keeps(panels, problem.groups * panels.per_group) and blocks == 1
    tiles_outside &= planner.y_is_channels_last or problem.is_padded
    slots = all_panels if tiles_outside else block_panels if keeps_block and tiles > 1 else 1
    view_slots = 1
    if blocks > 1 and choice.keeps_views:
        view_slots = choice.views
    elif phases > 1 and panels.chunks * choice.view.arguments.nbytes <= _KEPT_VIEW_BYTES:
        view_slots = panels.chunks
    source: weights.Packing | Literal["in place", "packed"] = planner.packing
    if packs_once:
        source, slots = "packed", 0
    elif not choice.along_filters and planner.is_weight_linear:
        source, slots = "in place", 0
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
    view, weight_footprint = choice.view, lookahead.NOTHING
    y_footprint = lookahead.NOTHING
    if choice.cost > _LEAST_PREFETCHED_COST:
        if problem.groups * problem.channels * math.prod([a.length for a in problem.axes]) * problem.x.itemsize > X_FROM:
            view = prefetched(view, problem.axes, choice.tiling.extents, choice.groups_per_set * panels.chunk, problem.x)
        if problem.groups * problem.filters * planner.pixels * phases * problem.y.itemsize > Y_FROM:
            y = problem.y.strides
            y_footprint = footprint_of([(block_filters, y.channel), *zip(choice.tiling.extents, y.positions)], problem.y.itemsize)
        if sets * blocks * panels.chunks > 1:
            weight_footprint = planner.weight_footprint(choice)
    footprints = view.arguments.footprint, weight_footprint, y_footprint
    steps = choice.cost / (tasks.total * panels.chunks * math.prod(choice.tile))
    table_bytes = 8 * choice.run * choice.along_filters
    sizes = [view_slots * view.arguments.nbytes, sum_rows * sum_pitch, slots * panels.nbytes]
    sizes += [view_slots * TAG_BYTES, 8 * slots, lookahead.queue_bytes(footprints)]
    *starts, end = blocking.laid_out(
        [*sizes, 8 * panels.chunk * problem.taps, table_bytes * (1 + len(problem.outputs))]
    )
    arguments = forward.Arguments(
        tasks,
        choice.tiling,
        view.arguments,
        panels,
        outputs=tuple([image.strides for image in problem.outputs]),
        scratch=forward.Scratch._make([*starts, table_bytes]),
        x_group=problem.x.strides.group,
        scale_group=problem.x_scale.strides.group if problem.x_scale else 0,
        flipped=int(problem.flipped),
        taps=problem.taps,
        weight_step=planner.weight_step,
        weight_footprint=weight_footprint,
        y_footprint=y_footprint,
        cold_tiles=1 if keeps_block else tiles,
        view_slots=view_slots,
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
        prefetches=lookahead.lines_per_step(footprints, steps),
    )
    cycles = choice.cost * blocking.CYCLES_PER_COST
    kernel = KernelPlan(target, forward.correlate, schedule, arguments, scratch=end, tasks=tasks.total, cycles=cycles)
    if not packs_once:
        return ForwardPlan(kernel, None, 0)
    nbytes = all_panels * panels.nbytes
    packing = KernelPlan(target, weights.pack_weights, planner.packing, (all_panels, panels), 0, all_panels, nbytes / 8)
    return ForwardPlan(kernel, packing, nbytes)
