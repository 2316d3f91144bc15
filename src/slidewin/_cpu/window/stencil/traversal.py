"""How a stencil runs through its problem: which way the lanes lie, and whether tiles are staged.

A `Traversal` knows no length and no stride, only `Facts` about them. So it serves every size with the same facts, and
so does all that is planned from it alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Axis, DType, Loop, ceil_div
from slidewin._cpu.jit import LINE, Scalar, Target
from slidewin._cpu.jit.access import Spacing, spacing_of
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.loops.problem import Problem, Slide, fitted_lanes, unit_slide
from slidewin._cpu.window.stencil.schedule import Band, Folded, Input, Output
from slidewin._cpu.window.stencil.tiling import Stencil

MOST_SHUFFLED_STRIDE = 8
_MOST_SHUFFLED_CHANNELS = 7
_MOST_BANDED_REREADS = 4
"""For a strided window of several bands. Staging would copy each element for a few uses."""
_MOST_SPLIT_REREADS = 3
"""Of vectors that straddle cache lines."""
_CACHE_WAY = 4096
_MOST_CROWDING = 8192
"""Rereads, times the power of two in the rows' pitch, times the vectors in a line: each fetches it anew."""
MOST_BAND = 8
MOST_BAND_UPSAMPLING = 4
_MOST_TAPS_IN_ONE_SUM = 512
_PASSES_FROM = 20
"""Loads per output from which a window is cheaper in passes."""
_TAPS_LEFT_BY_PASSES = 16
"""About the most, in each phase of a stride."""
_MOST_FOLDED_TAPS = 4
_ONE_TAP = Stencil.of(Axis(1, 1), backward=False)
_SHORT_SERIES = 512
_FEW_ROWS = 4
_FLAT_BELOW, _STRIDED_FLAT_BELOW = 0.7, 0.6
"""The share of lanes that a pixel's channels fill, below which a row is one run."""
_FAR_STRIDE = 64
_MOST_STRIDE_PHASES = 4096


class Requirements(NamedTuple):
    """What an operation asks of the engine."""

    compute: Scalar
    inputs: tuple[int, ...] = (0,)
    """The arrays that are read through the window."""
    outputs: tuple[int, ...] = (1,)
    """The arrays that blocks write or read in place."""
    weighted: bool = False
    """Every tap has a value of its own. Otherwise rows are reduced first and shared between outputs."""
    with_argmax: bool = False
    """The winning tap is tracked, so taps must be met in logical order."""
    overlap: bool = False
    """Meeting a tap twice does no harm."""
    sums_outputs: bool = False
    """Blocks add up what they read of the outputs, so none may meet a channel twice."""
    channel: int | None = None
    """The array whose strides count channels, where the weights depend on them."""
    repeat: int = 1
    """Output channels per source channel, along the inner loop."""
    rereads: float = 0
    """How often an element may be read and converted where it lies, before staging it is cheaper."""
    folds: bool = False
    """Staging may reduce some of the taps itself."""
    sizes_vary: bool = False
    streamed: tuple[int, ...] = ()
    """The outputs that are only written, and so may go past the caches."""


class Placement(NamedTuple):
    """A problem's axes in the roles that a traversal gives them, with their sizes and strides."""

    outer: tuple[Loop, ...]
    """At least two. The last one counts planes."""
    slides: tuple[Slide, ...]
    """D, H and W."""
    lengths: tuple[int, ...]
    """Of the source, along each of them."""
    extents: tuple[int, ...]
    """Of the dimensions that tiles cut: planes, D, H, W and the inner loop."""


class Facts(NamedTuple):
    """All that a traversal may know of a placement."""

    dtypes: tuple[DType, ...]
    backward: bool
    channels: int
    stencils: tuple[Stencil, ...]
    dims: tuple[int, ...]
    """The dimensions of the user's array that D, H and W are."""
    flat: bool
    """A row of pixels is one run of lanes. Otherwise each pixel has vectors of its own."""
    lanes: int
    wide: bool
    """There are so few rows that a block's vectors lie side by side."""
    single_column: bool
    """Windows lie so far apart that a tile holds one of them."""
    is_vertical: bool
    spacings: tuple[Spacing, ...]
    """Of neighbouring lanes, in each array."""
    dense_rows: bool
    """In every input, a row's pixels follow each other without gaps."""
    inputs_lie_alike: bool
    rows_are_aligned: bool
    """Each starts a whole number of vectors from the last."""
    rows_crowd_the_cache: bool
    """A block's reads would fall into so few of its sets that a line is evicted before all its vectors are read."""
    rows_hold_a_stride: bool


class Traversal:
    def __init__(self, target: Target, requirements: Requirements, facts: Facts) -> None:
        self.target, self.requirements, self.facts = target, requirements, facts
        self.channels, self.lanes = facts.channels, facts.lanes
        self.flat, self.wide, self.planar = facts.flat, facts.wide, facts.channels == 1
        self.itemsize = BITS[requirements.compute] // 8
        self.folded = self._folded_axes()
        (depth, rows, columns), (folds_depth, folds_rows) = facts.stencils, self.folded
        self.stencils = _ONE_TAP if folds_depth else depth, _ONE_TAP if folds_rows else rows, columns
        """As blocks see them. The source's are in the facts."""
        taps = math.prod(stencil.size for stencil in self.stencils)
        is_large = taps > _MOST_TAPS_IN_ONE_SUM or self._direct_loads() > _PASSES_FROM * (1 + requirements.with_argmax)
        self.uses_passes = is_large and not requirements.weighted
        self.listed_taps = min(taps, _TAPS_LEFT_BY_PASSES * self.stencils[2].split) if self.uses_passes else taps
        """What the size of its tables follows."""
        self.in_place = self._reads_in_place()
        self.steps_back = self.in_place and self.channels >= self.lanes and not requirements.sums_outputs
        self.outputs = tuple(
            Output(array, facts.dtypes[array], facts.spacings[array]) for array in requirements.outputs
        )
        self.input_bytes = sum(map(self.itemsize_of, requirements.inputs))
        self.output_bytes = sum(map(self.itemsize_of, requirements.outputs))

    def itemsize_of(self, array: int) -> int:
        return BITS[self.facts.dtypes[array]] // 8

    def _folded_axes(self) -> tuple[Folded | None, ...]:
        """Blocks would load each slice anew. Rows share their loads in registers, unless a stride leaves few to share.

        Vectors of channels gain only from slices that overlap, since they are otherwise read in place.
        """
        if not self.requirements.folds:
            return None, None
        depth, rows, _ = self.facts.stencils
        least_overlap = 2 if self.target.vector_bytes == LINE else 1
        depth_gains = self.flat or depth.size - depth.stride >= least_overlap
        rows_gain = self.flat and rows.size < 2 * rows.stride
        folded: list[Folded | None] = []
        taps = rereads = 1
        for stencil, gains in ((depth, depth_gains), (rows, rows_gain)):
            more_taps, more_rereads = taps * stencil.size, rereads * ceil_div(stencil.size, stencil.stride)
            is_plain = stencil.size > 1 and stencil.dilation == stencil.upsampling == 1
            meets_elements = max(stencil.lead, stencil.overhang) < stencil.size
            is_cheap = more_taps <= _MOST_FOLDED_TAPS and more_rereads <= max(1, self.requirements.rereads)
            if gains and is_plain and meets_elements and is_cheap:
                taps, rereads = more_taps, more_rereads
                folded.append(Folded(stencil.size, stencil.stride, max(stencil.lead, stencil.overhang) > 0))
            else:
                folded.append(None)
        return tuple(folded)

    def _reads_in_place(self) -> bool:
        rows, requirements, facts = self.stencils[1], self.requirements, self.facts
        if any(self.folded):
            return False
        if self.flat or self.uses_passes or requirements.repeat > 1 or not facts.inputs_lie_alike:
            return False
        narrowest = min(map(self.itemsize_of, requirements.inputs))
        if self.channels % self.lanes and narrowest < self.target.masked_load_from:
            return False
        is_one_band = self._band_keeps_order and rows.upsampling <= MOST_BAND_UPSAMPLING and facts.rows_hold_a_stride
        if (requirements.with_argmax or rows.upsampling > 1) and not is_one_band:
            return False
        if any(each.upsampling > 1 and each.dilation > 1 for each in self.stencils):
            return False
        rereads = _rereads(self.stencils)
        if facts.rows_crowd_the_cache or (rereads > _MOST_SPLIT_REREADS and not facts.rows_are_aligned):
            return False
        has_bands = requirements.weighted and rows.stride > 1 and rereads <= _MOST_BANDED_REREADS
        return rereads <= requirements.rereads and (rows.size <= self.most_band or has_bands)

    @property
    def _band_keeps_order(self) -> bool:
        """Whether meeting the vertical taps last leaves ties to the first tap in logical order."""
        depth, rows, columns = self.stencils
        is_swapped = columns.size > 1 and self.facts.dims[1] > self.facts.dims[2]
        return not (self.requirements.with_argmax and (depth.size > 1 or rows.dilation > 1 or is_swapped))

    @property
    def most_band(self) -> int:
        return MOST_BAND if self.target.registers > 16 else MOST_BAND - 1

    def whole_band(self) -> Band | None:
        """All vertical taps as one band, if that saves loads."""
        rows = self.stencils[1]
        if self.wide or not self._band_keeps_order:
            return None
        if rows.upsampling > 1:  # weighted taps may be cut into bands, of whole strides so that all have one phase
            if max(rows.upsampling, rows.dilation) > MOST_BAND_UPSAMPLING:
                return None
            if rows.size < MOST_BAND or self.requirements.weighted:
                size = rows.size if rows.size < MOST_BAND else self.most_band // rows.upsampling * rows.upsampling
                return Band(size, 1, rows.upsampling, rows.dilation, rows.shift)
            return None
        band = Band(min(rows.size, MOST_BAND), rows.stride, 1, rows.dilation)
        height = 8 if self.requirements.weighted else 4  # of a typical block
        return band._replace(size=rows.size) if len(band.uses(height)) < height * band.size else None

    def _direct_loads(self) -> float:
        depth, rows, columns = self.stencils
        band = self.whole_band()
        if band is None or band.size > MOST_BAND:
            return depth.size * rows.size * columns.size / rows.stride / columns.stride
        return (depth.size * columns.size * len(band.uses(8)) / 8 + band.size) / rows.stride / columns.stride

    @property
    def _shuffles(self) -> bool:
        columns = self.stencils[2]
        return (
            self.flat
            and 1 < columns.split * columns.upsampling <= MOST_SHUFFLED_STRIDE
            and self.channels <= _MOST_SHUFFLED_CHANNELS
            and self.requirements.repeat == 1
        )

    @property
    def row_multiple(self) -> int:
        """Elements that staging writes at a time."""
        return self.lanes * (
            self.channels * self.stencils[2].upsampling if self._shuffles else self.requirements.repeat
        )

    def inputs(self, whole_pixels: bool) -> tuple[Input, ...]:
        columns, channels, facts = self.stencils[2], self.channels, self.facts
        packed = self.flat or (whole_pixels and channels % self.lanes == 0)
        dense = packed and facts.dense_rows and (self._shuffles or columns.split * columns.upsampling == 1)
        lanes = self.lanes
        if not dense:
            lanes = 1 if self.planar else fitted_lanes(self.lanes * self.itemsize, self.itemsize, channels)
        group = channels if dense and self._shuffles else 1
        return tuple(
            Input(array, facts.dtypes[array], facts.spacings[array], lanes, dense, group, self.requirements.repeat)
            for array in self.requirements.inputs
        )


def _rereads(stencils: Sequence[Stencil]) -> int:
    """How many blocks read an element, since only a block's own rows share their loads."""
    depth, _, columns = stencils
    return math.prod([ceil_div(each.size, each.stride * each.upsampling) for each in (depth, columns)])


_traversal = lru_cache(maxsize=512)(Traversal)


def traverse(target: Target, problem: Problem, requirements: Requirements) -> tuple[Traversal, Placement]:
    flat = problem.planar or _has_few_channels(target, problem, requirements)
    slides = problem.slides
    is_vertical = len(slides) > 1 and slides[-1].axis.size == 1 < slides[-2].axis.size

    def placed(along_pixels: bool) -> tuple[Traversal, Placement]:
        placement = _place(problem, requirements, along_pixels)
        facts = _facts(target, problem, requirements, placement, flat, is_vertical)
        return _traversal(target, requirements, facts), placement

    if not (flat or is_vertical):
        traversal, placement = placed(along_pixels=True)
        if traversal.in_place or len(slides) <= 1:
            return traversal, placement
    return placed(along_pixels=False)


def _is_dense(problem: Problem, columns: Slide, arrays: tuple[int, ...], repeat: int = 1) -> bool:
    channels, strides = problem.inner
    return channels == 1 or all([columns.strides[array] * repeat == channels * strides[array] for array in arrays])


def _has_few_channels(target: Target, problem: Problem, requirements: Requirements) -> bool:
    """Whether pixels would leave so many lanes idle that a row is better treated as one run."""
    channels, lanes = problem.inner.extent, max(2, 8 * target.vector_bytes // BITS[requirements.compute])
    if channels >= 4 * lanes or not problem.slides or not _is_dense(problem, problem.slides[-1], requirements.outputs):
        return False
    busy = channels / (ceil_div(channels, lanes) * lanes)
    return busy < (_FLAT_BELOW if problem.slides[-1].axis.stride == 1 else _STRIDED_FLAT_BELOW)


def _place(problem: Problem, requirements: Requirements, along_pixels: bool) -> Placement:
    """`along_pixels` makes a block's rows neighbouring pixels. Short 1-D rows are stacked to make an H."""
    outer, (depth, rows, columns) = problem.outer, problem.three_slides()
    if along_pixels:
        rows, columns = columns, rows
    elif outer and len(problem.slides) == 1 and requirements.channel is None and columns.axis.length < _SHORT_SERIES:
        outer, stack = outer[:-1], outer[-1]
        depth, rows = unit_slide(len(problem.dtypes)), Slide(Axis(stack.extent, stack.extent), stack.strides)
    outer = (problem.unit_loop(),) * (2 - len(outer)) + outer
    read = depth.axis.length, rows.axis.length, columns.axis.length
    written = depth.axis.outputs, rows.axis.outputs, columns.axis.outputs
    if problem.backward:
        read, written = written, read
    return Placement(outer, (depth, rows, columns), read, (outer[-1].extent, *written, problem.inner.extent))


def _facts(
    target: Target, problem: Problem, requirements: Requirements, placement: Placement, flat: bool, is_vertical: bool
) -> Facts:
    depth, rows, columns = placement.slides
    height, width, channels = placement.extents[2:]
    backward, inputs = problem.backward, requirements.inputs
    stride = 1 if backward else columns.axis.stride
    single_column = stride > _FAR_STRIDE and stride > min(2 * columns.axis.extent, _MOST_STRIDE_PHASES)
    split = stride if flat and not single_column else 1
    stencils = (
        Stencil.of(depth.axis, backward),
        Stencil.of(rows.axis, backward),
        Stencil.of(columns.axis, backward, split),
    )

    run = width * channels if flat else channels
    lanes = fitted_lanes(target.vector_bytes, BITS[requirements.compute] // 8, run)
    same_weights = requirements.channel is None or lanes % channels == 0
    wide = flat and same_weights and height < min(_FEW_ROWS, run // lanes) and stencils[1].upsampling == 1

    itemsizes = [ITEMSIZE[dtype] for dtype in problem.dtypes]
    spacings = list(map(spacing_of, columns.strides if channels == 1 else problem.inner.strides, itemsizes))
    if channels == 1:  # a row of one element has any spacing that we like
        if placement.lengths[2] == 1:
            for array in inputs:
                spacings[array] = "unit"
        if width == 1:
            for array in requirements.outputs:
                spacings[array] = "unit"
    can_crowd = not flat and stencils[1].upsampling == 1 and target.vector_bytes < LINE
    crowding = _rereads(stencils) * math.gcd(rows.strides[inputs[0]], _CACHE_WAY) * LINE // target.vector_bytes
    return Facts(
        dtypes=problem.dtypes,
        backward=backward,
        channels=channels,
        stencils=stencils,
        dims=(depth.dim, rows.dim, columns.dim),
        flat=flat,
        lanes=lanes,
        wide=wide,
        single_column=single_column,
        is_vertical=is_vertical,
        spacings=tuple(spacings),
        dense_rows=_is_dense(problem, columns, inputs, requirements.repeat),
        inputs_lie_alike=not flat and _lie_alike(placement, inputs, spacings, itemsizes),
        rows_are_aligned=not flat and rows.strides[inputs[0]] % (lanes * itemsizes[inputs[0]]) == 0,
        rows_crowd_the_cache=can_crowd and crowding > _MOST_CROWDING,
        rows_hold_a_stride=stencils[1].upsampling <= height,
    )


def _lie_alike(placement: Placement, inputs: tuple[int, ...], spacings: list[Spacing], itemsizes: list[int]) -> bool:
    """With their channels side by side, and with the same strides in elements."""
    first, *others = inputs
    axes: list[Loop | Slide] = [*placement.outer, *placement.slides]
    return all([spacings[array] == "unit" for array in inputs]) and all(
        [
            axis.strides[other] * itemsizes[first] == axis.strides[first] * itemsizes[other]
            for other in others
            for axis in axes
        ]
    )
