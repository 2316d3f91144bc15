"""The cost model of staged tiles. It counts cycles, of which only the ratios matter, and leaves out memory's time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slidewin._core import Shape
from slidewin._cpu.jit.access import PREFETCH_FROM
from slidewin._cpu.window.stencil.blocking import Blocking
from slidewin._cpu.window.stencil.passes import PassPlan
from slidewin._cpu.window.stencil.taps import progressions
from slidewin._cpu.window.stencil.tile_layout import Candidates, TileLayout

_PER_TILE = 300

# These are for each vector of a tile.
_PER_STAGED_INPUT = 1.5
_PER_CLEARED_VECTOR = 0.1
_PER_PASS_LOAD = 0.75
_PER_FOLDED_TAP = 1
_ARGMAX_PASS_FACTOR = 4

# These are for each run that staging copies, and for each stretch of neighbouring bytes in the source.
_PER_STAGED_RUN = 3
_PER_CUT_PIXEL = 15
_PER_CACHED_STRETCH = 12
_PER_MEMORY_STRETCH = 200

_SLOWDOWNS = [1.0, 2.0, 2.3, 6.0, 12.0]
"""Staging takes so many times as long as a tile outgrows one cache after another."""
_CACHE_SHARE = 3 / 8
"""A tile may fill this share of the second-level cache. Its source and the next tile's pass through there too."""
_COMPUTING_SLOWED = 0.1
"""This share of a block's time grows with the slowdown."""
_SPARE_PASS_BUFFERS = 0.1
"""This lifts passes in two buffers above the count past which `estimate` charges for padding too."""


class SizeClass(NamedTuple):
    """This is all that a search may know of a placement. The sizes are rounded up, but for the inner loop's."""

    extents: Shape
    lengths: Shape
    outer_steps: int
    units: Shape
    """A tile's sizes are multiples of these, unless it covers the whole dimension."""
    most_planes: int


def estimate(blocking: Blocking, size_class: SizeClass, sizes: Sequence[Candidates]) -> tuple[Candidates, Candidates]:
    """Returns, for each tile in a grid of `sizes`, the cycles of one step of the outer loops and the scratch bytes."""
    traversal, extents, layout = blocking.traversal, size_class.extents, TileLayout(blocking, sizes)
    vector_bytes = traversal.lanes * traversal.itemsize
    folded_taps = math.prod([fold.size for fold in traversal.folded if fold])
    per_vector, buffers = _cost_of_a_vector(blocking, smallest=[int(each.flat[0]) for each in sizes])
    per_vector += _PER_FOLDED_TAP * (folded_taps - 1)
    elements = size_class.outer_steps * extents[0] * math.prod(size_class.lengths) * extents[4]
    per_stretch = _PER_MEMORY_STRETCH if elements * traversal.input_bytes >= PREFETCH_FROM else _PER_CACHED_STRETCH
    footprints = 20 << 10, 48 << 10, _CACHE_SHARE * traversal.target.cache_bytes, 2 << 20, 1 << 40
    slowdown = np.interp(np.log2(layout.nbytes * buffers), np.log2(footprints), _SLOWDOWNS)

    counts = [np.ceil(extent / size) for extent, size in zip(extents, sizes, strict=True)]
    cuts_rows, cuts_columns, cuts_pixels = [count > 1 for count in counts[2:]]
    slices, rows, pixels = map(np.minimum, layout.slots, size_class.lengths)
    staged_rows = sizes[0] * slices * rows
    vectors = staged_rows * np.ceil(pixels * traversal.stencils[2].upsampling * layout.pixel_pitch / vector_bytes)
    if buffers > 2:
        vectors = layout.nbytes / vector_bytes
    runs = staged_rows * np.where(cuts_pixels, pixels, 1)
    stretches = np.where(cuts_columns | cuts_pixels, staged_rows, sizes[0] * slices * cuts_rows)
    staging = (
        _PER_TILE
        + vectors * per_vector * slowdown
        + runs * np.where(cuts_pixels, _PER_CUT_PIXEL * folded_taps, _PER_STAGED_RUN)
        + stretches * per_stretch
        + layout.nbytes / vector_bytes * _PER_CLEARED_VECTOR
    )

    def blocks(dim: int, scale: Candidates | int, unit: int) -> Candidates:
        whole_tiles = counts[dim] - 1
        last = extents[dim] - whole_tiles * sizes[dim]
        return whole_tiles * np.ceil(sizes[dim] * scale / unit) + np.ceil(last * scale / unit)

    high, lanes = blocking.shape
    in_a_row = blocks(3, sizes[4], lanes) if traversal.flat else extents[3] * blocks(4, 1, lanes)
    computing = float(extents[0] * extents[1]) * blocks(2, 1, high) * in_a_row * blocking.cycles
    cycles = math.prod(counts) * staging + computing * (1 - _COMPUTING_SLOWED + _COMPUTING_SLOWED * slowdown)
    return cycles, (layout.nbytes + blocking.spare_rows * layout.row_pitch) * buffers


def _cost_of_a_vector(blocking: Blocking, smallest: Sequence[int]) -> tuple[float, float]:
    """Returns the cycles that staging and any passes take for each vector, and the number of buffers that they use."""
    traversal, requirements = blocking.traversal, blocking.traversal.requirements
    staging = _PER_STAGED_INPUT * len(requirements.inputs)
    if not traversal.uses_passes:
        return staging, len(requirements.inputs)
    passes = PassPlan(progressions(traversal, TileLayout(blocking, smallest)), requirements.overlap)
    factor = _ARGMAX_PASS_FACTOR if requirements.with_argmax else 1
    cycles = staging + (_PER_PASS_LOAD * passes.loads + passes.stores) * factor
    return cycles, passes.buffers * (1 + requirements.with_argmax) + _SPARE_PASS_BUFFERS
