"""The choice of a tile's sizes. One search serves a class of extents, and its tiles are then evened out for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slidewin._core import Shape, ceil_div, round_up
from slidewin._cpu.jit import LINE
from slidewin._cpu.jit.access import PREFETCH_FROM
from slidewin._cpu.window.stencil.blocking import Blocking
from slidewin._cpu.window.stencil.passes import PassPlan
from slidewin._cpu.window.stencil.remembering import remembered
from slidewin._cpu.window.stencil.taps import progressions
from slidewin._cpu.window.stencil.tiling import Costs, Sizes, Tiling, candidates, estimate
from slidewin._cpu.window.stencil.traversal import Placement, Traversal

MOST_SCRATCH = 32 << 20
"""Bytes for each thread, past which a window is better reduced in some other way."""
_CHANNEL_BYTES = 768
_ROW_TILE_BYTES = 32 << 10
_SMALL_PLANE = 256
_MOST_PLANES = 64
_MOST_CHANNELS = 4096
_MOST_TILE_SIDE = 1024

# Cycles for each vector of a tile.
_PER_STAGED_INPUT = 1.5
_PER_PASS_LOAD = 0.75
_PER_FOLDED_TAP = 1
_ARGMAX_PASS_FACTOR = 4

# Cycles for each run of neighbouring bytes in the source.
_PER_CACHED_RUN = 12
_PER_MEMORY_RUN = 200

_OVERSIZE_FACTOR = 2
"""The slowdown that is worth keeping within `MOST_SCRATCH`, where a window has one axis and cannot be taken apart."""
_SPARE_PASS_BUFFERS = 0.1
"""Lifts passes in two buffers above the count past which `estimate` charges for padding too."""


class SizeClass(NamedTuple):
    """All that a search may know of a placement. The sizes are rounded up, but for the inner loop's."""

    extents: Shape
    lengths: Shape
    outer_steps: int
    units: Shape
    """What a tile's sizes are multiples of, unless it covers the whole dimension."""
    most_planes: int


@lru_cache(maxsize=4096)
def rounded(size: int) -> int:
    """The next number that is 5 or 7 times a power of two, or itself if it is at most 8."""
    if size <= 8:
        return size
    shift = (size - 1).bit_length() - 3
    return next(step << shift for step in (5, 7, 10) if size <= step << shift)


def choose_tile(blocking: Blocking, placement: Placement, exact: bool) -> tuple[Shape, float]:
    """A tile's sizes, which may exceed the extents, and the cycles for one step of the outer loops."""
    traversal, extents = blocking.traversal, placement.extents
    if traversal.in_place:
        planes, depth, rows, columns, channels = extents
        blocks = planes * depth * ceil_div(rows, blocking.height) * columns * ceil_div(channels, traversal.lanes)
        return _tile_in_place(blocking, extents), blocks * blocking.cycles
    size_class = _size_class(blocking, placement, int if exact else rounded)
    sizes, cycles = _cheapest_staged(blocking, size_class)
    evened = [
        min(round_up(ceil_div(extent, ceil_div(extent, size)), unit), most)
        for extent, size, unit, most in zip(extents, sizes, size_class.units, size_class.extents, strict=True)
    ]
    computed, searched = (math.prod(map(round_up, each, size_class.units)) for each in (extents, size_class.extents))
    return tuple(evened), cycles * computed / searched


def tiling_of(blocking: Blocking, sizes: Sequence[Sizes]) -> Tiling[Sizes]:
    traversal = blocking.traversal
    return Tiling(
        sizes,
        traversal.stencils,
        itemsize=traversal.itemsize,
        lanes=traversal.lanes,
        flat=traversal.flat,
        row_multiple=traversal.row_multiple,
        row_upsampling=blocking.row_upsampling,
    )


def _tile_in_place(blocking: Blocking, extents: Shape) -> Shape:
    """Some tens of kilobytes, in runs long enough to stream."""
    traversal, (rows, columns, channels) = blocking.traversal, extents[2:]
    if columns == 1:
        sides, run_bytes = (1, 4 * blocking.height, 1), 4 * _CHANNEL_BYTES
    elif all(each.extent <= each.stride for each in traversal.stencils) and not traversal.facts.backward:
        # Windows share nothing, so memory is read in its own order.
        run_bytes = 4 * _CHANNEL_BYTES
        window_bytes = min(channels * traversal.itemsize, run_bytes) * traversal.listed_taps
        sides = 1, round_up(ceil_div(_ROW_TILE_BYTES, window_bytes), blocking.height), 1
    elif traversal.stencils[0].size > 1:
        sides, run_bytes = (4, blocking.height, 4), _CHANNEL_BYTES // 2
    elif traversal.facts.is_vertical:
        sides, run_bytes = (1, blocking.height, 16), _CHANNEL_BYTES
    elif rows * columns <= _SMALL_PLANE:
        sides, run_bytes = (1, _SMALL_PLANE, _SMALL_PLANE), _CHANNEL_BYTES // 4 * (_SMALL_PLANE // (rows * columns))
    else:
        sides, run_bytes = (1, 2 * blocking.height, 4), _CHANNEL_BYTES
    run = round_up(ceil_div(channels, ceil_div(channels * traversal.itemsize, run_bytes)), LINE // traversal.itemsize)
    whole_strides = [round_up(side, each.upsampling) for side, each in zip(sides, traversal.stencils, strict=True)]
    return 1, *whole_strides, min(run, channels)


def _size_class(blocking: Blocking, placement: Placement, round_size: Callable[[int], int]) -> SizeClass:
    traversal, channel = blocking.traversal, blocking.traversal.requirements.channel
    planes_share_weights = channel is None or traversal.planar or not placement.outer[-1].strides[channel]
    units, source = _units(blocking), traversal.requirements.inputs[0]
    if traversal.facts.spacings[source] == "any" and not traversal.facts.single_column:
        # A gather must use all of the lines that it reads.
        itemsize = traversal.itemsize_of(source)
        strides = [placement.outer[-1].strides[source] * planes_share_weights]
        strides += [slide.strides[source] for slide in placement.slides]
        filled = [
            math.lcm(unit, LINE // itemsize) if stride == itemsize else unit
            for unit, stride in zip(units, strides, strict=False)
        ]
        units = *filled, units[-1]
    extents = [
        min(round_size(extent), round_size(ceil_div(extent, unit)) * unit)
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
    return 1, depth.upsampling, math.lcm(rows.upsampling, high), 1 if traversal.facts.single_column else width, inner


@remembered(2048)
def _cheapest_staged(blocking: Blocking, size_class: SizeClass) -> tuple[Shape, float]:
    traversal, extents = blocking.traversal, size_class.extents
    requirements = traversal.requirements
    limits = size_class.most_planes, *_most_sides(traversal), _MOST_CHANNELS
    options = list(map(candidates, extents, size_class.units, limits))
    grid = np.meshgrid(*(np.array(sizes, np.float64) for sizes in options), indexing="ij", sparse=True)
    per_vector, buffers = _PER_STAGED_INPUT * len(requirements.inputs), float(len(requirements.inputs))
    if traversal.uses_passes:
        smallest = tiling_of(blocking, [sizes[0] for sizes in options])
        passes = PassPlan(
            progressions(traversal, smallest, (0, 0, 0)), requirements.overlap, origin=0, size=0, buffer_bytes=0
        )
        factor = _ARGMAX_PASS_FACTOR if requirements.with_argmax else 1
        per_vector += (_PER_PASS_LOAD * passes.loads + passes.stores) * factor
        buffers = passes.buffers * (1 + requirements.with_argmax) + _SPARE_PASS_BUFFERS
    folded_taps = math.prod([fold.size for fold in traversal.folded if fold])
    per_vector += _PER_FOLDED_TAP * (folded_taps - 1)
    elements = size_class.outer_steps * extents[0] * math.prod(size_class.lengths) * extents[4]
    per_run = _PER_MEMORY_RUN if elements * traversal.input_bytes >= PREFETCH_FROM else _PER_CACHED_RUN
    costs = Costs(
        per_vector, folded_taps, per_run, blocking.cycles, buffers, traversal.target.cache_bytes, *blocking.shape
    )
    tiling = tiling_of(blocking, grid)
    cycles = estimate(tiling, extents, size_class.lengths, costs)
    tiles = math.prod(-(-extent // size) for extent, size in zip(extents, grid, strict=True)) * size_class.outer_steps
    scores = cycles * (1 + 1 / tiles)  # few tiles share out badly
    if sum([stencil.size > 1 for stencil in traversal.stencils]) == 1:
        scratch = (tiling.nbytes + blocking.spare_rows * tiling.row_pitch) * buffers
        scores *= np.where(scratch > MOST_SCRATCH, _OVERSIZE_FACTOR, 1)
    best = np.unravel_index(np.argmin(scores), scores.shape)
    return tuple(sizes[index] for sizes, index in zip(options, best, strict=True)), float(cycles[best])


def _most_sides(traversal: Traversal) -> Shape:
    depth, rows, columns = (max(_MOST_TILE_SIDE, 8 * stencil.extent) for stencil in traversal.stencils)
    if traversal.requirements.with_argmax:
        columns = _MOST_TILE_SIDE  # keeps `Block.pixels` exact
    return depth, rows, 1 if traversal.facts.single_column else 8 * columns
