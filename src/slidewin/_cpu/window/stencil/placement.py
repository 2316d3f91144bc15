"""Which of a problem's axes a tile takes as its D, H and W, and how the window moves along each."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from slidewin._core import Axis, Loop, Shape, maximum
from slidewin._core.window import Integers
from slidewin._cpu.loops.problem import Problem, Slide, unit_slide

_SHORT_SERIES = 512
"""One-dimensional rows that are shorter than this are stacked, so that a block has several to work on."""
_FAR_STRIDE = 64
_MOST_STRIDE_PHASES = 4096

TapIndices = TypeVar("TapIndices", int, Integers)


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
    """A staged row is split into so many stride phases, so that a tap's lanes are neighbours."""
    lead: int
    shift: int
    overhang: int
    """A window reaches at most this far past the source's end, whatever the source's length."""
    is_far_apart: bool
    """Whether the windows lie so far apart that, along W, a tile holds just one of them."""

    def place_of(self, taps: TapIndices) -> TapIndices:
        """Returns the position that these taps read for a tile's first output, from the start of what is staged."""
        return self.shift + taps * self.dilation


def stencil_of(axis: Axis, backward: bool, has_lanes: bool = False) -> Stencil:
    """Returns the stencil of a window's axis, or of its gradient's. `has_lanes` says that vectors run along it."""
    extent = axis.extent
    if backward:
        stride, upsampling, padding = 1, axis.stride, extent - 1 - axis.before
        overhang = maximum(extent - 1 - axis.after, axis.length + axis.before - axis.outputs * axis.stride)
    else:
        stride, upsampling, padding = axis.stride, 1, axis.before
        overhang = maximum(axis.after, axis.overhang)
    is_far_apart = stride > max(_FAR_STRIDE, min(2 * extent, _MOST_STRIDE_PHASES))
    split = stride if has_lanes and not is_far_apart else 1
    shift = -padding % (upsampling * split)
    lead = padding + shift
    return Stencil(axis.size, axis.dilation, extent, stride, upsampling, split, lead, shift, overhang, is_far_apart)


class Placement(NamedTuple):
    """A placement has a problem's axes in the roles that a tile gives them, with their sizes and strides."""

    outer: tuple[Loop, ...]
    """There are at least two outer loops. The last one counts planes."""
    slides: tuple[Slide, ...]
    """The slides are D, H and W."""
    lengths: Shape
    """The source has these lengths along them."""
    extents: Shape
    """The result has these extents along the dimensions that tiles cut: planes, D, H, W and the inner loop."""


def is_vertical(problem: Problem) -> bool:
    """Whether the window has several taps down a column, and only one along a row."""
    slides = problem.slides
    return len(slides) > 1 and slides[-1].axis.size == 1 < slides[-2].axis.size


def upright(problem: Problem, may_stack: bool) -> Placement:
    """Returns the placement in the order of memory. If it `may_stack` short 1-D rows, those make an H."""
    outer, (depth, rows, columns) = problem.outer, problem.three_slides()
    if may_stack and outer and len(problem.slides) == 1 and columns.axis.length < _SHORT_SERIES:
        outer, stack = outer[:-1], outer[-1]
        depth, rows = unit_slide(len(problem.dtypes)), Slide(Axis(stack.extent, stack.extent), stack.strides)
    return _placement(problem, outer, depth, rows, columns)


def sideways(problem: Problem) -> Placement:
    """Returns the placement with H and W swapped, in which a block's vectors are neighbouring pixels."""
    depth, rows, columns = problem.three_slides()
    return _placement(problem, problem.outer, depth, columns, rows)


def _placement(problem: Problem, outer: tuple[Loop, ...], depth: Slide, rows: Slide, columns: Slide) -> Placement:
    outer = (problem.unit_loop(),) * (2 - len(outer)) + outer
    read = depth.axis.length, rows.axis.length, columns.axis.length
    written = depth.axis.outputs, rows.axis.outputs, columns.axis.outputs
    if problem.backward:
        read, written = written, read
    return Placement(outer, (depth, rows, columns), read, (outer[-1].extent, *written, problem.inner.extent))
