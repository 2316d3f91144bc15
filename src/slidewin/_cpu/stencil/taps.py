"""A window's taps as tables: where they lie in scratch, and the order in which a block meets them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from slidewin._core.window import Integers, ceil_div, counting
from slidewin._cpu.stencil import passes
from slidewin._cpu.stencil.blocking import Blocking
from slidewin._cpu.stencil.schedule import Entries
from slidewin._cpu.stencil.tiling import Tiling
from slidewin._cpu.stencil.traversal import Traversal


class Taps:
    def __init__(self, traversal: Traversal, block: Blocking) -> None:
        self._traversal, self._block, self._problem = traversal, block, traversal.problem

    @cached_property
    def argmax_steps(self) -> list[int]:
        return [slide.argmax_step(self._problem.dtypes[-1]) for slide in self._traversal.slides]

    def entry_numbers(self, pass_plan: passes.PassPlan | None) -> Integers:
        if pass_plan is None:
            return self.numbers(self.argmax_steps, whole_bands=False)
        return np.array([piece.number for piece in pass_plan.final])

    def _offsets(self, tiling: Tiling, axis: int, taps: Any) -> Any:
        stencil = self._traversal.stencils[axis]
        place = stencil.shift + taps * stencil.dilation
        if axis == 2:
            return place % stencil.split * tiling.phase_pitch + place // stencil.split * tiling.pixel_pitch
        return place * (tiling.row_pitch if axis else tiling.slice_pitch)

    def progressions(self, tiling: Tiling) -> list[passes.Progressions]:
        axes = []
        for axis, stencil in enumerate(self._traversal.stencils):
            period = stencil.split // math.gcd(stencil.split, stencil.dilation)
            taps = [
                passes.Piece(0, self._offsets(tiling, axis, tap), tap * self.argmax_steps[axis])
                for tap in range(min(period, stencil.size))
            ]
            step = passes.Piece(0, self._offsets(tiling, axis, period), period * self.argmax_steps[axis]).moved(
                taps[0], -1
            )
            axes.append(
                passes.Progressions(
                    [(tap, ceil_div(stencil.size - phase, period)) for phase, tap in enumerate(taps)], step
                )
            )
        return axes

    @cached_property
    def _entry_taps(self) -> list[Integers]:
        """For each kind of band, the (D, H, W) taps at the top of its entries, in logical row-major order."""
        traversal = self._traversal
        order = sorted(range(3), key=lambda axis: traversal.slides[axis].dim)
        grids = []
        for tops in self._block.band_tops:
            taps = [
                np.array(tops) if axis == self._block.band_axis else counting(each.size)
                for axis, each in enumerate(traversal.stencils)
            ]
            grid = np.meshgrid(*(taps[axis] for axis in order), indexing="ij")
            grids.append(np.stack([grid[order.index(axis)].ravel() for axis in range(3)]))
        return grids

    def numbers(self, steps: Sequence[int], whole_bands: bool = True) -> Integers:
        """Σ tap * step over D, H and W for every tap, in the order in which a block meets them."""
        traversal = self._traversal
        numbers, within = [], (counting(3) == self._block.band_axis) * self._block.band_step
        for band, tops in zip(self._block.bands, self._entry_taps, strict=True):
            taps = tops[:, :, None] + within[:, None, None] * counting(band.size if whole_bands else 1)
            if self._problem.backward:
                taps = np.array([stencil.size - 1 for stencil in traversal.stencils])[:, None, None] - taps
            numbers.append(np.tensordot(np.array(steps), taps, 1).ravel())
        return np.concatenate(numbers)

    def entry_steps(self) -> tuple[int, ...]:
        depth, _, columns = zip(self._traversal.slides, self._traversal.stencils, strict=True)
        return (columns[1].size, 0, 1) if depth[0].dim <= columns[0].dim else (1, 0, depth[1].size)

    def entries(self, tiling: Tiling, origin: int, pass_plan: passes.PassPlan | None) -> tuple[Entries, ...]:
        if pass_plan is not None:
            return (Entries(len(pass_plan.final), np.array([*map(pass_plan.address, pass_plan.final)])),)
        upsampling, rows = self._block.bands[0].upsampling, self._traversal.stencils[1]

        def offsets(depth: Integers, top: Integers, columns: Integers) -> Any:
            vertical = (
                self._offsets(tiling, 1, top)
                if upsampling == 1
                else top * rows.dilation // upsampling * tiling.row_pitch
            )
            return origin + self._offsets(tiling, 0, depth) + vertical + self._offsets(tiling, 2, columns)

        tables = [offsets(*taps) for taps in self._entry_taps]
        return tuple(Entries(len(table), table) for table in tables)
