"""The size of a tile and its layout in scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from slidewin._core import Axis, ceil_div, round_up
from slidewin._core.window import Integers
from slidewin._cpu.jit import LINE

# The cost model, in cycles. Only the ratios matter.
_PER_TILE = 300
_PER_CLEARED_VECTOR = 0.1
_PER_STAGED_RUN = 3
_PER_CUT_PIXEL = 15
_COMPUTING_SLOWED = 0.1
"""The share of a block's time that grows with the slowdown of a large tile."""
_CACHE_SHARE = 3 / 8
"""Of the second-level cache, that a tile may fill. Its source and the next tile's pass through there too."""
_SLOWDOWNS = [1.0, 2.0, 2.3, 6.0, 12.0]

Candidates = NDArray[np.float64]
Sizes = TypeVar("Sizes", int, Candidates)
"""One size, or a grid of candidates."""
Taps = TypeVar("Taps", int, Integers)


class Stencil(NamedTuple):
    """Along one axis, tap t of output o reads position `o * stride + shift + t * dilation - lead`.

    Source element i lies at position `i * upsampling`. So the gradient of a window is a stencil too, with its taps
    reversed. `lead` is rounded up to whole source elements and stride phases, which `shift` undoes.
    """

    size: int
    dilation: int
    extent: int
    stride: int
    upsampling: int
    split: int
    """Stride phases of a staged row."""
    lead: int
    shift: int
    overhang: int
    """The most that a window reaches past the source's end, whatever its length."""

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(axis: Axis, backward: bool, split: int = 1) -> Stencil:
        extent = axis.extent
        if backward:
            stride, upsampling, padding = 1, axis.stride, extent - 1 - axis.before
            overhang = max(extent - 1 - axis.after, axis.length + axis.before - axis.outputs * axis.stride)
        else:
            stride, upsampling, padding = axis.stride, 1, axis.before
            overhang = max(axis.after, axis.overhang)
        shift = -padding % (upsampling * split)
        return Stencil(axis.size, axis.dilation, extent, stride, upsampling, split, padding + shift, shift, overhang)

    def slots(self, outputs: Sizes) -> Sizes:
        """Source positions that a tile of so many outputs reads."""
        return _round_up(_ceil_div((outputs - 1) * self.stride + self.shift + self.extent, self.upsampling), self.split)


def _ceil_div(a: Sizes, b: Sizes | int) -> Sizes:
    return -(-a // b)  # type: ignore[return-value]


def _round_up(a: Sizes, multiple: int) -> Sizes:
    return _ceil_div(a, multiple) * multiple


class Tiling(Generic[Sizes]):
    """A tile of `sizes` (planes, D, H, W, inner), in bytes of scratch."""

    def __init__(
        self,
        sizes: Sequence[Sizes],
        stencils: Sequence[Stencil],
        *,
        itemsize: int,
        lanes: int,
        flat: bool,
        row_multiple: int,
        row_upsampling: int,
    ) -> None:
        depth, _, columns = self.stencils = stencils
        self.sizes: Sequence[Sizes] = sizes
        self.vector_bytes, self.flat = lanes * itemsize, flat
        self.slots: list[Sizes] = [stencil.slots(size) for stencil, size in zip(stencils, sizes[1:4], strict=True)]
        self.pixel_pitch: Sizes = (sizes[4] if flat else _round_up(sizes[4], lanes)) * itemsize
        phase = self.slots[2] // columns.split * columns.upsampling * self.pixel_pitch
        self.phase_pitch: Sizes = _round_up(phase, row_multiple * itemsize)
        row = self.phase_pitch * columns.split
        self.row_pitch: Sizes = row + (row % 1024 == 0) * LINE  # or a block's rows would share a few cache sets
        self.slice_pitch: Sizes = self.row_pitch * self.slots[1] * row_upsampling
        self.plane_pitch: Sizes = self.slice_pitch * self.slots[0] * depth.upsampling
        self.nbytes: Sizes = self.plane_pitch * sizes[0]

    def offset_of(self: Tiling[int], axis: int, taps: Taps) -> Taps:
        """Of taps along D, H or W, for the tile's first output."""
        stencil = self.stencils[axis]
        place = stencil.shift + taps * stencil.dilation
        if axis == 2:
            return place % stencil.split * self.phase_pitch + place // stencil.split * self.pixel_pitch
        return place * (self.row_pitch if axis else self.slice_pitch)


class Costs(NamedTuple):
    """What the model needs to know of an operation."""

    per_staged_vector: float
    folded_taps: int
    per_source_run: float
    per_block: float
    buffers: float
    cache_bytes: int
    block_rows: int
    block_lanes: int


def candidates(extent: int, unit: int, most: int) -> list[int]:
    """Sizes, in multiples of `unit`, that cut `extent` into nearly equal parts."""
    sizes: set[int] = set()
    size = unit
    while size < extent and (size <= most or not sizes):
        sizes.add(min(extent, round_up(ceil_div(extent, ceil_div(extent, size)), unit)))
        size = round_up(size * 3 // 2 + (size < 2), unit)
    return sorted(sizes | ({extent} if extent <= most or not sizes else set()))


def estimate(tiling: Tiling[Candidates], extents: Sequence[int], lengths: Sequence[int], costs: Costs) -> Candidates:
    """Cycles for all tiles of one step of the outer loops, apart from the time that memory takes."""
    planes, inner, vector_bytes = tiling.sizes[0], tiling.sizes[4], tiling.vector_bytes
    counts = [np.ceil(extent / size) for extent, size in zip(extents, tiling.sizes, strict=True)]
    tiles = math.prod(counts)
    real = [np.minimum(slots, length) for slots, length in zip(tiling.slots, lengths, strict=True)]
    staged_rows = planes * real[0] * real[1]
    vectors = staged_rows * _ceil_div(real[2] * tiling.stencils[2].upsampling * tiling.pixel_pitch, vector_bytes)
    if costs.buffers > 2:
        vectors = tiling.nbytes / vector_bytes
    footprints = 20 << 10, 48 << 10, _CACHE_SHARE * costs.cache_bytes, 2 << 20, 1 << 40
    slowdown = np.interp(np.log2(tiling.nbytes * costs.buffers), np.log2(footprints), _SLOWDOWNS)
    runs = staged_rows * np.where(counts[4] > 1, real[2], 1)
    memory_runs = np.where((counts[3] > 1) | (counts[4] > 1), staged_rows, planes * real[0] * (counts[2] > 1))
    staging = (
        _PER_TILE
        + vectors * costs.per_staged_vector * slowdown
        + runs * np.where(counts[4] > 1, _PER_CUT_PIXEL * costs.folded_taps, _PER_STAGED_RUN)
        + memory_runs * costs.per_source_run
    )

    staging = staging + tiling.nbytes / vector_bytes * _PER_CLEARED_VECTOR

    def blocks(dim: int, scale: Candidates | int, unit: int) -> Candidates:
        size, whole_tiles = tiling.sizes[dim], counts[dim] - 1
        last = extents[dim] - whole_tiles * size
        return whole_tiles * _ceil_div(size * scale, unit) + _ceil_div(last * scale, unit)

    in_a_row = blocks(3, inner, costs.block_lanes) if tiling.flat else extents[3] * blocks(4, 1, costs.block_lanes)
    computing = float(extents[0] * extents[1]) * blocks(2, 1, costs.block_rows) * in_a_row * costs.per_block
    return tiles * staging + computing * (1 - _COMPUTING_SLOWED + _COMPUTING_SLOWED * slowdown)
