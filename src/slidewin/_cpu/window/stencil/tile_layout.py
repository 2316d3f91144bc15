"""How a staged tile lies in scratch: planes of slices of rows, with each row split into its stride phases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from slidewin._cpu.jit import LINE
from slidewin._cpu.loops.problem import fitted_lanes
from slidewin._cpu.window.stencil.blocking import Blocking
from slidewin._cpu.window.stencil.placement import Stencil
from slidewin._cpu.window.stencil.schedule import StencilInput
from slidewin._cpu.window.stencil.traversal import MOST_SHUFFLED_STRIDE

_MOST_SHUFFLED_CHANNELS = 7
"""Wider pixels are copied to their stride phases one at a time."""

Candidates = NDArray[np.float64]
Sizes = TypeVar("Sizes", int, Candidates)
"""This is one size, or a grid of candidates that the search weighs all at once."""


def _round_up(size: Sizes, multiple: int) -> Sizes:
    return -(-size // multiple) * multiple


def slots_of(stencil: Stencil, outputs: Sizes) -> Sizes:
    """Returns how many source positions a tile of so many outputs reads."""
    span = (outputs - 1) * stencil.stride + stencil.shift + stencil.extent
    return _round_up(-(-span // stencil.upsampling), stencil.split)


class TileLayout(Generic[Sizes]):
    """This gives the pitches, in bytes, of a tile of these `sizes` along planes, D, H, W and the inner loop."""

    def __init__(self, blocking: Blocking, sizes: Sequence[Sizes]) -> None:
        self._traversal = traversal = blocking.traversal
        (depth, _, columns), lanes, itemsize = traversal.stencils, traversal.lanes, traversal.itemsize
        self.slots: list[Sizes] = list(map(slots_of, traversal.stencils, sizes[1:4]))

        phase_count, repeat = columns.split * columns.upsampling, traversal.requirements.repeat
        has_narrow_pixels = traversal.flat and traversal.channels <= _MOST_SHUFFLED_CHANNELS and repeat == 1
        self._shuffles = has_narrow_pixels and 1 < phase_count <= MOST_SHUFFLED_STRIDE
        self.chunk_bytes = lanes * itemsize * (traversal.channels * columns.upsampling if self._shuffles else repeat)
        """Staging writes so many bytes of a phase at a time."""

        self.pixel_pitch: Sizes = (sizes[4] if traversal.flat else _round_up(sizes[4], lanes)) * itemsize
        phase = self.slots[2] // columns.split * columns.upsampling * self.pixel_pitch
        self.phase_pitch: Sizes = _round_up(phase, self.chunk_bytes)
        row = self.phase_pitch * columns.split
        self.row_pitch: Sizes = row + (row % 1024 == 0) * LINE  # or a block's rows would share a few cache sets
        self.slice_pitch: Sizes = self.row_pitch * self.slots[1] * blocking.row_upsampling
        self.plane_pitch: Sizes = self.slice_pitch * self.slots[0] * depth.upsampling
        self.nbytes: Sizes = self.plane_pitch * sizes[0]

    def offset_of(self: TileLayout[int], axis: int, tap: int) -> int:
        """Returns where a tap along D, H or W lies for the tile's first output."""
        stencil = self._traversal.stencils[axis]
        place = stencil.place_of(tap)
        if axis == 2:
            return place % stencil.split * self.phase_pitch + place // stencil.split * self.pixel_pitch
        return place * (self.row_pitch if axis else self.slice_pitch)

    def input(self, array: int, has_whole_pixels: bool) -> StencilInput:
        """Returns how an array is staged: in dense rows where that is possible, and otherwise pixel by pixel."""
        traversal = self._traversal
        columns, channels, lanes = traversal.stencils[2], traversal.channels, traversal.lanes
        common = array, traversal.dtypes[array], traversal.spacings[array], traversal.requirements.repeat
        if traversal.has_dense_rows and self._shuffles:
            return StencilInput(
                *common, lanes, True, group=channels, split=columns.split, upsampling=columns.upsampling
            )
        has_no_gaps = traversal.flat or (channels % lanes == 0 and has_whole_pixels)
        if traversal.has_dense_rows and has_no_gaps and columns.split == columns.upsampling == 1:
            return StencilInput(*common, lanes, dense=True)
        pixel_lanes = 1 if traversal.planar else fitted_lanes(lanes * traversal.itemsize, traversal.itemsize, channels)
        return StencilInput(*common, pixel_lanes, dense=False)
