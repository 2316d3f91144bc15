"""The choice of a tile's sizes.

Tiles that are read in place follow a few rules. Staged ones are searched for, once for each class of extents, and then
evened out for the shape at hand. No choice depends on what ran before.
"""

from __future__ import annotations

import math
import operator

import numpy as np

from slidewin._core import Shape, ceil_div, maximum, minimum, opaque, round_up, select
from slidewin._cpu.jit import LINE
from slidewin._cpu.loops.balance import Span
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, rounded_for_search
from slidewin._cpu.window.stencil.blocking import Blocking
from slidewin._cpu.window.stencil.placement import Placement
from slidewin._cpu.window.stencil.remembering import remembered
from slidewin._cpu.window.stencil.tile_cost import SizeClass, estimate
from slidewin._cpu.window.stencil.tile_layout import slots_of
from slidewin._cpu.window.stencil.traversal import Traversal

MOST_SCRATCH = 32 << 20
"""A staged tile holds whole windows. Past so many bytes for each thread, a pool is better reduced in another way."""
_OVERSIZE_FACTOR = 2
"""Keeping within `MOST_SCRATCH` is worth this slowdown, where a window has one axis and cannot be taken apart."""
_MOST_PLANES = 64
_MOST_CHANNELS = 4096
_MOST_TILE_SIDE = 1024

_HALO_SHARE = 0.3
"""Reading an input costs this share of computing an output."""
_CUT_RUN_VECTORS = 0.3
"""Cutting a run of memory in two costs as much as so many vectors of it."""

WAITING_SHARE = 1 / 4
"""A tile that is prefetched, or waits to be written back, stays in the cache if it takes at most this share of it."""
_SHORT_TILE_BYTES = 8 << 10
"""A tile that writes so many bytes fits the first-level cache together with its input and the next tile's."""

# These size the tiles that are read in place.
_CHANNEL_BYTES = 768
_LONG_RUN_BYTES = 8 << 10
_SMALL_PLANE = 256
_LEAST_TILES = 16


def choose_tile(blocking: Blocking, placement: Placement, exact: bool, is_vertical: bool) -> tuple[Shape, float]:
    """Returns a tile's sizes, which may exceed the extents, and the cycles for one step of the outer loops."""
    traversal, extents = blocking.traversal, placement.extents
    if traversal.in_place:
        planes, depth, rows, columns, channels = extents
        blocks = planes * depth * ceil_div(rows, blocking.height) * columns * ceil_div(channels, traversal.lanes)
        return _tile_in_place(blocking, placement, is_vertical), blocks * blocking.cycles
    size_class = _size_class(blocking, placement, exact)
    sizes, cycles = _cheapest_staged(blocking, size_class)
    evened = [
        minimum(round_up(ceil_div(extent, ceil_div(extent, maximum(1, size))), unit), most)
        for extent, size, unit, most in zip(extents, sizes, size_class.units, size_class.extents, strict=True)
    ]
    computed, searched = (math.prod(map(round_up, each, size_class.units)) for each in (extents, size_class.extents))
    return tuple(evened), cycles * computed / searched


def spans_of(blocking: Blocking, extents: Shape, tile: Shape) -> list[Span]:
    """Returns how a tile may be cut for more threads. Each output keeps its place in its block."""
    traversal, units = blocking.traversal, list(_units(blocking))
    units[INNER] = math.lcm(units[INNER], LINE // traversal.itemsize)
    halos = [_HALO_SHARE * max(0, each.extent - each.stride) / each.stride for each in traversal.stencils]
    overheads = [0.0, *halos, 0.0]
    overheads[COLUMNS if traversal.flat else INNER] += _CUT_RUN_VECTORS * units[COLUMNS if traversal.flat else INNER]
    cuttable = {PLANES, DEPTH, ROWS, COLUMNS, INNER}
    if traversal.uses_passes:  # which follow the tile's layout
        cuttable &= {PLANES}
    if traversal.requirements.sums_channels:
        cuttable &= {INNER}
    return [
        Span(extents[dim], tile[dim], units[dim] if dim in cuttable else tile[dim], overheads[dim])
        for dim in range(PLANES, 0)
    ]


def shortened(blocking: Blocking, tile: Shape) -> Shape:
    """Returns the tile with fewer planes and rows, so that a streamed result is written soon after it is computed."""
    traversal, units, sizes = blocking.traversal, _units(blocking), list(tile)
    if traversal.uses_passes or traversal.requirements.sums_channels:  # which follow the tile's layout
        return tile
    for dim in PLANES, ROWS:
        bytes_per_unit = math.prod(sizes) // sizes[dim] * units[dim] * traversal.output_bytes
        sizes[dim] = minimum(sizes[dim], maximum(1, _SHORT_TILE_BYTES // bytes_per_unit) * units[dim])
    return tuple(sizes)


def _tile_in_place(blocking: Blocking, placement: Placement, is_vertical: bool) -> Shape:
    """Returns a tile whose runs of memory are long enough for the hardware to prefetch them."""
    traversal, (rows, columns, channels) = blocking.traversal, placement.extents[2:]
    runs_overlap = is_vertical or any([each.extent > each.stride for each in traversal.stencils[::2]])
    if columns == 1:
        sides, run_bytes = (1, 4 * blocking.height, 1), _LONG_RUN_BYTES
    elif not (runs_overlap or traversal.backward):  # so memory is read in its own order
        sides, run_bytes = (1, _long_side(blocking, placement, 1), 1), _LONG_RUN_BYTES
    elif traversal.stencils[0].size > 1:
        sides, run_bytes = (4, blocking.height, 4), _CHANNEL_BYTES // 2
    elif is_vertical:
        sides, run_bytes = (1, blocking.height, 16), _CHANNEL_BYTES
    else:
        is_small = rows * columns <= _SMALL_PLANE  # such a plane is one tile, of fewer channels the larger it is
        sides = 1, select(is_small, _SMALL_PLANE, _long_side(blocking, placement, 4)), select(is_small, _SMALL_PLANE, 4)
        run_bytes = select(is_small, _CHANNEL_BYTES // 4 * (_SMALL_PLANE // (rows * columns)), _CHANNEL_BYTES)
    run = round_up(ceil_div(channels, ceil_div(channels * traversal.itemsize, run_bytes)), LINE // traversal.itemsize)
    whole_strides = [round_up(side, each.upsampling) for side, each in zip(sides, traversal.stencils, strict=True)]
    return 1, *whole_strides, minimum(run, channels)


def _long_side(blocking: Blocking, placement: Placement, columns: int) -> int:
    """Returns the rows of a tile of so many columns: as many as stay in the cache, if that leaves enough tiles."""
    traversal, height = blocking.traversal, blocking.height
    if not traversal.has_long_runs:
        return 2 * height
    (depth, rows, across), (*_, length, _, channels) = traversal.stencils, placement.extents
    read = slots_of(depth, 1) * rows.stride * slots_of(across, columns) * traversal.input_bytes
    row_bytes = channels * max(read // (rows.upsampling * across.upsampling), columns * traversal.output_bytes)
    pixels = math.prod([loop.extent for loop in placement.outer[:-1]]) * math.prod(placement.extents[:-1])
    most = minimum(int(WAITING_SHARE * traversal.target.cache_budget) // row_bytes, pixels // (columns * _LEAST_TILES))
    parts = ceil_div(length, maximum(most, 2 * height))
    return round_up(ceil_div(length, parts), height)


def _size_class(blocking: Blocking, placement: Placement, exact: bool) -> SizeClass:
    """Unless it is `exact`, the class rounds each extent in elements or in whole blocks, whichever gives less."""
    round_size = operator.pos if exact else rounded_for_search
    traversal, channel = blocking.traversal, blocking.traversal.requirements.channel
    planes_share_weights = channel is None or traversal.planar or not placement.outer[-1].strides[channel]
    units, source = _units(blocking), traversal.requirements.inputs[0]
    if traversal.spacings[source] == "any" and not traversal.stencils[2].is_far_apart:
        # A gather must use all of the lines that it reads.
        itemsize = traversal.itemsizes[source]
        strides = [placement.outer[-1].strides[source] * planes_share_weights]
        strides += [slide.strides[source] for slide in placement.slides]
        filled = [
            math.lcm(unit, LINE // itemsize) if stride == itemsize else unit
            for unit, stride in zip(units, strides, strict=False)
        ]
        units = *filled, units[-1]
    extents = [
        minimum(round_size(extent), round_size(ceil_div(extent, unit)) * unit)
        for extent, unit in zip(placement.extents[:-1], units, strict=False)
    ]
    return SizeClass(
        extents=(*extents, traversal.channels),
        lengths=tuple(map(round_size, placement.lengths)),
        outer_steps=round_size(math.prod([loop.extent for loop in placement.outer[:-1]])),
        units=units,
        most_planes=_MOST_PLANES if planes_share_weights else 1,
    )


@remembered(1024)
def _units(blocking: Blocking) -> Shape:
    traversal, (high, lanes) = blocking.traversal, blocking.shape
    (depth, rows, columns), channels = traversal.stencils, traversal.channels
    width = math.lcm(columns.upsampling, lanes // math.gcd(lanes, channels) if traversal.flat else 1)
    inner = channels if traversal.flat else lanes * traversal.requirements.repeat
    return 1, depth.upsampling, math.lcm(rows.upsampling, high), 1 if columns.is_far_apart else width, inner


@opaque
@remembered(2048)
def _cheapest_staged(blocking: Blocking, size_class: SizeClass) -> tuple[Shape, float]:
    traversal, extents = blocking.traversal, size_class.extents
    limits = size_class.most_planes, *_most_sides(traversal), _MOST_CHANNELS
    options = list(map(_candidates, extents, size_class.units, limits))
    grid = np.meshgrid(*(np.array(sizes, np.float64) for sizes in options), indexing="ij", sparse=True)
    cycles, scratch = estimate(blocking, size_class, grid)
    tiles = math.prod(-(-extent // size) for extent, size in zip(extents, grid, strict=True)) * size_class.outer_steps
    scores = cycles * (1 + 1 / tiles)  # few tiles share out badly
    if sum([stencil.size > 1 for stencil in traversal.stencils]) == 1:
        scores *= np.where(scratch > MOST_SCRATCH, _OVERSIZE_FACTOR, 1)
    best = np.unravel_index(np.argmin(scores), scores.shape)
    return tuple(sizes[index] for sizes, index in zip(options, best, strict=True)), float(cycles[best])


def _candidates(extent: int, unit: int, most: int) -> list[int]:
    """Returns ascending sizes, in multiples of `unit`, that cut `extent` into nearly equal parts."""
    sizes: set[int] = set()
    size = unit
    while size < extent and (size <= most or not sizes):
        sizes.add(min(extent, round_up(ceil_div(extent, ceil_div(extent, size)), unit)))
        size = round_up(size * 3 // 2 + (size < 2), unit)
    return sorted(sizes | ({extent} if extent <= most or not sizes else set()))


def _most_sides(traversal: Traversal) -> Shape:
    depth, rows, columns = (max(_MOST_TILE_SIDE, 8 * stencil.extent) for stencil in traversal.stencils)
    if traversal.requirements.with_argmax:
        columns = _MOST_TILE_SIDE  # keeps `OutputBlock.pixels` exact
    return depth, rows, 1 if traversal.stencils[2].is_far_apart else 8 * columns
