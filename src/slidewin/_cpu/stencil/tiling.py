"""The size of a tile and its layout in scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slidewin._core.window import Axis, ceil_div, round_up

LINE = 64

# The cost model, in cycles. Only the ratios matter.
_PER_TILE = 300
_PER_CLEARED_VECTOR = 0.1
_PER_STAGED_RUN = 3
_PER_MEMORY_RUN = 12
_FOOTPRINTS = np.log2([20 << 10, 48 << 10, 384 << 10, 2 << 20, 1 << 40])
_SLOWDOWNS = [1.0, 2.0, 2.3, 6.0, 12.0]


@dataclass(frozen=True)
class Stencil:
    """Along one axis, tap t of output o reads position `o * stride + t * dilation - lead`.

    Source element i lies at position `i * upsampling`. So the gradient of a window is a stencil too, with its taps
    reversed. `lead` is rounded up to whole source elements and stride phases, which `shift` undoes.
    """

    length: int
    outputs: int
    size: int
    dilation: int
    stride: int
    upsampling: int
    exact_lead: int
    split: int = 1

    @classmethod
    def of(cls, axis: Axis, backward: bool) -> Stencil:
        if backward:
            return cls(
                axis.outputs, axis.length, axis.size, axis.dilation, 1, axis.stride, axis.extent - 1 - axis.before
            )
        return cls(axis.length, axis.outputs, axis.size, axis.dilation, axis.stride, 1, axis.before)

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def lead(self) -> int:
        return round_up(self.exact_lead, self.upsampling * self.split)

    @property
    def shift(self) -> int:
        return self.lead - self.exact_lead

    @property
    def overhang(self) -> int:
        return (self.outputs - 1) * self.stride + self.extent - self.exact_lead - self.length * self.upsampling

    def slots(self, outputs: Any) -> Any:
        """Source positions that a tile of so many outputs reads."""
        return round_up(ceil_div((outputs - 1) * self.stride + self.shift + self.extent, self.upsampling), self.split)


@dataclass(frozen=True)
class Tiling:
    """A tile of `sizes` (planes, D, H, W, inner), in bytes of scratch. The sizes may be arrays of candidates."""

    sizes: Sequence[Any]
    stencils: Sequence[Stencil]
    itemsize: int
    lanes: int
    flat: bool
    row_multiple: int
    """Elements that staging writes at a time."""
    row_upsampling: int
    """Staged rows per source row."""

    @cached_property
    def slots(self) -> list[Any]:
        return [stencil.slots(size) for stencil, size in zip(self.stencils, self.sizes[1:4], strict=True)]

    @cached_property
    def pixel_pitch(self) -> Any:
        return (self.sizes[4] if self.flat else round_up(self.sizes[4], self.lanes)) * self.itemsize

    @cached_property
    def phase_pitch(self) -> Any:
        columns = self.stencils[2]
        return round_up(
            self.slots[2] // columns.split * columns.upsampling * self.pixel_pitch, self.row_multiple * self.itemsize
        )

    @cached_property
    def row_pitch(self) -> Any:
        pitch = self.phase_pitch * self.stencils[2].split
        return pitch + (pitch % 1024 == 0) * LINE  # or a block's rows would share a few cache sets

    @cached_property
    def slice_pitch(self) -> Any:
        return self.row_pitch * self.slots[1] * self.row_upsampling

    @cached_property
    def plane_pitch(self) -> Any:
        return self.slice_pitch * self.slots[0] * self.stencils[0].upsampling

    @cached_property
    def nbytes(self) -> Any:
        return self.plane_pitch * self.sizes[0]


@dataclass(frozen=True)
class Costs:
    """What the model needs to know of an operation."""

    per_staged_vector: float
    per_block: float
    buffers: float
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


def estimate(tiling: Tiling, extents: Sequence[int], costs: Costs) -> Any:
    """Cycles for all tiles of one step of the outer loops, apart from the time that memory takes."""
    planes, inner = tiling.sizes[0], tiling.sizes[4]
    counts = [ceil_div(extent, size) for extent, size in zip(extents, tiling.sizes, strict=True)]
    tiles = math.prod(counts, start=1.0)
    real = [np.minimum(slots, stencil.length) for slots, stencil in zip(tiling.slots, tiling.stencils, strict=True)]
    staged_rows = planes * real[0] * real[1]
    vector_bytes = tiling.lanes * tiling.itemsize
    vectors = staged_rows * ceil_div(real[2] * tiling.stencils[2].upsampling * tiling.pixel_pitch, vector_bytes)
    if costs.buffers > 2:
        vectors = tiling.nbytes / vector_bytes
    slowdown = np.interp(np.log2(tiling.nbytes * costs.buffers), _FOOTPRINTS, _SLOWDOWNS)
    runs = staged_rows * np.where(counts[4] > 1, real[2], 1)
    memory_runs = np.where((counts[3] > 1) | (counts[4] > 1), runs, planes * real[0] * (counts[2] > 1))
    staging = (
        _PER_TILE
        + vectors * costs.per_staged_vector * slowdown
        + runs * _PER_STAGED_RUN
        + memory_runs * _PER_MEMORY_RUN
    )

    staging = staging + tiling.nbytes / vector_bytes * _PER_CLEARED_VECTOR

    def blocks(dim: int, scale: Any, unit: int) -> Any:
        size = tiling.sizes[dim]
        return (counts[dim] - 1) * ceil_div(size * scale, unit) + ceil_div(
            (extents[dim] - (counts[dim] - 1) * size) * scale, unit
        )

    in_a_row = blocks(3, inner, costs.block_lanes) if tiling.flat else extents[3] * blocks(4, 1, costs.block_lanes)
    computing = float(extents[0] * extents[1]) * blocks(2, 1, costs.block_rows) * in_a_row * costs.per_block
    return tiles * staging + computing * (0.9 + 0.1 * slowdown)
