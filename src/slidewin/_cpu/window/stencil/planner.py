"""From a problem to a stencil kernel's schedule and arguments.

This runs for every new shape, so it only counts tiles. The choices and tables that it draws on serve many sizes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable

from slidewin._core import Loop, Shape, Window, ceil_div
from slidewin._core.window import Integers
from slidewin._cpu.jit import KernelPlan, Target
from slidewin._cpu.jit.access import PREFETCH_FROM
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, Dim, Grid
from slidewin._cpu.loops.problem import Problem, Slide
from slidewin._cpu.window.stencil import prefetch
from slidewin._cpu.window.stencil.blocking import Effort, choose_blocking
from slidewin._cpu.window.stencil.schedule import FoldedSource, Reach, StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.scratch import scratch_for
from slidewin._cpu.window.stencil.tile_search import choose_tile
from slidewin._cpu.window.stencil.traversal import Requirements, Traversal, traverse
from slidewin._cpu.window.stencil.write_back import WriteBackPlan, plan_write_back

_BYTES_PER_CYCLE = 12
_STREAMED_FROM = 20 << 20
"""Bytes of a result. One that goes past the caches is copied once more, so it must be well beyond them."""
_MOST_STREAMED_CYCLES = 0.25
"""Of computing for each byte that is read or written, above which memory does not set the pace."""
_MOST_PREFETCHED = 256 << 10
_MOST_COMMON_TAPS = 49
"""Larger windows are rare enough to have kernels of their own."""
_TAILORED_FROM = 1 << 25
"""Outputs times taps. Less takes a fraction of a millisecond, which a kernel of its own could hardly shorten."""
_SEARCHED_FROM = 1 << 22
"""Outputs, from which a search for these very sizes takes a small part of the first call."""


class StencilPlan:
    """Tiles for a problem, which may be one of so many `pieces` of a call. Kernels build their tables from it."""

    def __init__(
        self,
        target: Target,
        problem: Problem,
        requirements: Requirements,
        pieces: int = 1,
        in_plane_groups: bool = False,
    ) -> None:
        self.target, self.problem, self.requirements = target, problem, requirements
        self.traversal, self.placement = traversal, placement = traverse(target, problem, requirements)
        outer, extents = placement.outer[:-1], placement.extents
        outer_steps = math.prod([loop.extent for loop in outer])
        outputs = outer_steps * math.prod(extents)

        self._effort = _effort(traversal, pieces * outputs, in_plane_groups)
        vectors = ceil_div(extents[COLUMNS] * extents[INNER], traversal.lanes) if traversal.wide else extents[2]
        self.blocking = choose_blocking(traversal, vectors, self._effort)
        tile, cycles = choose_tile(self.blocking, placement, exact=outputs >= _SEARCHED_FROM)
        numbers_passes = traversal.uses_passes and requirements.with_argmax
        self.scratch = scratch_for(self.blocking, tile, self.argmax_steps if numbers_passes else (0, 0, 0))

        # By dimension of the grid
        self.extents = [loop.extent for loop in outer] + list(extents)
        self.sizes = [1] * len(outer) + list(tile)
        self.counts = list(map(ceil_div, self.extents, self.sizes))
        axes: tuple[Loop | Slide, ...] = *placement.outer, *placement.slides, problem.inner
        self.strides = [axis.strides for axis in axes]
        channel = requirements.channel
        self.channel_dims = [] if channel is None else [dim for dim, each in enumerate(self.strides) if each[channel]]
        """The dimensions along which the weights change."""

        read = outer_steps * extents[0] * math.prod(placement.lengths) * extents[INNER]
        traffic = read * traversal.input_bytes + outputs * traversal.output_bytes
        self.busy_cycles = cycles * outer_steps
        self.cycles = self.busy_cycles + traffic / _BYTES_PER_CYCLE
        self._stays_in_cache = traffic * (1 if in_plane_groups else pieces) < PREFETCH_FROM
        self._prefetches_staging = any(traversal.folded) and not self._stays_in_cache
        self.scratch_bytes = self.scratch.nbytes
        """Of staging and of write-backs. What a kernel needs for itself comes after."""
        self._write_backs: dict[int, WriteBackPlan] = {}
        is_memory_bound = self.busy_cycles < traffic * _MOST_STREAMED_CYCLES
        for array in requirements.streamed:
            if is_memory_bound and outputs * traversal.itemsize_of(array) >= _STREAMED_FROM:
                self._plan_write_back(array)
        self.grid = Grid.of(self._dims(), self.cycles)

    def _plan_write_back(self, array: int) -> None:
        plan = plan_write_back(
            self._largest_tile,
            [strides[array] for strides in self.strides[PLANES:]],
            self.traversal.itemsize_of(array),
            start=self.scratch_bytes,
            blocks=self.blocks_per_tile,
            lanes=self.traversal.lanes,
            rows_back=self.blocking.height if self.traversal.in_place else 0,
        )
        if plan is not None:
            self._write_backs[array], self.scratch_bytes = plan, plan.end

    def with_axes_of(self, window: Window) -> StencilPlan:
        """A copy whose placement has these axes in its slides. It serves to plan profiles, and not to run."""
        axes, plan = dict(zip(window.dims, window.axes, strict=True)), copy.copy(self)
        slides = [slide._replace(axis=axes.get(slide.dim, slide.axis)) for slide in self.placement.slides]
        plan.placement = self.placement._replace(slides=tuple(slides))
        return plan

    @property
    def argmax_steps(self) -> Shape:
        return tuple([slide.argmax_step(self.problem.dtypes[-1]) for slide in self.placement.slides])

    @property
    def channel_blocks(self) -> int:
        return math.prod([self.counts[dim] for dim in self.channel_dims])

    @property
    def blocks_per_tile(self) -> int:
        planes, depth, rows, columns, inner = self._largest_tile
        high, lanes = self.blocking.shape
        in_a_row = ceil_div(columns * inner, lanes) if self.traversal.flat else columns * ceil_div(inner, lanes)
        return planes * depth * ceil_div(rows, high) * in_a_row

    @property
    def _largest_tile(self) -> list[int]:
        return list(map(min, self.sizes[PLANES:], self.extents[PLANES:]))

    def _dims(self) -> list[Dim[int]]:
        """The last advance of each counts blocks of channels. An input's along the window is left to its `Reach`."""
        dims, block_step, inputs = [], 1, self.requirements.inputs
        for dim in range(-1, -len(self.sizes) - 1, -1):
            size, strides, count = self.sizes[dim], self.strides[dim], self.counts[dim]
            advances = [size * stride for stride in strides]
            if dim >= DEPTH:
                for array in inputs:
                    advances[array] = advances[array] // self.requirements.repeat if dim == INNER else 0
            if dim >= PLANES:
                for array, write_back in self._write_backs.items():
                    strides = (*strides[:array], write_back.pitches[dim], *strides[array + 1 :])
            changes_weights = dim + len(self.sizes) in self.channel_dims
            dims.append(Dim(count, size, self.extents[dim], (*advances, block_step * changes_weights), strides))
            if changes_weights:
                block_step *= count
        return dims[::-1]

    def _block_pitches(self) -> Shape:
        if not self.traversal.in_place:
            return self.scratch.block_pitches
        depth, rows, columns = self.traversal.stencils
        planes, slices, lines, pixels = [strides[self.requirements.inputs[0]] for strides in self.strides[PLANES:INNER]]
        return (
            planes,
            slices * (depth.stride // depth.upsampling),
            lines * (rows.stride * self.blocking.height // rows.upsampling),
            pixels * (columns.stride // columns.upsampling),
        )

    def _prefetches(self) -> tuple[Shape, Numbers]:
        """Nothing is prefetched for arrays that stay in the cache."""
        arrays = *self.requirements.inputs, *self.requirements.outputs
        if self._stays_in_cache:
            return (0,) * len(arrays), prefetch.NO_REQUESTS
        per_block = 1 if self.blocking.bands.unrolled else sum(each.number for each in self.scratch.entries)
        varies_with_size = not self.traversal.in_place and self._effort != "tailored"
        return prefetch.plan_requests(
            list(map(self._lines_of_a_tile, arrays)), self.blocks_per_tile * per_block, coarse=varies_with_size
        )

    def _lines_of_a_tile(self, array: int) -> Integers:
        """No lines, if the tile would not stay in the cache."""
        box, itemsize = self._largest_tile, self.traversal.itemsize_of(array)
        if array in self.requirements.inputs:
            if self._prefetches_staging:
                return prefetch.NO_LINES
            slots = [each.slots(size) for each, size in zip(self.traversal.facts.stencils, box[1:4], strict=True)]
            box[1:4] = map(min, slots, self.placement.lengths)
            box[4] = ceil_div(box[4], self.requirements.repeat)
        if math.prod(box) * itemsize > _MOST_PREFETCHED or array in self._write_backs:
            return prefetch.NO_LINES
        axes = [(size, strides[array]) for size, strides in zip(box, self.strides[PLANES:], strict=True)]
        return prefetch.offsets_in(axes, itemsize)

    def with_kernel(
        self, generator: Generator, constants: Hashable, extra: object, scratch: int = 0, channels_first: bool = False
    ) -> KernelPlan:
        """`generator` gets (schedule, `constants`) and (arguments, `extra`), and `scratch` bytes past the buffers."""
        traversal, blocking, buffers = self.traversal, self.blocking, self.scratch
        order = list(range(len(self.sizes)))
        if channels_first:
            order.sort(key=lambda dim: dim not in self.channel_dims)
        requests, prefetches = self._prefetches()
        schedule = StencilSchedule(
            compute=self.requirements.compute,
            lanes=traversal.lanes,
            planar=traversal.planar,
            flat=traversal.flat,
            height=blocking.height,
            wide=traversal.wide,
            bands=blocking.bands.kinds,
            unrolled=blocking.bands.unrolled,
            split=traversal.stencils[2].split,
            upsampling=traversal.stencils[2].upsampling,
            inputs=buffers.inputs,
            outputs=traversal.outputs,
            ragged=not traversal.steps_back and (not traversal.in_place or traversal.channels % traversal.lanes > 0),
            steps_back=traversal.steps_back,
            borders=blocking.borders,
            folded=traversal.folded,
            prefetches_staging=self._prefetches_staging,
            requests=requests,
            order=tuple(order),
        )
        lengths, sources = list(self.placement.lengths), []
        for axis, fold in enumerate(traversal.folded):
            sources.append(fold and FoldedSource(lengths[axis], traversal.facts.stencils[axis].lead))
            if fold:
                lengths[axis] = self.extents[DEPTH + axis]
        reaches = [Reach(length, *reach) for length, reach in zip(lengths, buffers.reaches, strict=True)]
        arguments: StencilArguments[int, Numbers] = StencilArguments(
            grid=self.grid,
            pitches=self._block_pitches(),
            reaches=tuple(reaches),
            folded=tuple(sources),
            origin=buffers.origin,
            buffer_bytes=buffers.buffer_bytes,
            staged_bytes=buffers.staged_bytes,
            row_pitch=buffers.tiling.row_pitch,
            phase_pitch=buffers.tiling.phase_pitch,
            period=buffers.period,
            entries=buffers.entries,
            tap_counts=buffers.tap_counts,
            prefetches=prefetches,
            passes=buffers.passes,
            copies=tuple(
                self._write_backs[array].copies if array in self._write_backs else None
                for array in self.requirements.outputs
            ),
        )
        return KernelPlan(
            self.target,
            generator,
            (schedule, constants),
            (arguments, extra),
            scratch=self.scratch_bytes + scratch,
            tasks=self.grid.tasks,
            cycles=self.cycles,
        )


def _effort(traversal: Traversal, outputs: int, in_plane_groups: bool) -> Effort:
    """A network has many kinds of convolution, and few of pool."""
    if traversal.requirements.sizes_vary:
        return "least"
    depth, rows, columns = traversal.stencils
    taps = depth.size * rows.size * columns.size
    if traversal.requirements.channel is None or taps > _MOST_COMMON_TAPS or outputs * taps >= _TAILORED_FROM:
        return "tailored"
    return "least" if in_plane_groups else "common"
