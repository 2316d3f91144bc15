"""Cuts a `ForwardChoice` again, into tasks that many threads can share.

Tiles of pixels, blocks of filters and register tiles only group the sums. The chunks of channels stay, so each sum has
the same terms in the same order. A task fetches its weights and its pixels, so squarer tasks fetch less.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from slidewin._core import ceil_div, maximum, minimum, round_up, select
from slidewin._cpu.dense import blocking, weights
from slidewin._cpu.dense.forward_choice import Chooser, ForwardChoice, most_pixels
from slidewin._cpu.dense.micro import MOST_ROWS, RegisterTile, most_columns
from slidewin._cpu.dense.problem import BATCH, W
from slidewin._cpu.dense.tiles import TileSpace, finer_tiles
from slidewin._cpu.loops.balance import Span, finer_cut

_FETCH_COST = 12
"""Fetching a vector from another core's cache costs as much as so many multiply-adds, beyond what those hide."""
_STEP_OVERHEAD = 9
"""A step of a small register tile takes as long as so many more multiply-adds would, as measured on Ice Lake."""
_WELL_SHARED = 1.15
"""If the threads take at most so many times their share of the work, no other register tile is tried."""
_LEAST_ROWS = 4
_MOST_FETCHED = 4
"""Threads that share out pixels each read all weights, which may then come to so many times the images."""


class _Cut(NamedTuple):
    cycles: float
    """The busiest thread takes so long."""
    tile: RegisterTile
    pixels: int
    filters: int


def for_many_threads(chooser: Chooser, choice: ForwardChoice, keeps_tiles: bool) -> ForwardChoice:
    """The choice `keeps_tiles` if the kernel sums over each tile's pixels."""
    problem, panels, tiles = chooser.problem, choice.panels, choice.tiles
    if choice.along_filters and not keeps_tiles:
        most = maximum(choice.run, most_pixels(panels, choice.panels_per_block))
        tiles, _ = blocking.fitted(chooser.target, problem, most, choice.tile.rows, BATCH, choice.view_of)
    fetched = chooser.weight_bytes * chooser.target.threads
    is_worth_it = fetched <= _MOST_FETCHED * (problem.x_bytes + problem.y_bytes)
    choice = choice._replace(splits_pixels=choice.splits_pixels & is_worth_it)
    cuts = [_cut_with(chooser, choice, choice.tile, tiles, keeps_tiles)]
    perfect = choice.cost * blocking.CYCLES_PER_COST / chooser.target.threads
    if choice.along_filters and chooser.has_one_size and cuts[0].cycles > _WELL_SHARED * perfect:
        cuts += [_cut_with(chooser, choice, tile, tiles, keeps_tiles) for tile in _smaller_tiles(chooser, choice.tile)]
    best = min(cuts, key=lambda cut: cut.cycles)

    tiles = finer_tiles(tiles, best.pixels)
    view, run, is_direct = choice.view_of(tiles.extents), math.prod(tiles.extents), choice.is_direct
    if choice.along_filters:
        panels = weights.panels_of(problem, best.tile.columns * chooser.lanes, panels.chunk)
    else:
        run, is_direct = chooser.run_of_pixels(tiles.extents, view)
    per_block = minimum(panels.per_group, ceil_div(best.filters, panels.width))
    return choice._replace(
        tile=best.tile, panels=panels, tiles=tiles, view=view, run=run, is_direct=is_direct, panels_per_block=per_block
    )


def _smaller_tiles(chooser: Chooser, tile: RegisterTile) -> list[RegisterTile]:
    """The tallest tile, of `MOST_ROWS`, is left out, since it would spill an address."""
    heights = range(_LEAST_ROWS, MOST_ROWS) if chooser.pixels >= _LEAST_ROWS else [tile.rows]
    return [
        RegisterTile(rows, columns)
        for rows in heights
        for columns in range(1, min(tile.columns, most_columns(chooser.target, rows)) + 1)
    ]


def _cut_with(
    chooser: Chooser, choice: ForwardChoice, tile: RegisterTile, tiles: TileSpace[int], keeps_tiles: bool
) -> _Cut:
    """Returns the best cut of these `tiles`, and of the choice's blocks, into whole register tiles."""
    problem, panels, pixels = chooser.problem, choice.panels, math.prod(tiles.extents)
    height, width = tile.rows, tile.columns * chooser.lanes
    if not choice.along_filters:
        height, width = width, panels.width
    unit = height
    if keeps_tiles:
        unit = pixels
    elif pixels > tiles.extents[W]:  # such a tile has whole rows of the image
        unit = round_up(ceil_div(height, 2), tiles.extents[W])
    extent = tiles.total * pixels if keeps_tiles else chooser.pixels
    keeps_weights = chooser.is_packed and select(choice.splits_pixels, False, chooser.keeps(panels, 1))
    by_pixel = Span(extent, pixels, unit, _FETCH_COST + chooser.packing_cost, keeps_weights)

    block = round_up(choice.panels_per_block * panels.width, width)
    staging = choice.view.cost * chooser.lanes / maximum(1, choice.run * panels.chunk * problem.taps)
    by_filter = Span(
        panels.filters,
        block,
        block if choice.groups_per_set > 1 else width,
        _FETCH_COST / problem.taps + staging,
        is_kept=choice.splits_pixels,
    )

    cycles = choice.cost * blocking.CYCLES_PER_COST
    if tile != choice.tile and chooser.pixels >= _LEAST_ROWS:  # with fewer, fetching the weights is all the work
        vectors = ceil_div(panels.filters, chooser.lanes)
        cycles *= _slowness(tile, unit, vectors) / _slowness(choice.tile, choice.tile.rows, vectors)
    repeats = ceil_div(problem.groups, choice.groups_per_set) * chooser.phases
    longest, sizes = finer_cut(chooser.target.threads, cycles, (by_pixel, by_filter), repeats)
    return _Cut(longest, tile, *sizes)


def _slowness(tile: RegisterTile, pixels: int, vectors: int) -> float:
    """A register tile at the edge is taken to cost as much as a whole one."""
    steps = ceil_div(pixels, tile.rows) * ceil_div(vectors, tile.columns)
    return steps * (tile.rows * tile.columns + _STEP_OVERHEAD) / (pixels * vectors)
