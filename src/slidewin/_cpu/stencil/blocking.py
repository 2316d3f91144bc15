"""The shape of a block in registers: its height, and the bands of taps whose loads its rows share."""

from __future__ import annotations

from slidewin._core.window import ceil_div
from slidewin._cpu.stencil.schedule import Band, Borders, Steps
from slidewin._cpu.stencil.traversal import MOST_BAND, MOST_SHUFFLED_STRIDE, Traversal

_HEIGHTS = (14, 12, 10, 8, 7, 6, 4, 3, 2, 1)
_FLAT_HEIGHTS = (8, 7, 4, 2, 1)
_MOST_STAGED_HEIGHT = 8
"""Taller blocks need tiles that outgrow the first-level cache."""
_MOST_UNROLLED = 5


class Blocking:
    def __init__(self, traversal: Traversal) -> None:
        self._traversal = traversal
        rows, columns = traversal.stencils[1:]
        self._shape_block(
            ceil_div(columns.outputs * traversal.problem.inner.extent, traversal.lanes)
            if traversal.wide
            else rows.outputs
        )

    def _cut_bands(self, band: Band) -> None:
        """Cut one axis's taps into bands. `band_tops` lists each size's first taps.

        Along a long filter, taps that lie a whole vector apart share their loads as vertical ones do.
        """
        traversal = self._traversal
        rows, columns = traversal.stencils[1:]
        self.band_axis, self.band_step, size = 1, 1, rows.size
        is_filter = traversal.wide and traversal.requirements.weighted and traversal.problem.planar
        if is_filter and columns.split * columns.dilation == 1 and columns.size > traversal.lanes:
            self.band_axis, self.band_step, size = 2, traversal.lanes, columns.size
            band = Band(min(size // traversal.lanes + 1, traversal.most_band))
        step, span = self.band_step, band.size * self.band_step
        tops: dict[int, list[int]] = {}
        for top in (start + lane for start in range(0, size, span) for lane in range(min(step, size - start))):
            tops.setdefault(min(band.size, ceil_div(size - top, step)), []).append(top)
        self.bands = tuple(band._replace(size=taps) for taps in tops)
        self.band_tops = list(tops.values())

    def _shape_block(self, vectors: int) -> None:
        """Choose the bands, and the tallest block that fits the registers and wastes little at the tile's end."""
        traversal = self._traversal
        depth, rows, columns = traversal.stencils
        requirements, registers = traversal.requirements, traversal.target.registers
        band = None if traversal.uses_passes else traversal.whole_band()
        if band is not None and band.size > MOST_BAND and not requirements.weighted:
            band = None
        if traversal.in_place:
            band = Band(rows.size, rows.stride, rows.upsampling, rows.dilation, rows.shift)
        band = band or Band(1, 1 if traversal.wide else rows.stride)
        if band.upsampling == 1 and requirements.weighted:
            band = band._replace(size=ceil_div(band.size, ceil_div(band.size, traversal.most_band)))
        self._cut_bands(band)
        band, tops = self.bands[0], sum(map(len, self.band_tops))
        entries = (
            _MOST_UNROLLED if traversal.uses_passes else depth.size * tops * traversal.stencils[3 - self.band_axis].size
        )
        self.unrolled = (
            entries
            if entries <= _MOST_UNROLLED and not (traversal.uses_passes or requirements.weighted or traversal.in_place)
            else 0
        )

        def fits(height: int) -> bool:
            if requirements.weighted:
                return height + band.size + 2 * len(requirements.inputs) - 1 <= registers
            live = height + band.size if self.unrolled else len(band.uses(height))
            return live * (2 if requirements.with_argmax else 1) + 3 <= registers

        def loads(height: int) -> float:
            return ceil_div(vectors, height) * (len(band.uses(height)) + height + 4)

        heights = [
            height
            for height in _HEIGHTS
            if height % band.upsampling == 0 and (fits(height) or height == band.upsampling)
        ]
        if traversal.in_place:
            heights = [height for height in heights if height <= vectors] or [1]
        elif traversal.flat and vectors > _HEIGHTS[0] and not (requirements.weighted and rows.size * columns.size > 16):
            heights = [height for height in heights if height <= _MOST_STAGED_HEIGHT]
        if traversal.flat:  # the fewer heights, the fewer kernels a stream of image sizes compiles
            heights = [height for height in heights if height in _FLAT_HEIGHTS or height == heights[0]]
        if rows.stride > MOST_SHUFFLED_STRIDE and not traversal.wide:
            heights = [1]
        self.height = heights[0] if vectors > 64 else min(heights, key=loads)
        work = self.height * band.size / band.upsampling if requirements.weighted else len(band.uses(self.height))
        self.cycles = (
            20
            + 2 * self.height
            + entries * work * (2 if requirements.with_argmax else 1.5 if len(requirements.inputs) > 1 else 0.6)
        )

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and elements of a row."""
        return (
            (1, self.height * self._traversal.lanes) if self._traversal.wide else (self.height, self._traversal.lanes)
        )

    @property
    def row_upsampling(self) -> int:
        return self._traversal.stencils[1].upsampling // self.bands[0].upsampling

    @property
    def borders(self) -> Borders | None:
        if not self._traversal.in_place:
            return None
        depth, rows, columns = self._traversal.stencils
        slices, lines = (
            None
            if each.size == each.upsampling == 1 and max(each.lead, each.overhang) <= 0
            else Steps(each.stride, each.dilation, each.upsampling, each.shift)
            for each in (depth, columns)
        )
        reads = max(self.bands[0].uses(self.height)) + 1
        beyond = ceil_div(rows.overhang + -rows.outputs % rows.upsampling, rows.upsampling)
        above, below = (min(max(padding, 0), reads) for padding in (rows.lead // rows.upsampling, beyond))
        return Borders(slices, lines, above, below)
