"""Which of the four traversals runs a problem.

    staged_strips       lanes run along rows, and `_has_few_rows`
    staged_rows         lanes run along rows otherwise: the problem is channels-first, or `_has_few_channels`
    channels_in_place   lanes are channels, and `_window_suits_in_place` and `_arrays_suit_in_place`
    staged_channels     lanes are channels otherwise

Only the conditions here see a problem's lengths and strides.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from slidewin._core import ITEMSIZE, Loop, ceil_div, gcd, pinned, round_up
from slidewin._cpu.jit import LINE, Target
from slidewin._cpu.jit.access import spacing_of
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.loops.problem import Problem, Slide, fitted_lanes
from slidewin._cpu.window.stencil.placement import Placement, is_vertical, sideways, stencil_of, upright
from slidewin._cpu.window.stencil.schedule import FLAT_KINDS, TraversalKind
from slidewin._cpu.window.stencil.traversal import MOST_BAND_UPSAMPLING, Requirements, Traversal

_LEAST_BUSY_LANES, _LEAST_BUSY_LANES_IF_STRIDED = 0.7, 0.6
"""If a pixel's channels fill a smaller share of their vectors' lanes, a row is treated as one run."""
_FEW_ROWS = 4
_MOST_BANDED_REREADS = 4
"""A strided window of several bands is read in place up to this. Staging would copy each element for a few uses."""
_MOST_UNALIGNED_REREADS = 3
"""Vectors that straddle cache lines are read in place at most so many times."""
_CACHE_WAY = 4096
"""Addresses that lie so many bytes apart fall into the same set of the first-level cache."""
_MOST_CROWDING = 8192
"""This limits the rereads, times the power of two in the rows' pitch, times the vectors in a line."""


def traverse(target: Target, problem: Problem, requirements: Requirements) -> tuple[Traversal, Placement]:
    """Returns a problem's traversal, and the placement of its axes that goes with that."""
    may_stack = requirements.channel is None
    if problem.planar or _has_few_channels(target, problem, requirements):
        placement = upright(problem, may_stack)
        return _along_rows(target, problem, requirements, placement), placement
    if not is_vertical(problem):  # in place, a block of neighbouring pixels reads memory in its own order
        placement = sideways(problem)
        traversal = _along_channels(target, problem, requirements, placement)
        if traversal.in_place or len(problem.slides) <= 1:
            return traversal, placement
    placement = upright(problem, may_stack)
    return _along_channels(target, problem, requirements, placement), placement


def _along_rows(target: Target, problem: Problem, requirements: Requirements, placement: Placement) -> Traversal:
    rows = _describe("staged_rows", target, problem, requirements, placement)
    return _as_kind(rows, "staged_strips") if _has_few_rows(rows, placement) else rows


def _along_channels(target: Target, problem: Problem, requirements: Requirements, placement: Placement) -> Traversal:
    staged = _describe("staged_channels", target, problem, requirements, placement)
    if _window_suits_in_place(staged) and _arrays_suit_in_place(staged, placement):
        return _as_kind(staged, "channels_in_place")
    return staged


def _has_few_channels(target: Target, problem: Problem, requirements: Requirements) -> bool:
    """Whether pixels would leave so many lanes idle that a row is better treated as one run."""
    channels, lanes = problem.inner.extent, max(2, 8 * target.vector_bytes // BITS[requirements.compute])
    if channels >= 4 * lanes or not problem.slides or not _is_dense(problem, problem.slides[-1], requirements.outputs):
        return False
    least_busy = _LEAST_BUSY_LANES if problem.slides[-1].axis.stride == 1 else _LEAST_BUSY_LANES_IF_STRIDED
    return channels / round_up(channels, lanes) < least_busy


def _has_few_rows(rows: Traversal, placement: Placement) -> bool:
    """Whether a block is better laid along one row. All its vectors must then have the same weights."""
    height, width, channels = placement.extents[2:]
    if height >= _FEW_ROWS or height >= width * channels // rows.lanes or rows.source_stencils[1].upsampling > 1:
        return False
    return rows.requirements.channel is None or rows.lanes % channels == 0


@lru_cache(maxsize=512)
def _window_suits_in_place(staged: Traversal) -> bool:
    """Whether blocks can read the input where it lies, and staging has nothing to offer that is worth its copy."""
    rows, requirements = staged.stencils[1], staged.requirements
    if any(staged.folded) or staged.uses_passes or requirements.repeat > 1:  # only staging does these
        return False
    for array in requirements.inputs:
        lacks_masked_load = staged.itemsizes[array] < staged.target.masked_load_from
        if staged.spacings[array] != "unit" or (lacks_masked_load and staged.channels % staged.lanes):
            return False
    if not staged.band_keeps_order or rows.upsampling > MOST_BAND_UPSAMPLING:
        return False
    if any([stencil.upsampling > 1 and stencil.dilation > 1 for stencil in staged.stencils]):
        return False
    rereads = _rereads(staged)
    may_have_bands = requirements.weighted and rows.stride > 1 and rereads <= _MOST_BANDED_REREADS
    return rereads <= requirements.rereads and (rows.size <= staged.most_band or may_have_bands)


def _arrays_suit_in_place(staged: Traversal, placement: Placement) -> bool:
    """Whether one cursor serves all inputs, and the cache can take a block's reads of them."""
    first, *others = staged.requirements.inputs
    itemsizes, upsampling, vector_bytes = staged.itemsizes, staged.stencils[1].upsampling, staged.target.vector_bytes
    axes: list[Loop | Slide] = [*placement.outer, *placement.slides]
    for other in others:
        if any([axis.strides[other] * itemsizes[first] != axis.strides[first] * itemsizes[other] for axis in axes]):
            return False
    if upsampling > placement.extents[2]:  # a block covers whole strides
        return False
    rereads, pitch = _rereads(staged), placement.slides[1].strides[first]
    if rereads > _MOST_UNALIGNED_REREADS and pitch % (staged.lanes * itemsizes[first]):
        return False
    # Rows that lie a large power of two apart crowd a few sets, and a line is evicted before all its vectors are read.
    can_crowd = upsampling == 1 and vector_bytes < LINE
    return not can_crowd or rereads * gcd(pitch, _CACHE_WAY) * LINE // vector_bytes <= _MOST_CROWDING


def _rereads(traversal: Traversal) -> int:
    """Returns how many blocks read an element. Only a block's own rows share their loads."""
    depth, _, columns = traversal.stencils
    return math.prod([ceil_div(each.size, each.stride * each.upsampling) for each in (depth, columns)])


def _is_dense(problem: Problem, columns: Slide, arrays: tuple[int, ...], repeat: int = 1) -> bool:
    """Whether a row's pixels follow each other without gaps in each of these arrays."""
    channels, strides = problem.inner
    return channels == 1 or all([columns.strides[array] * repeat == channels * strides[array] for array in arrays])


def _describe(
    kind: TraversalKind, target: Target, problem: Problem, requirements: Requirements, placement: Placement
) -> Traversal:
    """Returns the traversal of this kind for the class of sizes that the placement belongs to."""
    depth, rows, columns = placement.slides
    width, channels = placement.extents[3:]
    backward, flat = problem.backward, kind in FLAT_KINDS
    run = width * channels if flat else channels
    lanes = fitted_lanes(target.vector_bytes, BITS[requirements.compute] // 8, run)
    stencils = (
        stencil_of(depth.axis, backward),
        stencil_of(rows.axis, backward),
        stencil_of(columns.axis, backward, flat),
    )
    dims = depth.dim, rows.dim, columns.dim

    itemsizes = [ITEMSIZE[dtype] for dtype in problem.dtypes]
    spacings = list(map(spacing_of, columns.strides if channels == 1 else problem.inner.strides, itemsizes))
    for arrays, length in (requirements.inputs, placement.lengths[2]), (requirements.outputs, width):
        if channels == length == 1:  # a row of one element has any spacing that we like
            for array in arrays:
                spacings[array] = "unit"
    is_dense = _is_dense(problem, columns, requirements.inputs, requirements.repeat)
    sizes = pinned((requirements, problem.dtypes, backward, channels, lanes, stencils))
    return _traversal(kind, target, *sizes, dims, tuple(spacings), is_dense)


_traversal = lru_cache(maxsize=512)(Traversal)


@lru_cache(maxsize=512)
def _as_kind(traversal: Traversal, kind: TraversalKind) -> Traversal:
    return replace(traversal, kind=kind)
