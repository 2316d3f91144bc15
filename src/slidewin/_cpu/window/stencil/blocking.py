"""The shape of a block in registers: its height, and the bands of taps whose loads its rows share."""

from __future__ import annotations

from typing import Literal

import numpy as np

from slidewin._core import ceil_div, minimum, opaque, pinned
from slidewin._core.window import counting
from slidewin._cpu.jit import LINE
from slidewin._cpu.window.stencil.placement import Stencil
from slidewin._cpu.window.stencil.remembering import remembered
from slidewin._cpu.window.stencil.schedule import AxisSteps, Band, Borders
from slidewin._cpu.window.stencil.traversal import MOST_BAND, MOST_SHUFFLED_STRIDE, Traversal

_HEIGHTS = (14, 12, 10, 8, 7, 6, 4, 3, 2, 1)
_FEW_HEIGHTS = (8, 7, 4, 2, 1)
"""Flat rows, and staged calls that share their kernels, choose among these heights and the tallest that fits."""
_MOST_STAGED_HEIGHT = 8
"""Taller blocks need tiles that outgrow the first-level cache."""
_LONG_ROW = 29
"""A row is long if its outputs times its stride come to so many pixels."""
_MOST_LONG_ROW_HEIGHT, _MOST_STRIDED_HEIGHT = 8, 4
"""In place, a light or strided block waits for memory. The lower it is, the nearer it keeps to memory's order."""
_MOST_UNROLLED = 5
"""A staged pool's loop over entries is unrolled if it has at most so many."""
_MOST_LIGHT_TAPS = 16
"""A convolution with more taps in a slice is worth the taller blocks."""
_LOADS_PER_BLOCK = 4
"""A block's overhead counts as so many loads, where heights are compared by their loads and stores."""
_MANY_VECTORS = 65
"""From so many vectors on, the tallest block wastes too little at the end to matter."""

# These are a block's cycles. Only their ratios matter, to each other and to the costs in `tile_cost`.
_PER_BLOCK = 20
_PER_STORED_VECTOR = 2
_PER_TAP = 0.6
_PER_COMPARED_TAP = 1.5
_PER_TRACKED_TAP = 2

Effort = Literal["tailored", "common", "least"]
"""The effort says how many heights there are to choose from. Each is a kernel, which only a large call is worth."""


class TapBands:
    """The taps along `axis` are cut into bands, of `kinds` that differ in size. `tops` lists each kind's first taps.

    Along a long filter, taps that lie a whole vector apart share their loads as vertical ones do.
    """

    def __init__(self, traversal: Traversal) -> None:
        depth, rows, columns = traversal.stencils
        weighted, band = traversal.requirements.weighted, _vertical_band(traversal)
        self.axis, self.step, size = 1, 1, 1 if traversal.uses_passes else rows.size
        is_filter = traversal.wide and weighted and traversal.planar
        if is_filter and columns.split * columns.dilation == 1 and columns.size > traversal.lanes:
            self.axis, self.step, size = 2, traversal.lanes, columns.size
            band = Band(min(size // traversal.lanes + 1, traversal.most_band))
        tops = (counting(0, size, band.size * self.step)[:, None] + counting(self.step)).ravel()
        taps = np.minimum(-((tops - size) // self.step), band.size)
        sizes = sorted(set(taps[taps > 0].tolist()), reverse=True)
        self.kinds = tuple(band._replace(size=each) for each in sizes)
        self.tops = [tops[taps == each] for each in sizes]
        self.entries = depth.size * sum(map(len, self.tops)) * traversal.stencils[3 - self.axis].size
        if traversal.uses_passes:
            self.entries = _MOST_UNROLLED
        can_unroll = not (traversal.uses_passes or weighted or traversal.in_place)
        self.unrolled = self.entries if can_unroll and self.entries <= _MOST_UNROLLED else 0


def _vertical_band(traversal: Traversal) -> Band:
    rows, weighted = traversal.stencils[1], traversal.requirements.weighted
    if traversal.in_place:
        band = Band(rows.size, rows.stride, rows.upsampling, rows.dilation, rows.shift)
    elif not traversal.uses_passes and (whole := traversal.whole_band()) and (weighted or whole.size <= MOST_BAND):
        band = whole
    else:
        band = Band(1, 1 if traversal.wide else rows.stride)
    if band.upsampling == 1 and weighted:
        return band._replace(size=ceil_div(band.size, ceil_div(band.size, traversal.most_band)))
    return band


class Blocking:
    """A blocking is the shape, the steps and the cost of a block of this `height` in this traversal."""

    def __init__(self, traversal: Traversal, height: int) -> None:
        self.traversal, self.height, self.bands = traversal, height, bands_of(traversal)
        self.listed_taps = traversal.listed_taps
        band, requirements = self.bands.kinds[0], traversal.requirements
        depth, rows, columns = traversal.stencils
        self.shape = (1, height * traversal.lanes) if traversal.wide else (height, traversal.lanes)
        """A block has so many rows, and so many elements of a row."""
        self.steps = 1, depth.stride, self.shape[0] * rows.stride // band.upsampling, columns.stride
        """From one block to the next, the reads move on by so many planes, slices, rows and pixels."""
        if traversal.in_place:  # no zeros lie between the elements there
            self.steps = 1, depth.stride // depth.upsampling, self.steps[2], columns.stride // columns.upsampling
        self.row_upsampling = rows.upsampling // band.upsampling
        """Each row of the source takes so many staged rows."""
        self.spare_rows = 0 if traversal.wide else (height - 1) * rows.stride + 1
        """Outputs past a tile's edge are computed and thrown away, and their reads need room."""
        self.borders = self._borders() if traversal.in_place else None
        taps = height * band.size / band.upsampling if requirements.weighted else len(band.uses(height))
        per_tap = _PER_COMPARED_TAP if len(requirements.inputs) > 1 else _PER_TAP
        if requirements.with_argmax:
            per_tap = _PER_TRACKED_TAP
        self.cycles = _PER_BLOCK + _PER_STORED_VECTOR * height + self.bands.entries * taps * per_tap

    def _borders(self) -> Borders:
        depth, rows, columns = self.traversal.stencils
        reads = max(self.bands.kinds[0].uses(self.height)) + 1
        beyond = ceil_div(rows.overhang + rows.upsampling - 1, rows.upsampling)
        if self.traversal.requirements.sizes_vary:  # what any remainder of the stride may need
            beyond = max(beyond, rows.lead, rows.stride - 1)
        above, below = (min(max(padding, 0), reads) for padding in (rows.lead // rows.upsampling, beyond))
        return Borders(_steps(depth), _steps(columns), above, below, has_bands=self.bands.kinds[0].size < rows.size)


def _steps(stencil: Stencil) -> AxisSteps | None:
    if stencil.size == stencil.upsampling == 1 and max(stencil.lead, stencil.overhang) <= 0:
        return None
    return AxisSteps(stencil.stride, stencil.dilation, stencil.upsampling, stencil.shift)


bands_of = remembered(256)(TapBands)
_blocking = remembered(1024)(Blocking)


def choose_blocking(traversal: Traversal, vectors: int, effort: Effort) -> Blocking:
    """Returns the tallest block that fits the registers, and wastes little at the end of so many vectors."""
    return _blocking(traversal, pinned(_best_height(traversal, minimum(vectors, _MANY_VECTORS), effort)))


@opaque
@remembered(4096)
def _best_height(traversal: Traversal, vectors: int, effort: Effort) -> int:
    heights, band = _heights(traversal, vectors, effort), bands_of(traversal).kinds[0]
    if vectors >= _MANY_VECTORS or traversal.requirements.sizes_vary:
        return heights[0]
    loads = [ceil_div(vectors, height) * (len(band.uses(height)) + height + _LOADS_PER_BLOCK) for height in heights]
    return heights[loads.index(min(loads))]


def _heights(traversal: Traversal, vectors: int, effort: Effort) -> list[int]:
    """Returns the heights that are on offer, tallest first."""
    rows, columns = traversal.stencils[1:]
    if rows.stride > MOST_SHUFFLED_STRIDE and not (traversal.wide or traversal.in_place):
        return [1]
    heights = _fitting_heights(traversal)
    is_heavy = traversal.requirements.weighted and rows.size * columns.size > _MOST_LIGHT_TAPS
    if traversal.flat and not is_heavy and (vectors > _HEIGHTS[0] or effort != "tailored"):
        heights = [height for height in heights if height <= _MOST_STAGED_HEIGHT]
    if traversal.has_long_runs and vectors * rows.stride >= _LONG_ROW and (rows.stride > 1 or not is_heavy):
        needs_sums = traversal.requirements.weighted and traversal.target.vector_bytes < LINE  # to hide their latency
        most = _MOST_STRIDED_HEIGHT if rows.stride > 1 and not needs_sums else _MOST_LONG_ROW_HEIGHT
        heights = [height for height in heights if height <= most]
    if traversal.flat or (effort != "tailored" and not traversal.in_place):
        heights = [height for height in heights if height in _FEW_HEIGHTS or height == heights[0]]
    common = heights[:2]
    if traversal.in_place:
        common = [height for height in heights if height in (7, 4) or (height == heights[0] and effort == "common")]
        heights = [height for height in heights if height <= vectors] or [1]
    if effort == "tailored" or vectors < 4:
        return heights
    return [height for height in heights if height in common] or heights


@remembered(256)
def _fitting_heights(traversal: Traversal) -> list[int]:
    bands, requirements = bands_of(traversal), traversal.requirements
    band = bands.kinds[0]

    def registers(height: int) -> int:
        if requirements.weighted:
            return height + band.size + 2 * len(requirements.inputs) - 1
        live = height + band.size if bands.unrolled else len(band.uses(height))
        return live * (2 if requirements.with_argmax else 1) + 3

    return [
        height
        for height in _HEIGHTS
        if height % band.upsampling == 0
        and (registers(height) <= traversal.target.registers or height == band.upsampling)
    ]
