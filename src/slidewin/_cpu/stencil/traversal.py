"""How a stencil runs through its problem: which way the lanes lie, and whether tiles are staged."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from slidewin._core.window import Axis, ceil_div
from slidewin._cpu.jit.access import Spacing, spacing_of
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.loops.problem import Loop, Problem, Slide, fitted_lanes, unit_slide
from slidewin._cpu.stencil.schedule import Band, Input, Output
from slidewin._cpu.stencil.tiling import Stencil

MOST_SHUFFLED_STRIDE = 8
_MOST_SHUFFLED_CHANNELS = 7
_MOST_SPLIT_REREADS = 3
"""Of vectors that straddle cache lines."""
MOST_BAND = 8
_MOST_BAND_UPSAMPLING = 4
_MOST_TAPS_IN_ONE_SUM = 512
_PASSES_FROM = 20
"""Loads per output from which a window is cheaper in passes."""


@dataclass(frozen=True)
class Requirements:
    """What an operation asks of the engine."""

    compute: str
    inputs: tuple[int, ...] = (0,)
    """The arrays that are staged."""
    outputs: tuple[int, ...] = (1,)
    """The arrays that blocks write or read in place."""
    weighted: bool = False
    """Every tap has a value of its own. Otherwise rows are reduced first and shared between outputs."""
    with_argmax: bool = False
    """The winning tap is tracked, so taps must be met in logical order."""
    overlap: bool = False
    """Meeting a tap twice does no harm."""
    channel: int | None = None
    """The array whose strides count channels, where the weights depend on them."""
    repeat: int = 1
    """Output channels per source channel, along the inner loop."""
    rereads: float = 0
    """How often an element may be read and converted where it lies, before staging it is cheaper."""


class Traversal:
    def __init__(self, target: Target, problem: Problem, requirements: Requirements) -> None:
        self.target, self.problem, self.requirements = target, problem, requirements
        self.itemsize = BITS[requirements.compute] // 8
        self.outer = [problem.unit_loop()] * (2 - len(problem.outer)) + list(problem.outer)
        self.flat = problem.planar or self._has_few_channels()
        sizes = [slide.axis.size for slide in problem.slides]
        self.is_vertical = len(sizes) > 1 and sizes[-1] == 1 < sizes[-2]
        self._lay_out(self._place_slides(along_pixels=not self.flat and not self.is_vertical))
        if not (self.flat or self.in_place) and len(problem.slides) > 1:
            self._lay_out(self._place_slides(along_pixels=False))

    def _lay_out(self, slides: list[Slide]) -> None:
        target, problem, requirements, self.slides = self.target, self.problem, self.requirements, slides
        self.stencils = [Stencil.of(slide.axis, problem.backward) for slide in self.slides]
        columns, channels = self.stencils[2], problem.inner.extent
        self.single_column = columns.stride > max(64, min(2 * columns.extent, 4096))
        if self.flat and not self.single_column:
            self.stencils[2] = replace(columns, split=columns.stride)
        run = columns.outputs * channels if self.flat else channels
        self.lanes = fitted_lanes(target.vector_bytes, self.itemsize, run)
        same_weights = requirements.channel is None or self.lanes % channels == 0
        self.wide = (
            self.flat
            and same_weights
            and self.stencils[1].outputs < min(4, run // self.lanes)
            and self.stencils[1].upsampling == 1
        )
        is_long = math.prod(stencil.size for stencil in self.stencils) > _MOST_TAPS_IN_ONE_SUM
        is_large = is_long or self._direct_loads() > _PASSES_FROM * (1 + requirements.with_argmax)
        self.uses_passes = is_large and not requirements.weighted
        self.in_place = self._reads_in_place()

    @property
    def extents(self) -> list[int]:
        """Of the dimensions that tiles cut: planes, D, H, W and the inner loop."""
        return [self.outer[-1].extent, *(stencil.outputs for stencil in self.stencils), self.problem.inner.extent]

    def itemsize_of(self, array: int) -> int:
        return BITS[self.problem.dtypes[array]] // 8

    def _is_dense(self, array: int, columns: Slide, repeat: int = 1) -> bool:
        inner = self.problem.inner
        return self.problem.planar or columns.strides[array] * repeat == inner.extent * inner.strides[array]

    def _has_few_channels(self) -> bool:
        """Whether pixels would leave so many lanes idle that a row is better treated as one run."""
        problem = self.problem
        channels, lanes = problem.inner.extent, max(2, self.target.vector_bytes // self.itemsize)
        if not problem.slides or not all(
            self._is_dense(array, problem.slides[-1]) for array in self.requirements.outputs
        ):
            return False
        busy = channels / (ceil_div(channels, lanes) * lanes)
        return busy < (0.7 if problem.slides[-1].axis.stride == 1 else 0.6) and channels < 4 * lanes

    def _place_slides(self, along_pixels: bool) -> list[Slide]:
        """`along_pixels` makes a block's rows neighbouring pixels. Short 1-D rows are stacked to make an H."""
        problem, unit = self.problem, unit_slide(len(self.problem.dtypes))
        if along_pixels:
            depth, rows, columns = problem.three_slides()
            return [depth, columns, rows]
        if len(problem.slides) == 1 and self.requirements.channel is None and problem.slides[0].axis.length < 512:
            stack = self.outer.pop()
            self.outer.insert(0, problem.unit_loop())
            return [unit, Slide(Axis(stack.extent, stack.extent), stack.strides), problem.slides[0]]
        return list(problem.three_slides())

    def _reads_in_place(self) -> bool:
        depth, rows, columns = self.stencils
        requirements, operand = self.requirements, self.requirements.inputs[0]
        if self.flat or self.uses_passes or requirements.repeat > 1 or not self._inputs_lie_alike():
            return False
        narrowest = min(map(self.itemsize_of, requirements.inputs))
        if self.problem.inner.extent % self.lanes and narrowest < self.target.masked_load_from:
            return False
        if (requirements.with_argmax or rows.upsampling > 1) and not (
            self._band_keeps_order and rows.upsampling <= min(_MOST_BAND_UPSAMPLING, rows.outputs)
        ):
            return False
        if any(each.upsampling > 1 and each.dilation > 1 for each in self.stencils):
            return False
        rereads = math.prod(ceil_div(stencil.size, stencil.stride) for stencil in (depth, columns))
        if rereads > _MOST_SPLIT_REREADS and self.slides[1].strides[operand] % (self.lanes * self.itemsize_of(operand)):
            return False
        return rereads <= requirements.rereads and rows.size <= self.most_band

    def _inputs_lie_alike(self) -> bool:
        """With their channels side by side, and with the same strides in elements."""
        first, *others = self.requirements.inputs
        axes: list[Loop | Slide] = [*self.outer, *self.slides]
        return all(self.spacing(operand) == "unit" for operand in self.requirements.inputs) and all(
            axis.strides[operand] * self.itemsize_of(first) == axis.strides[first] * self.itemsize_of(operand)
            for operand in others
            for axis in axes
        )

    @property
    def _band_keeps_order(self) -> bool:
        """Whether meeting the vertical taps last leaves ties to the first tap in logical order."""
        depth, rows, columns = self.stencils
        is_swapped = columns.size > 1 and self.slides[1].dim > self.slides[2].dim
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
            if rows.upsampling > _MOST_BAND_UPSAMPLING or rows.dilation > _MOST_BAND_UPSAMPLING:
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
            and self.problem.inner.extent <= _MOST_SHUFFLED_CHANNELS
            and self.requirements.repeat == 1
        )

    @property
    def row_multiple(self) -> int:
        return self.lanes * (
            self.problem.inner.extent * self.stencils[2].upsampling if self._shuffles else self.requirements.repeat
        )

    def spacing(self, array: int) -> Spacing:
        lane = self.slides[2] if self.problem.planar else self.problem.inner
        columns = self.stencils[2]
        if self.problem.planar and (columns.length if array in self.requirements.inputs else columns.outputs) == 1:
            return "unit"
        return spacing_of(lane.strides[array], self.itemsize_of(array))

    def inputs(self, whole_pixels: bool) -> tuple[Input, ...]:
        columns, channels, repeat = self.stencils[2], self.problem.inner.extent, self.requirements.repeat
        packed = self.flat or (whole_pixels and channels % self.lanes == 0)
        inputs = []
        for array in self.requirements.inputs:
            dense = (
                packed
                and self._is_dense(array, self.slides[2], repeat)
                and (self._shuffles or columns.split * columns.upsampling == 1)
            )
            lanes = (
                self.lanes
                if dense
                else 1
                if channels == 1
                else fitted_lanes(self.lanes * self.itemsize, self.itemsize, channels)
            )
            group = channels if dense and self._shuffles else 1
            inputs.append(Input(array, self.problem.dtypes[array], self.spacing(array), lanes, dense, group, repeat))
        return tuple(inputs)

    def outputs(self) -> tuple[Output, ...]:
        return tuple(
            Output(array, self.problem.dtypes[array], self.spacing(array)) for array in self.requirements.outputs
        )
