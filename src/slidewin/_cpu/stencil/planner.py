"""From a problem to a stencil kernel's schedule and arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import numpy as np

from slidewin._core.window import Integers, ceil_div, round_up
from slidewin._cpu.jit.compiler import Generator
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.loops.grid import Dim, Grid
from slidewin._cpu.loops.problem import Problem
from slidewin._cpu.stencil import passes, prefetch
from slidewin._cpu.stencil.blocking import Blocking
from slidewin._cpu.stencil.profiles import Profile, profile
from slidewin._cpu.stencil.schedule import (
    PASS_VECTORS,
    Input,
    Reach,
    StencilArguments,
    StencilSchedule,
)
from slidewin._cpu.stencil.taps import Taps
from slidewin._cpu.stencil.tile_search import choose_tiling
from slidewin._cpu.stencil.tiling import LINE
from slidewin._cpu.stencil.traversal import Requirements, Traversal

_BYTES_PER_CYCLE = 12
_PREFETCH_FROM = 12 << 20
_MOST_PREFETCHED = 256 << 10


class StencilPlan:
    """Tiles, scratch layout and tap tables for one problem. Its attributes serve the operation's own tables."""

    def __init__(self, target: Target, problem: Problem, requirements: Requirements) -> None:
        self.target, self.problem, self.requirements = target, problem, requirements
        self.traversal = traversal = Traversal(target, problem, requirements)
        self.block = Blocking(traversal)
        self.taps = Taps(traversal, self.block)
        self.extents = traversal.extents
        self.tiling, cycles = choose_tiling(traversal, self.block, self.taps)
        self.sizes = [1] * (len(traversal.outer) - 1) + list(self.tiling.sizes)
        self.counts = [ceil_div(extent, size) for extent, size in zip(self.all_extents, self.sizes, strict=True)]
        self.busy_cycles = cycles * math.prod(self.counts[:-5])
        self.cycles = self.busy_cycles + self._traffic / _BYTES_PER_CYCLE
        self.grid = Grid.of(self._dims(), self.cycles)

    @cached_property
    def all_extents(self) -> list[int]:
        return [loop.extent for loop in self.traversal.outer[:-1]] + self.extents

    @cached_property
    def strides(self) -> list[tuple[int, ...]]:
        traversal = self.traversal
        return [
            *(loop.strides for loop in traversal.outer),
            *(slide.strides for slide in traversal.slides),
            self.problem.inner.strides,
        ]

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return self.traversal.inputs(whole_pixels=self.counts[-1] == 1)

    @cached_property
    def _traffic(self) -> int:
        traversal = self.traversal
        read = math.prod(stencil.length for stencil in traversal.stencils) * sum(
            map(traversal.itemsize_of, self.requirements.inputs)
        )
        written = math.prod(self.extents[1:4]) * sum(map(traversal.itemsize_of, self.requirements.outputs))
        return self.problem.planes * (read + written)

    # Scratch

    @cached_property
    def origin(self) -> int:
        """An offset that puts the first real element of each row at the start of a vector."""
        traversal, columns = self.traversal, self.traversal.stencils[2]
        width = traversal.lanes * traversal.itemsize
        if self.tiling.phase_pitch <= LINE or not traversal.flat:
            return 0
        return -(max(0, columns.lead) // columns.split * self.tiling.pixel_pitch) % width

    @cached_property
    def staged_bytes(self) -> int:
        traversal = self.traversal
        return round_up(self.origin + self.tiling.nbytes + traversal.row_multiple * traversal.itemsize, 4 * LINE)

    @cached_property
    def buffer_bytes(self) -> int:
        """With room for the reads of outputs that are computed and thrown away."""
        traversal = self.traversal
        rows = 0 if traversal.wide else (self.block.height - 1) * traversal.stencils[1].stride + 1
        beyond = rows * self.tiling.row_pitch + (max(PASS_VECTORS, self.block.height) + 2) * LINE
        return round_up(self.staged_bytes + beyond, 4 * LINE)

    @cached_property
    def pass_plan(self) -> passes.PassPlan | None:
        if not self.traversal.uses_passes:
            return None
        axes = self.taps.progressions(self.tiling)
        return passes.PassPlan(axes, self.requirements.overlap, self.origin, self.tiling.nbytes, self.buffer_bytes)

    @property
    def scratch_bytes(self) -> int:
        if self.traversal.in_place:
            return LINE * len(self.requirements.inputs)
        twins = 1 + self.requirements.with_argmax
        return self.buffer_bytes * (
            len(self.requirements.inputs) if self.pass_plan is None else twins * self.pass_plan.buffers
        )

    # Arguments

    @cached_property
    def channel_dims(self) -> list[int]:
        """The dimensions along which the weights change."""
        channel = self.requirements.channel
        return [dim for dim, strides in enumerate(self.strides) if channel is not None and strides[channel]]

    @property
    def channel_blocks(self) -> int:
        return math.prod(self.counts[dim] for dim in self.channel_dims)

    @property
    def period(self) -> int:
        traversal, channels = self.traversal, self.sizes[-1]
        return (
            channels // math.gcd(channels, traversal.lanes) if traversal.flat else ceil_div(channels, traversal.lanes)
        )

    @property
    def blocks_per_tile(self) -> int:
        planes, depth, rows, columns, inner = self.tiling.sizes
        high, lanes = self.block.shape
        across = ceil_div(columns * inner, lanes) if self.traversal.flat else columns * ceil_div(inner, lanes)
        return planes * depth * ceil_div(rows, high) * across

    def profiles(self, values: Callable[[int, Integers], Any], dtype: str, spans_pixels: bool) -> tuple[Profile, ...]:
        """Tables of `values(axis number, outputs)`, for vectors that may span pixels."""
        repeats = (1, 1, self.problem.inner.extent if spans_pixels else 1)
        slides = enumerate(self.traversal.slides)
        return tuple(profile(slide.axis, partial(values, number), dtype, repeats[number]) for number, slide in slides)

    def _pitches(self) -> tuple[int, ...]:
        traversal, tiling = self.traversal, self.tiling
        depth, rows, columns = traversal.stencils
        if traversal.in_place:
            steps = (
                1,
                depth.stride // depth.upsampling,
                rows.stride * self.block.height // rows.upsampling,
                columns.stride // columns.upsampling,
            )
            return tuple(
                strides[self.requirements.inputs[0]] * step
                for strides, step in zip(self.strides[-5:], steps, strict=False)
            )
        return (
            tiling.plane_pitch,
            tiling.slice_pitch * depth.stride,
            tiling.row_pitch * (self.block.shape[0] * rows.stride // self.block.bands[0].upsampling),
            tiling.pixel_pitch * columns.stride,
        )

    def _dims(self) -> list[Dim]:
        """A staged array's advances along the window axes are left to its `Reach`."""
        dims, last = [], len(self.sizes) - 1
        for dim, (size, strides) in enumerate(zip(self.sizes, self.strides, strict=True)):
            advances = [size * stride for stride in strides]
            for operand in self.requirements.inputs:
                advances[operand] = (
                    advances[operand] // self.requirements.repeat
                    if dim == last
                    else 0
                    if dim >= last - 3
                    else advances[operand]
                )
            block_step = math.prod(self.counts[later] for later in self.channel_dims if later > dim) * (
                dim in self.channel_dims
            )
            dims.append(Dim(self.counts[dim], size, self.all_extents[dim], (*advances, block_step), strides))
        return dims

    def _reaches(self) -> tuple[Reach, ...]:
        traversal, tiling = self.traversal, self.tiling
        pitches = (
            tiling.slice_pitch * traversal.stencils[0].upsampling,
            tiling.row_pitch * self.block.row_upsampling,
            tiling.pixel_pitch * traversal.stencils[2].upsampling,
        )
        return tuple(
            Reach(
                stencil.length,
                size * stencil.stride // stencil.upsampling,
                stencil.lead // stencil.upsampling,
                slots,
                pitch,
            )
            for stencil, size, slots, pitch in zip(
                traversal.stencils, tiling.sizes[1:4], tiling.slots, pitches, strict=True
            )
        )

    def _prefetched(self, array: int) -> Integers:
        """Nothing is prefetched for arrays that stay in the cache, or for tiles that would not."""
        traversal, box = self.traversal, list(self.tiling.sizes)
        if array in self.requirements.inputs:
            box[1:4] = [
                min(slots, each.length) for slots, each in zip(self.tiling.slots, traversal.stencils, strict=True)
            ]
            box[4] = ceil_div(box[4], self.requirements.repeat)
        if self._traffic < _PREFETCH_FROM or math.prod(box) * traversal.itemsize_of(array) > _MOST_PREFETCHED:
            return np.zeros(0, np.int64)
        axes = [(size, strides[array]) for size, strides in zip(box, self.strides[-5:], strict=True)]
        return prefetch.offsets_in(axes, traversal.itemsize_of(array))

    def kernel_plan(
        self, generator: Generator, constants: Hashable, extra: Any, scratch: int = 0, channels_first: bool = False
    ) -> KernelPlan:
        """`generator` gets (schedule, `constants`) and (arguments, `extra`), and `scratch` bytes past the buffers."""
        traversal, tiling = self.traversal, self.tiling
        order = sorted(range(len(self.sizes)), key=lambda dim: not (channels_first and dim in self.channel_dims))
        entries = self.taps.entries(tiling, self.origin, self.pass_plan)
        per_block = 1 if self.block.unrolled else sum(each.number for each in entries)
        boxes = [self._prefetched(array) for array in (*self.requirements.inputs, *self.requirements.outputs)]
        requests, prefetches = prefetch.plan_requests(boxes, self.blocks_per_tile * per_block)
        ragged = not traversal.in_place or self.extents[4] % traversal.lanes > 0
        columns = traversal.stencils[2]
        block, inputs, outputs = self.block, self.inputs, traversal.outputs()
        schedule = StencilSchedule(
            self.requirements.compute, traversal.lanes, self.problem.planar, traversal.flat, block.height, traversal.wide, block.bands,
            block.unrolled, columns.split, columns.upsampling, inputs, outputs, ragged, block.borders, requests, tuple(order),
        )  # fmt: skip
        arguments = StencilArguments(
            self.grid, self._pitches(), self._reaches(), self.origin, self.buffer_bytes, self.staged_bytes,
            tiling.row_pitch, tiling.phase_pitch, self.period, entries, tuple(each.size for each in traversal.stencils),
            self.taps.entry_steps(), prefetches, None if self.pass_plan is None else self.pass_plan.arguments(),
        )  # fmt: skip
        return KernelPlan(
            self.target,
            generator,
            (schedule, constants),
            (arguments, extra),
            scratch=self.scratch_bytes + scratch,
            tasks=self.grid.tasks,
            cycles=self.cycles,
        )
