"""From a problem to a stencil kernel's schedule and arguments.

The traversal and the blocking are the same for many sizes. The tile, and all that follows from it, is arithmetic.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Hashable, Sequence

from slidewin._core import Loop, Shape, Window, ceil_div, minimum
from slidewin._cpu.jit import KernelPlan, Target
from slidewin._cpu.jit.access import IN_PLACE_PREFETCH_FROM, PREFETCH_FROM
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.loops.balance import finer_cut
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, SEARCHED_FROM, Dim, Grid
from slidewin._cpu.loops.problem import Problem, Slide
from slidewin._cpu.window.stencil import prefetch
from slidewin._cpu.window.stencil.blocking import Effort, choose_blocking
from slidewin._cpu.window.stencil.choice import traverse
from slidewin._cpu.window.stencil.placement import is_vertical
from slidewin._cpu.window.stencil.schedule import FoldedSource, Reach, StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.scratch import Scratch
from slidewin._cpu.window.stencil.tile_layout import slots_of
from slidewin._cpu.window.stencil.tile_search import WAITING_SHARE, choose_tile, shortened, spans_of
from slidewin._cpu.window.stencil.traversal import Requirements, Traversal
from slidewin._cpu.window.stencil.write_back import WriteBackPlan, plan_write_back
from slidewin._runtime.machine import FEW_THREADS

_BYTES_PER_CYCLE = 12
"""Memory is taken to move so many bytes in a cycle, where a call's work is shared out in tasks."""
_STREAMED_FROM, _STREAMED_TRAFFIC = 20 << 20, 48 << 20
"""Streaming stores cost one more copy, so they need a result of the first size, in a call that moves the second."""
_MOST_STREAMED_CYCLES = 0.25
"""With more cycles of computing for each byte that is read or written, memory does not set the pace."""
_MOST_COMMON_TAPS = 49
"""Larger windows are rare enough to have kernels of their own."""
_TAILORED_FROM = 1 << 25
"""Fewer outputs times taps take a fraction of a millisecond, which a kernel of their own could hardly shorten."""


class StencilPlan:
    """This plans the tiles of a problem, which may be one of so many `pieces` of a call. Kernels add their tables."""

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
        tile, cycles = choose_tile(self.blocking, placement, outputs >= SEARCHED_FROM, is_vertical(problem))
        read = outer_steps * extents[0] * math.prod(placement.lengths) * extents[INNER]
        traffic = read * traversal.input_bytes + outputs * traversal.output_bytes
        self.busy_cycles = cycles * outer_steps
        self.cycles = self.busy_cycles + traffic / _BYTES_PER_CYCLE
        streamed = []
        if traffic >= _STREAMED_TRAFFIC and self.busy_cycles < traffic * _MOST_STREAMED_CYCLES:
            streamed = [at for at in requirements.streamed if outputs * traversal.itemsizes[at] >= _STREAMED_FROM]
        if streamed:
            tile = shortened(self.blocking, tile)
        # One thread runs all of a group of planes, and a kernel that sums its outputs has a slot for each task.
        threads = FEW_THREADS if in_plane_groups or requirements.sums_outputs else target.threads
        if threads > FEW_THREADS:
            _, tile = finer_cut(threads, self.cycles, spans_of(self.blocking, extents, tile), outer_steps)
        numbers_passes = traversal.uses_passes and requirements.with_argmax
        self.scratch = Scratch(self.blocking, tile, self.argmax_steps if numbers_passes else (0, 0, 0))

        # These lists have an entry for each dimension of the grid.
        self.extents = [loop.extent for loop in outer] + list(extents)
        self.sizes = [1] * len(outer) + list(tile)
        self.counts = list(map(ceil_div, self.extents, self.sizes))
        axes: tuple[Loop | Slide, ...] = *placement.outer, *placement.slides, problem.inner
        self.strides = [axis.strides for axis in axes]
        channel = requirements.channel
        self.channel_dims = [] if channel is None else [dim for dim, each in enumerate(self.strides) if each[channel]]
        """The weights change along these dimensions."""

        prefetch_from = IN_PLACE_PREFETCH_FROM if traversal.has_long_runs else PREFETCH_FROM
        self._stays_in_cache = traffic * (1 if in_plane_groups else pieces) < prefetch_from
        self._prefetches_staging = any(traversal.folded) and not self._stays_in_cache
        self.scratch_bytes = self.scratch.nbytes
        """Staging and write-backs take so many bytes. What a kernel needs for itself comes after."""
        self._most_waiting_bytes = int(WAITING_SHARE * target.cache_budget)
        self._write_backs: dict[int, WriteBackPlan] = {}
        for array in streamed:
            self._plan_write_back(array)
        self.grid = Grid.of(self._dims(), self.cycles, threads)

    def _plan_write_back(self, array: int) -> None:
        plan = plan_write_back(
            self._largest_tile,
            [strides[array] for strides in self.strides[PLANES:]],
            self.traversal.itemsizes[array],
            most_bytes=self._most_waiting_bytes,
            start=self.scratch_bytes,
            blocks=self.blocks_per_tile,
            lanes=self.traversal.lanes,
            rows_back=self.blocking.height if self.traversal.in_place else 0,
        )
        if plan is not None:
            self._write_backs[array], self.scratch_bytes = plan, plan.end

    def with_axes_of(self, window: Window) -> StencilPlan:
        """Returns a copy whose placement has these axes in its slides. It serves to plan profiles, and not to run."""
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
        return list(map(minimum, self.sizes[PLANES:], self.extents[PLANES:]))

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
            dims.append(Dim(count, size, self.extents[dim], (*advances, block_step if changes_weights else 0), strides))
            if changes_weights:
                block_step *= count
        return dims[::-1]

    def _prefetches(self) -> tuple[Shape, Numbers]:
        """Returns the requests and their table. Nothing is prefetched for arrays that stay in the cache."""
        arrays = *self.requirements.inputs, *self.requirements.outputs
        if self._stays_in_cache:
            return (0,) * len(arrays), prefetch.NO_REQUESTS
        per_block = 1 if self.blocking.bands.unrolled else sum(each.number for each in self.scratch.entries)
        varies_with_size = self._effort != "tailored"
        return prefetch.plan_requests(
            tuple(map(self._box_of_a_tile, arrays)), self.blocks_per_tile * per_block, varies_with_size
        )

    def _box_of_a_tile(self, array: int) -> prefetch.Box | None:
        """Returns what is prefetched for a tile, if anything."""
        box, itemsize = self._largest_tile, self.traversal.itemsizes[array]
        if array in self.requirements.inputs:
            if self._prefetches_staging:
                return None
            slots = map(slots_of, self.traversal.source_stencils, box[1:4])
            box[1:4] = map(minimum, slots, self.placement.lengths)
            box[4] = ceil_div(box[4], self.requirements.repeat)
        if math.prod(box) * itemsize > self._most_waiting_bytes or array in self._write_backs:
            return None
        return prefetch.Box(tuple(box), tuple([strides[array] for strides in self.strides[PLANES:]]), itemsize)

    def with_kernel(
        self, generator: Generator, constants: Hashable, extra: object, scratch: int = 0, channels_first: bool = False
    ) -> KernelPlan:
        """`generator` gets (schedule, `constants`) and (arguments, `extra`), and `scratch` bytes past the buffers."""
        requests, prefetches = self._prefetches()
        return KernelPlan(
            self.target,
            generator,
            (self._schedule(requests, channels_first), constants),
            (self._arguments(prefetches), extra),
            scratch=self.scratch_bytes + scratch,
            tasks=self.grid.tasks,
            cycles=self.cycles,
        )

    def _schedule(self, requests: Shape, channels_first: bool) -> StencilSchedule:
        traversal, blocking, order = self.traversal, self.blocking, list(range(len(self.sizes)))
        if channels_first:
            order.sort(key=lambda dim: dim not in self.channel_dims)
        return StencilSchedule(
            kind=traversal.kind,
            compute=self.requirements.compute,
            lanes=traversal.lanes,
            planar=traversal.planar,
            tail=traversal.tail,
            height=blocking.height,
            bands=blocking.bands.kinds,
            unrolled=blocking.bands.unrolled,
            split=traversal.stencils[2].split,
            inputs=self.scratch.inputs,
            outputs=traversal.outputs,
            borders=blocking.borders,
            folded=traversal.folded,
            prefetches_staging=self._prefetches_staging,
            requests=requests,
            order=tuple(order),
        )

    def _arguments(self, prefetches: Numbers) -> StencilArguments[int, Numbers]:
        traversal, scratch, write_backs = self.traversal, self.scratch, self._write_backs
        pitches: Sequence[int] = scratch.pitches
        if traversal.in_place:
            pitches = [strides[self.requirements.inputs[0]] for strides in self.strides[PLANES:INNER]]
        lengths, sources = list(self.placement.lengths), []
        for axis, fold in enumerate(traversal.folded):
            sources.append(fold and FoldedSource(lengths[axis], traversal.source_stencils[axis].lead))
            if fold:
                lengths[axis] = self.extents[DEPTH + axis]
        return StencilArguments(
            grid=self.grid,
            pitches=tuple(map(operator.mul, pitches, self.blocking.steps)),
            reaches=tuple([Reach(length, *reach) for length, reach in zip(lengths, scratch.reaches, strict=True)]),
            folded=tuple(sources),
            origin=scratch.origin,
            buffer_bytes=scratch.buffer_bytes,
            staged_bytes=scratch.staged_bytes,
            row_pitch=scratch.layout.row_pitch,
            phase_pitch=scratch.layout.phase_pitch,
            period=scratch.period,
            entries=scratch.entries,
            tap_counts=scratch.tap_counts,
            prefetches=prefetches,
            passes=scratch.passes,
            copies=tuple([write_backs[at].copies if at in write_backs else None for at in self.requirements.outputs]),
        )


def _effort(traversal: Traversal, outputs: int, in_plane_groups: bool) -> Effort:
    """A network has many kinds of convolution and few of pool, so only small convolutions share their kernels."""
    if traversal.requirements.sizes_vary:
        return "least"
    depth, rows, columns = traversal.stencils
    taps = depth.size * rows.size * columns.size
    if traversal.requirements.channel is None or taps > _MOST_COMMON_TAPS or outputs * taps >= _TAILORED_FROM:
        return "tailored"
    return "least" if in_plane_groups else "common"
