"""A window's taps as tables: where they lie in scratch, and the order in which a block meets them."""

from __future__ import annotations

import math

import numpy as np

from slidewin._core import Shape, ceil_div
from slidewin._core.window import Integers, counting, integers, offsets_of
from slidewin._cpu.jit.frame import Numbers, table_of_offsets
from slidewin._cpu.window.stencil.blocking import bands_of
from slidewin._cpu.window.stencil.passes import PartialWindow, Progressions
from slidewin._cpu.window.stencil.remembering import remembered
from slidewin._cpu.window.stencil.tile_layout import TileLayout
from slidewin._cpu.window.stencil.traversal import Traversal


def progressions(traversal: Traversal, layout: TileLayout[int], argmax_steps: Shape = (0, 0, 0)) -> list[Progressions]:
    """Returns the taps along D, H and W of a window that is reduced in passes."""
    axes = []
    for axis, stencil in enumerate(traversal.stencils):
        period = stencil.split // math.gcd(stencil.split, stencil.dilation)
        *firsts, following = (
            PartialWindow(0, layout.offset_of(axis, tap), tap * argmax_steps[axis])
            for tap in (*range(min(period, stencil.size)), period)
        )
        runs = [(first, ceil_div(stencil.size - phase, period)) for phase, first in enumerate(firsts)]
        axes.append(Progressions(runs, following.moved(firsts[0], -1)))
    return axes


@remembered(64)
def _entry_taps(traversal: Traversal) -> list[Integers]:
    """Returns, for each kind of band, the (D, H, W) taps at the top of its entries, in logical row-major order."""
    bands, order = bands_of(traversal), sorted(range(3), key=traversal.dims.__getitem__)
    grids = []
    for tops in bands.tops:
        taps = [tops if axis == bands.axis else counting(each.size) for axis, each in enumerate(traversal.stencils)]
        grid = np.meshgrid(*(taps[axis] for axis in order), indexing="ij")
        grids.append(np.stack([grid[order.index(axis)].ravel() for axis in range(3)]))
    return grids


def tap_numbers(traversal: Traversal, steps: Shape, whole_bands: bool = True) -> Integers:
    """Returns Σ tap * step over D, H and W for every tap, or each band's first, in the order that blocks meet them."""
    return offsets_of(_ordered_taps(traversal, whole_bands).T, steps)


@remembered(64)
def _ordered_taps(traversal: Traversal, whole_bands: bool) -> Integers:
    bands = bands_of(traversal)
    within = (counting(3) == bands.axis) * bands.step
    taps = np.concatenate(
        [
            (tops[:, :, None] + within[:, None, None] * counting(band.size if whole_bands else 1)).reshape(3, -1)
            for band, tops in zip(bands.kinds, _entry_taps(traversal), strict=True)
        ],
        axis=1,
    )
    last = integers([[stencil.size - 1] for stencil in traversal.stencils])
    return last - taps if traversal.backward else taps


def entry_steps(traversal: Traversal, bands: int) -> Shape:
    """Returns how an entry's number grows along D, H and W, for a kind of which H has so many `bands`."""
    (depth, _, columns), dims = traversal.stencils, traversal.dims
    counts, order = (depth.size, bands, columns.size), sorted(range(3), key=dims.__getitem__)
    return tuple([math.prod([counts[inner] for inner in order[order.index(axis) + 1 :]]) for axis in range(3)])


def entry_offsets(traversal: Traversal, layout: TileLayout[int], origin: int) -> list[Numbers]:
    """Returns, for each kind of band, where the top tap of each entry lies in scratch for a tile's first output."""
    pitches = origin, layout.slice_pitch, layout.row_pitch, layout.phase_pitch, layout.pixel_pitch
    return [table_of_offsets(places, pitches) for places in _entry_places(traversal)]


@remembered(64)
def _entry_places(traversal: Traversal) -> list[Integers]:
    """Returns each entry's multiples of the origin and of the pitches of slices, rows, stride phases and pixels."""
    upsampling, (depth, rows, columns) = bands_of(traversal).kinds[0].upsampling, traversal.stencils
    tables = []
    for slices, tops, pixels in _entry_taps(traversal):
        row = rows.place_of(tops) if upsampling == 1 else tops * rows.dilation // upsampling
        pixel, phase = np.divmod(columns.place_of(pixels), columns.split)
        tables.append(np.stack([np.ones_like(row), depth.place_of(slices), row, phase, pixel], axis=1))
    return tables
