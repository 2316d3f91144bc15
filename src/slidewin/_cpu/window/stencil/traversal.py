"""A traversal is the way in which a stencil runs through its problem.

It is of one of four kinds, which `schedule.TraversalKind` pictures and `choice` chooses among. A staged pool may also
take either or both of two shortcuts: `folding` reduces a few taps while it stages, and `passes` reduce a large window.

A traversal knows no length and no stride. So it serves a whole class of sizes, as does all that is planned from it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Axis, DType, Shape
from slidewin._cpu.jit import Scalar, Target
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.window.stencil.folding import choose_folds
from slidewin._cpu.window.stencil.placement import Stencil, stencil_of
from slidewin._cpu.window.stencil.schedule import FLAT_KINDS, Band, Folded, StencilOutput, Tail, TraversalKind

MOST_SHUFFLED_STRIDE = 8
"""Up to this stride, staging splits a row into its phases by shuffling whole vectors."""
MOST_BAND = 8
"""A band has at most so many taps, since each takes a register."""
MOST_BAND_UPSAMPLING = 4
"""A band holds a stride that is run backwards only up to this one, since a block's height is a multiple of it."""
_MOST_TAPS_IN_ONE_SUM = 512
"""A larger window is reduced in passes even if that saves no loads, so that its sum is blocked."""
_MOST_DIRECT_LOADS = 20
"""With more loads for each output, or twice as many with an argmax, a window is cheaper in passes."""
_TAPS_LEFT_BY_PASSES = 16
"""Passes leave about so many taps at most to the blocks, in each phase of a stride."""
_ONE_TAP = stencil_of(Axis(1, 1), backward=False)


class Requirements(NamedTuple):
    """An operation asks this of the engine."""

    compute: Scalar
    inputs: tuple[int, ...] = (0,)
    """These arrays are read through the window."""
    outputs: tuple[int, ...] = (1,)
    """These arrays have the result's shape, and blocks write or read them where they lie."""
    weighted: bool = False
    """Whether every tap has a value of its own. Otherwise rows are reduced first and shared between outputs."""
    with_argmax: bool = False
    """Whether the winning tap is tracked, so that taps must be met in logical order."""
    overlap: bool = False
    """Whether meeting a tap twice does no harm."""
    sums_channels: bool = False
    """Whether the kernel also sums each channel over each tile."""
    sums_outputs: bool = False
    """Whether blocks add up what they read of the outputs, so that none may meet a channel twice."""
    channel: int | None = None
    """If weights depend on the channel, this array's strides count channels."""
    repeat: int = 1
    """Each source channel gives so many output channels along the inner loop."""
    rereads: float = 0
    """An element may be read and converted so many times where it lies, before staging it is cheaper."""
    folds: bool = False
    """Whether staging may reduce some of the taps itself."""
    sizes_vary: bool = False
    """Whether other sizes will follow, which should share the kernel."""
    streamed: tuple[int, ...] = ()
    """These outputs are only written, and so may go past the caches."""


@dataclass(eq=False)
class Traversal:
    """Its fields are all that it knows of a problem. `choice` makes one for each set of them, which is a cache key."""

    kind: TraversalKind
    target: Target
    requirements: Requirements
    dtypes: tuple[DType, ...]
    backward: bool
    channels: int
    """The inner loop has this extent, which is 1 for channels-first."""
    lanes: int
    source_stencils: tuple[Stencil, ...]
    """The window moves so along D, H and W. Blocks see `stencils`, in which a folded axis has one tap."""
    dims: Shape
    """D, H and W are these dimensions of the user's array."""
    spacings: tuple[Spacing, ...]
    """Neighbouring lanes lie so far apart in each array."""
    has_dense_rows: bool
    """Whether a row's pixels follow each other without gaps in every input."""

    def __post_init__(self) -> None:
        requirements = self.requirements
        self.in_place = self.kind == "channels_in_place"
        self.has_long_runs = self.in_place and not requirements.sums_outputs
        """Whether tiles follow memory along whole rows. Those whose outputs are added up in float32 must stay small."""
        self.flat = self.kind in FLAT_KINDS
        self.wide = self.kind == "staged_strips"
        self.planar = self.channels == 1
        self.most_band = MOST_BAND if self.target.registers > 16 else MOST_BAND - 1

        depth, rows, columns = self.source_stencils
        self.folded: tuple[Folded | None, ...] = (None, None)
        if requirements.folds:
            self.folded = choose_folds(self.target, depth, rows, self.flat, requirements.rereads)
        self.stencils = _ONE_TAP if self.folded[0] else depth, _ONE_TAP if self.folded[1] else rows, columns

        taps = math.prod([stencil.size for stencil in self.stencils])
        self.uses_passes = not requirements.weighted and self._is_cheaper_in_passes(taps)
        self.listed_taps = min(taps, _TAPS_LEFT_BY_PASSES * columns.split) if self.uses_passes else taps
        """The size of its tables follows this number."""

        self.itemsize = BITS[requirements.compute] // 8
        self.itemsizes = [ITEMSIZE[dtype] for dtype in self.dtypes]
        self.input_bytes = sum([self.itemsizes[array] for array in requirements.inputs])
        self.output_bytes = sum([self.itemsizes[array] for array in requirements.outputs])
        self.outputs = tuple([StencilOutput(at, self.dtypes[at], self.spacings[at]) for at in requirements.outputs])

    @property
    def tail(self) -> Tail:
        if not self.in_place or self.channels < self.lanes:
            return "masked"
        if not self.requirements.sums_outputs:
            return "steps_back"
        return "masked" if self.channels % self.lanes else "whole"

    @property
    def band_keeps_order(self) -> bool:
        """Whether meeting the vertical taps last leaves an argmax's ties to the first tap in logical order."""
        depth, rows, columns = self.stencils
        is_swapped = columns.size > 1 and self.dims[1] > self.dims[2]
        return not (self.requirements.with_argmax and (depth.size > 1 or rows.dilation > 1 or is_swapped))

    def whole_band(self) -> Band | None:
        """Returns all vertical taps as one band, if that saves loads."""
        rows = self.stencils[1]
        if self.wide or not self.band_keeps_order:
            return None
        if rows.upsampling == 1:
            band = Band(min(rows.size, MOST_BAND), rows.stride, 1, rows.dilation)
            height = 8 if self.requirements.weighted else 4  # of a typical block
            return band._replace(size=rows.size) if len(band.uses(height)) < height * band.size else None
        if max(rows.upsampling, rows.dilation) > MOST_BAND_UPSAMPLING:
            return None
        band = Band(rows.size, 1, rows.upsampling, rows.dilation, rows.shift)
        if rows.size < MOST_BAND:
            return band
        # Weighted taps may be cut into bands, of whole strides so that all have one phase.
        whole_strides = self.most_band // rows.upsampling * rows.upsampling
        return band._replace(size=whole_strides) if self.requirements.weighted else None

    def _is_cheaper_in_passes(self, taps: int) -> bool:
        if taps > _MOST_TAPS_IN_ONE_SUM:
            return True
        depth, rows, columns = self.stencils
        band = self.whole_band()
        loads: float = taps
        if band is not None and band.size <= MOST_BAND:
            loads = depth.size * columns.size * len(band.uses(8)) / 8 + band.size  # in a block of 8 rows
        return loads / rows.stride / columns.stride > _MOST_DIRECT_LOADS * (1 + self.requirements.with_argmax)
