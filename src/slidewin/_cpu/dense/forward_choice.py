"""Chooses how the kernel of `forward` runs a correlation: which way its lanes run, its register tile, and its tasks.

Lanes are filters for a channels-last y, small planes and deep sums. They are pixels for wide channels-first planes, few
filters and narrow groups. In doubt, the cost of arithmetic, staging and packing decides, in multiply-adds of vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Shape, ceil_div, maximum, minimum, round_up, select, sqrt
from slidewin._core.reuse import PAGE
from slidewin._cpu.dense import blocking, weights
from slidewin._cpu.dense.blocking import MANY, even_part, few_or_many
from slidewin._cpu.dense.micro import MOST_COLUMNS, RegisterTile, best_tile, with_best_rows
from slidewin._cpu.dense.problem import BATCH, Correlation, D, H, W
from slidewin._cpu.dense.tiles import TileSpace, pixel_step
from slidewin._cpu.dense.views import ViewPlan, compact_view, flat_view, is_aliasing, view_in_place
from slidewin._cpu.dense.weights import Panels
from slidewin._cpu.jit import LINE, Target
from slidewin._cpu.loops import moves
from slidewin._runtime.machine import FEW_THREADS

_KEPT_SHARE = 3 / 8
"""A thread keeps packed panels in up to this share of the cache, and staged views in as much, for its later tasks."""
_REPACKED_SHARE, _LEAST_REPACKED_PIXELS = 5 / 8, 128
"""A call that packs its own weights, for at least so many pixels, keeps this larger share. That allows wider panels."""
_CHUNK_TERMS = 640
"""Channels are summed in chunks of so many terms, whose panel stays in the second-level cache beside a tile of x."""
_PLANAR_CHUNK_TERMS = 224
"""A chunk of planes has fewer, since each plane adds lines of its own to what the first-level cache must hold."""
_MOST_SUM_BYTES = 128 << 10
_LIKELY_THREADS = 4
"""Filters and pixels are cut so that this many threads have a share each, even in a plan for fewer."""

# These apply where lanes are filters.
_WELL_FILLED = 0.7
_MOST_PIXELS, _LEAST_PIXELS = 512, 24
_NARROW = 2
"""A register tile of fewer columns waits for its loads."""
_FEW_PIXELS = 4
"""With fewer pixels, fetching the weights is all the work, which narrow panels share out."""
_PIXELS_TO_REPAY_PACKING = 400
_FILTERS_TO_REPAY_STAGING = 512
_FAR_TAPS = 6
"""Taps so far apart share little of x, so that a staged tile must serve many filters to repay its staging."""
_FAR_FILTERS, _FAR_CHUNK_TERMS = 128, 288
_FEW_PLANES = 8
"""So many planes never crowd a set of the cache."""

# These apply where lanes are pixels.
_MOST_RUN = 2048
_LEAST_RUN_TILES, _CRAMPED_RUN_TILES = 2, 4
"""A run has at least so many register tiles, where tasks are scarce and where the cache is."""
_RUN_VIEW_BYTES = 96 << 10
_PIXEL_LANE_PANEL = 48
_LEAST_PLANE_VECTORS = 6
"""A tile spans several planes only if one has fewer vectors, and so would leave many lanes empty."""
_LARGE_PLANE, _MOST_PLANAR_CHANNELS = 384, 1024
"""A pointwise layer has pixel lanes if a plane has at least so many pixels, and x at most so many channels."""
_DEEP, _DEEP_SLOWDOWN = 64, 1.08
"""From so many terms on, the vectors of x that a register tile reads outgrow the first-level cache."""
_FAR_TERM_BYTES = 512
"""A weight whose terms lie so far apart is packed, since reading it in place would crowd the cache."""
_NEAR_BEST = 1.28
"""If pixel lanes cost at most so many times the bare arithmetic, filter lanes are not tried."""


class ForwardChoice(NamedTuple):
    tile: RegisterTile
    panels: Panels[int]
    tiles: TileSpace[int]
    view: ViewPlan
    run: int
    """A tile's pixels take so many places among the sums, any gaps included."""
    is_direct: bool
    """Whether sums go from the registers straight to y. Otherwise they are written back from scratch."""
    panels_per_block: int
    along_filters: bool
    view_of: Callable[[Shape], ViewPlan]
    """This plans the view for tiles of other extents."""
    splits_pixels: bool
    """Whether threads share out pixels and not filters. In a network each then finds x in its own cache."""
    groups_per_set: int = 1
    cost: float = 0

    @property
    def blocks(self) -> int:
        return ceil_div(self.panels.per_group, self.panels_per_block)

    @property
    def block_panels(self) -> int:
        return self.groups_per_set * self.panels_per_block

    @property
    def block_filters(self) -> int:
        return self.groups_per_set * minimum(self.panels.filters, self.panels_per_block * self.panels.width)


def _has_far_taps(problem: Correlation) -> bool:
    return any([axis.dilation >= _FAR_TAPS for axis in problem.axes[:W]]) and problem.depth > _CHUNK_TERMS


def _most_chunk_channels(problem: Correlation) -> int:
    if _has_far_taps(problem):
        return max(problem.lanes, _FAR_CHUNK_TERMS // problem.taps)
    reads_planes = not problem.is_channels_last(problem.x, problem.channels)
    if not reads_planes or problem.depth <= _PLANAR_CHUNK_TERMS:
        return _CHUNK_TERMS // problem.taps
    most = max(1, _PLANAR_CHUNK_TERMS // problem.taps)
    return 1 << (most.bit_length() - 1)  # a power of two seldom leaves a part of a chunk over


def most_pixels(panels: Panels[int], per_block: int) -> int:
    """Returns the pixels of the largest tile, where lanes are filters."""
    return minimum(_MOST_PIXELS, _MOST_SUM_BYTES // (per_block * panels.pitch))


class Chooser:
    def __init__(self, target: Target, problem: Correlation, is_packed: bool, sums_channels: bool) -> None:
        self.target, self.problem, self.is_packed = target, problem, is_packed
        self.kept_bytes = int(_KEPT_SHARE * target.cache_budget)
        if not is_packed and problem.pixels >= _LEAST_REPACKED_PIXELS:
            self.kept_bytes = max(self.kept_bytes, int(_REPACKED_SHARE * target.cache_bytes))
        self.itemsize = ITEMSIZE[problem.compute]
        self.lanes = lanes = problem.lanes
        self.pixels, self.depth = problem.pixels, problem.depth
        self.chunk = even_part(problem.channels, _most_chunk_channels(problem), lanes)
        self.phases = math.prod(problem.phases)
        self.repeats = problem.groups * self.phases
        self.least_cost = self.repeats * self.pixels * problem.filters * (self.depth + moves.COPY_COST) / lanes
        self.tasks = blocking.wanted_tasks(self.least_cost, are_final=sums_channels)
        self.y_is_channels_last = problem.is_channels_last(problem.y, problem.filters)
        self.weight_bytes = weight_bytes = self.repeats * problem.filters * self.depth * self.itemsize
        self.splits_pixels = is_packed and self.y_is_channels_last and weight_bytes < problem.x_bytes + problem.y_bytes
        self.has_one_size = is_packed and not problem.sizes_vary
        """Whether the register tile may be fitted to the pixels. If sizes vary, each would then compile a kernel."""
        terms = weights.closest_run(problem)
        self.packing = weights.packing_of(problem, terms)
        self.packing_cost = 1 if is_packed else self.packing.style.cost(lanes)
        self.weight_step = terms.stride
        is_one_run = terms.length == self.depth and terms.by_taps and abs(terms.stride) < _FAR_TERM_BYTES
        self.is_weight_linear = problem.weight_dtype == problem.operands and is_one_run

    def best(self) -> ForwardChoice:
        filters = self.problem.filters
        is_filled = self.y_is_channels_last and filters >= _WELL_FILLED * round_up(filters, self.lanes)
        if is_filled and (filters >= self.lanes or self.depth < _DEEP or self.is_packed):
            return self._filter_lanes()
        choices = [self._pixel_lanes(with_gaps=False)]
        if self._is_product_of_planes():
            return choices[0]
        may_span_rows = math.prod(choices[0].tiles.extents[:W]) > 1 or filters < self.lanes
        if self.problem.axes[W].size > 1 and may_span_rows:
            choices.append(self._pixel_lanes(with_gaps=True))
        if choices[0].cost > _NEAR_BEST * self.least_cost:
            choices.append(self._filter_lanes())
        return choices[blocking.cheapest([(choice.view, choice.cost) for choice in choices])]

    def _is_product_of_planes(self) -> bool:
        """Whether x and y are large planes, and there is one tap. Pixel lanes then need no transposing at all."""
        problem = self.problem
        is_planar = not (self.y_is_channels_last or problem.is_channels_last(problem.x, problem.channels))
        is_pointwise = problem.taps == self.phases == 1 and self.depth <= _MOST_PLANAR_CHANNELS
        return is_planar and is_pointwise and self.pixels >= _LARGE_PLANE * problem.axes[BATCH].outputs

    def _filter_lanes(self) -> ForwardChoice:
        problem, vectors = self.problem, ceil_div(self.problem.filters, self.lanes)
        tile, is_in_place = self._filter_tile(vectors), self._can_read_in_place()
        panels = weights.panels_of(problem, tile.columns * self.lanes, self.chunk)
        per_block = self._panels_per_block(panels, 1 if is_in_place else moves.COPY_COST, self.packing_cost)

        def view_of(extents: Shape) -> ViewPlan:
            return view_in_place(problem) if is_in_place else compact_view(problem, extents, self.chunk)

        tiles, view = blocking.fitted(
            self.target, problem, self._tile_pixels(panels, per_block), tile.rows, BATCH, view_of
        )
        run, is_direct = math.prod(tiles.extents), self.y_is_channels_last
        cost = tile.cost(run, vectors) * self.depth + self._write_back_cost(tiles, is_direct, transposes=True)
        choice = ForwardChoice(
            tile,
            panels,
            tiles,
            view,
            run,
            is_direct,
            per_block,
            along_filters=True,
            view_of=view_of,
            splits_pixels=self.splits_pixels,
        )
        return self._priced(choice, cost, self.packing_cost)

    def _filter_tile(self, vectors: int) -> RegisterTile:
        kept_columns = self.kept_bytes // (max(1, self.depth) * self.phases * self.target.vector_bytes)
        widest = MOST_COLUMNS if _has_far_taps(self.problem) else min(MOST_COLUMNS, max(_NARROW, kept_columns))
        if self.pixels == 1 or (not self.problem.sizes_vary and self.pixels < _FEW_PIXELS):
            return best_tile(self.target, self.pixels, vectors, _NARROW if vectors > 2 * _NARROW else 1)
        tile = best_tile(self.target, MANY, vectors, widest)
        if not self.has_one_size:
            return tile
        # The columns decide how the weights are packed, which all sizes of a model should share.
        return with_best_rows(self.target, tile.columns, few_or_many(self.pixels), vectors)

    def _tile_pixels(self, panels: Panels[int], per_block: int) -> int:
        """Returns the pixels of a tile, where lanes are filters."""
        for_tasks = self.pixels * ceil_div(panels.per_group, per_block) * self.repeats // self.tasks
        for_tasks = select(self.splits_pixels, minimum(for_tasks, ceil_div(self.pixels, _LIKELY_THREADS)), for_tasks)
        for_packing = select(self.splits_pixels | self.keeps(panels, per_block), 0, _PIXELS_TO_REPAY_PACKING)
        return maximum(_LEAST_PIXELS, minimum(most_pixels(panels, per_block), maximum(for_tasks, for_packing)))

    def _pixel_lanes(self, with_gaps: bool) -> ForwardChoice:
        problem, lanes, is_deep = self.problem, self.lanes, self.depth >= _DEEP
        rows, is_split = few_or_many(problem.filters), is_deep and problem.taps > 1
        tile = best_tile(self.target, rows, MANY, far_columns=is_deep, split_columns=is_split)
        width = round_up(even_part(problem.filters, _PIXEL_LANE_PANEL), tile.rows)
        panels = weights.panels_of(problem, width, self.chunk)
        packing_cost = 1 if self.is_weight_linear else self.packing_cost
        are_groups_adjacent = all([each.group == problem.filters * each.channel for _, each in problem.outputs])
        groups = blocking.groups_to_fill_lanes(problem) if panels.chunks == 1 and are_groups_adjacent else 1
        per_block = panels.per_group if groups > 1 else self._panels_per_block(panels, moves.COPY_COST, packing_cost)

        def view_of(extents: Shape) -> ViewPlan:
            return flat_view(problem, extents, groups * self.chunk, with_gaps)

        pixels = self._run_pixels(tile, panels, per_block, groups, with_gaps)
        tiles, view = blocking.fitted(self.target, problem, pixels, lanes, self._first_axis_of_run(), view_of)
        run, is_direct = self.run_of_pixels(tiles.extents, view)
        if groups == 1 and (not is_direct or panels.chunks > 1):
            per_block = even_part(per_block, _MOST_SUM_BYTES // (panels.width * run * self.itemsize))
        cost = tile.even_cost(problem.filters, ceil_div(run, lanes)) * self.depth * (_DEEP_SLOWDOWN if is_deep else 1)
        cost += self._write_back_cost(tiles, is_direct, transposes=self.y_is_channels_last)
        choice = ForwardChoice(
            tile,
            panels,
            tiles,
            view,
            run,
            is_direct,
            per_block,
            along_filters=False,
            view_of=view_of,
            splits_pixels=self.splits_pixels,
            groups_per_set=groups,
        )
        return self._priced(choice, cost, packing_cost)

    def run_of_pixels(self, extents: Shape, view: ViewPlan) -> tuple[int, bool]:
        """Returns the `run` and `is_direct` of a tile, where lanes are pixels."""
        spans = [(extent - 1) * advance for extent, advance in zip(extents, view.advances, strict=True)]
        run = 1 + sum(spans) // self.itemsize
        return run, run == math.prod(extents) and self._is_one_run_in_outputs(extents)

    def _first_axis_of_run(self) -> int:
        axes = self.problem.axes
        if axes[H].outputs * axes[W].outputs >= _LEAST_PLANE_VECTORS * self.lanes:
            return H
        return D if axes[D].outputs > 1 else BATCH

    def _run_pixels(self, tile: RegisterTile, panels: Panels[int], per_block: int, groups: int, with_gaps: bool) -> int:
        """Returns the pixels of a tile, where lanes are pixels."""
        copies, tile_pixels = 1 if with_gaps else self.problem.axes[W].size, tile.columns * self.lanes
        room = minimum(_RUN_VIEW_BYTES // (self.chunk * copies), _MOST_SUM_BYTES // (per_block * panels.width))
        most = minimum(_MOST_RUN, maximum(_CRAMPED_RUN_TILES * tile_pixels, room // (groups * self.itemsize)))
        for_tasks = self.pixels * ceil_div(panels.per_group, per_block) * ceil_div(self.repeats, groups) // self.tasks
        return minimum(most, maximum(_LEAST_RUN_TILES * tile_pixels, for_tasks))

    def _is_one_run_in_outputs(self, extents: Shape) -> bool:
        """Whether a tile's pixels follow each other in y, and in each operand, as they do along W."""
        return not self.y_is_channels_last and all(
            pixel_step(extents, strides.positions) == strides.positions[W] or math.prod(extents) == 1
            for _, strides in self.problem.outputs
        )

    def _panels_per_block(self, panels: Panels[int], staging_cost: float, packing_cost: float) -> int:
        """Each block of filters stages all of x again, and the threads that share a block each pack all its weights.

        So b blocks on T threads cost `b * staging + T / b * packing`, which is least at `b = √(T packing / staging)`.
        """
        problem = self.problem
        if _has_far_taps(problem):
            filters = select(self.pixels > _PIXELS_TO_REPAY_PACKING, _FAR_FILTERS, _FAR_FILTERS // 2)  # for two tasks
            return even_part(panels.per_group, ceil_div(filters, panels.width))
        x_elements = problem.channels * math.prod([minimum(a.length, a.outputs * a.size) for a in problem.axes])
        staging = staging_cost * x_elements + 1
        packing = packing_cost * problem.filters * self.depth * self.phases
        most = self.kept_bytes // (panels.nbytes * panels.chunks * self.phases)
        threads = _LIKELY_THREADS / problem.groups
        cheapest = sqrt(threads * (packing / staging))
        blocks = maximum(1, round(minimum(threads, cheapest)))
        is_x_small = (packing > staging) & (x_elements * self.itemsize <= self.kept_bytes // 2)
        most = select(
            self.splits_pixels, most, select(is_x_small, 1, minimum(most, ceil_div(panels.per_group, blocks)))
        )
        return even_part(panels.per_group, most)

    def keeps(self, panels: Panels[int], count: int) -> bool:
        """Whether so many panels stay in the cache, with all their chunks and phases."""
        return count * panels.nbytes * panels.chunks * self.phases <= self.kept_bytes

    def keeps_views(self, choice: ForwardChoice) -> bool:
        """Whether all the views of one set of groups stay in the cache."""
        return choice.tiles.total * choice.panels.chunks * choice.view.arguments.nbytes <= self.kept_bytes

    def _priced(self, choice: ForwardChoice, tile_cost: float, packing_cost: float) -> ForwardChoice:
        """Totals the costs of one group's tile and of packing a vector. Each thread stages and packs for itself."""
        problem, blocks = self.problem, choice.blocks
        tiles = self.pixels / math.prod(choice.tiles.extents)
        stagings = select(self.keeps_views(choice), minimum(blocks, FEW_THREADS), blocks)
        packings = select(self.keeps(choice.panels, choice.panels_per_block), maximum(1.0, FEW_THREADS / blocks), tiles)
        chunks = problem.channels / choice.panels.chunk  # of which the last may be short
        staging = choice.view.cost * chunks * ceil_div(problem.groups, choice.groups_per_set)
        packing = self.repeats * self.depth * ceil_div(problem.filters, self.lanes) * packing_cost
        return choice._replace(cost=tiles * (self.repeats * tile_cost + stagings * staging) + packings * packing)

    def _can_read_in_place(self) -> bool:
        """Whether x needs no converting, scaling or padding, and has no pitch that would crowd the cache."""
        problem, x = self.problem, self.problem.x
        if x.dtype != problem.operands or problem.x_scale is not None or problem.is_padded:
            return False
        if problem.channels <= _FEW_PLANES:
            return True
        if abs(x.strides.channel) < LINE:
            return problem.taps == 1 or not is_aliasing(x.strides.positions[W] * problem.axes[W].dilation)
        are_planes_close = abs(x.strides.channel) < PAGE and not is_aliasing(x.strides.channel)
        return are_planes_close and problem.taps == 1 and problem.filters <= _FILTERS_TO_REPAY_STAGING

    def _write_back_cost(self, tiles: TileSpace[int], is_direct: bool, transposes: bool) -> float:
        """Returns the cost of writing one tile of one group."""
        pixels, filters = math.prod(tiles.extents), self.problem.filters
        vectors = pixels * filters / self.lanes
        if is_direct:
            return vectors * moves.COPY_COST
        fill = tiles.extents[W] / round_up(tiles.extents[W], self.lanes)
        return vectors * (moves.COPY_COST + (moves.TRANSPOSE_COST if transposes else moves.COPY_COST / fill))
