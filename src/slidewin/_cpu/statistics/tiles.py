"""How a tile lies in scratch, and how it gets there and back.

A tile has one or more *buffers*, which are all laid out as its staged input is. A kernel leaves each output at the
place of its window's first tap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple

from slidewin._core import DType, Loop, Shape, pinned, round_up
from slidewin._cpu.filters.arithmetic import as_elements
from slidewin._cpu.filters.geometry import DESTINATION, SOURCE, FilterGeometry
from slidewin._cpu.filters.planner import staged_along
from slidewin._cpu.filters.schedule import ROWS_AHEAD, RowCopy, StagingArguments, StagingSchedule
from slidewin._cpu.filters.staging import Stager
from slidewin._cpu.jit import LINE, Builder, Frame, Int, KernelPlan, Pointer, Table, Target, Value, access
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.frame import Arguments, Numbers
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.loops.grid import Dim, Grid, Place, Tile, each_tile
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.statistics.tile_search import Costs, best_tile


class TileWork(NamedTuple):
    """This is what a launch reads and writes, and how it stages that."""

    geometry: FilterGeometry
    source: DType
    result: DType
    reducer: Reducer
    """It maps elements to what is staged. Its `dtype` holds the constant."""
    constant: float | None
    """A constant border holds this. None stands for the reducer's identity, which marks padding that is left out."""

    @property
    def leaves_out_padding(self) -> bool:
        axes = [each.axis for each in self.geometry.dimensions if each.mode == "constant"]
        return self.constant is None and any([axis.before > 0 or axis.overhang > 0 for axis in axes])


class TileSchedule(NamedTuple):
    staging: StagingSchedule
    result: DType
    lanes: int
    skips_pixels: bool
    """Whether the windows have a stride along the rows."""


class TileArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    staging: StagingArguments[Int, Table]
    strides: tuple[Int, ...]
    """These are the strides of the windows."""
    pitches: tuple[Int, ...]
    """A buffer has so many elements from slot to slot."""


class TilePlan:
    def __init__(self, target: Target, work: TileWork, costs: Costs) -> None:
        self.target, self._work = target, work
        self.axes = [each.axis for each in work.geometry.dimensions]
        self.channels = pinned(work.geometry.channels.extent)
        self.itemsize = BITS[work.reducer.compute] // 8
        self.lanes = target.vector_bytes // self.itemsize
        self.cycles, self.sizes = best_tile(self.axes, self.channels, costs)
        self.slots = [(size - 1) * axis.stride + axis.extent for size, axis in zip(self.sizes, self.axes, strict=True)]
        row = round_up(self.slots[-1] * self.channels, self.lanes)
        outer = [row * math.prod(self.slots[dim + 1 : -1]) for dim in range(len(self.slots) - 1)]
        self.pitches: Shape = *outer, self.channels
        self.elements = self.pitches[0] * self.slots[0] + self.lanes
        """A buffer has so many, since a row's last vector reads on."""
        self.scratch = 0
        self.reserve(self.elements * self.itemsize)
        self._row_table = self.reserve(8 * len(RowCopy._fields) * (math.prod(self.slots[:-1]) + ROWS_AHEAD))
        loops = [Loop(each.axis.outputs, each.strides) for each in work.geometry.dimensions]
        self.grid = Grid.of(list(map(Dim.cut, loops, self.sizes)), self.cycles, target.threads)

    def reserve(self, nbytes: int) -> int:
        """Returns the offset of so much more scratch. An odd number of lines keeps buffers in different cache sets."""
        start = self.scratch
        self.scratch = start + (round_up(nbytes, LINE) | LINE)
        return start

    def kernel(self, generator: Generator, schedule: Hashable, arguments: Arguments) -> KernelPlan:
        return KernelPlan(self.target, generator, schedule, arguments, self.scratch, self.grid.tasks, self.cycles)

    def schedule(self, clears_gaps: bool = False) -> TileSchedule:
        geometry, source, result, reducer, _ = self._work
        staging = StagingSchedule.of(geometry, source, reducer, reducer.dtype, self.lanes if clears_gaps else 0)
        return TileSchedule(staging, result, self.lanes, skips_pixels=self.axes[-1].stride > 1)

    def arguments(self) -> TileArguments[int, Numbers]:
        geometry, _, _, reducer, constant = self._work
        byte_pitches = [pitch * self.itemsize for pitch in self.pitches]
        staging: StagingArguments[int, Numbers] = StagingArguments(
            staged=tuple(map(staged_along, geometry.dimensions, self.grid.dims, self.slots, byte_pitches)),
            channels=self.channels,
            channel_stride=geometry.channels.strides[SOURCE],
            row_table=self._row_table,
            running=None,
            constant=as_elements([0 if constant is None else constant], reducer.dtype),
            constant_terms=int(constant is not None),
            numbers=[0],
        )
        return TileArguments(self.grid, staging, tuple([axis.stride for axis in self.axes]), self.pitches)


class StagedTile:
    """This is the tile that a thread has just staged."""

    def __init__(self, frame: Frame, schedule: TileSchedule, args: TileArguments[Value, Pointer], tile: Tile) -> None:
        self._k, self._frame, self._schedule, self._args, self._tile = frame.k, frame, schedule, args, tile
        self.staged = frame.scratch.of(schedule.staging.reducer.compute)
        self.channels, self.pitches = args.staging.channels, args.pitches
        self.sizes = [tile.size(dim) for dim in range(len(args.pitches))]
        self.steps = [pitch * stride for pitch, stride in zip(args.pitches, args.strides, strict=True)]
        """A buffer has so many elements from output to output."""

    def first_output(self, dim: int) -> Value:
        return self._tile.origin(dim)

    def levels(self, dims: Sequence[int]) -> list[Level]:
        """Returns the loops over the outputs along these dimensions, for one cursor that counts elements."""
        return [(self.sizes[dim], [self.steps[dim]]) for dim in dims]

    def prefetch(self, element: Value) -> None:
        """Asks for this place along the first row, in the next tile's source and in this one's result."""
        frame, tile, row = self._frame, self._tile, self._args.grid.dims[-1]
        halo = (self._args.staging.staged[-1].slots - row.size) * row.strides[SOURCE]
        source = frame.pointer(SOURCE, self._schedule.staging.source) + tile.upcoming.offset(SOURCE) + halo
        self._k.prefetch(source.at(element))
        self._k.prefetch((frame.pointer(DESTINATION, self._schedule.result) + tile.offset(DESTINATION)).at(element))

    def write(self, buffers: Sequence[Pointer], result_of: Callable[..., Value]) -> None:
        """Stores what `result_of` makes of a vector from each buffer."""
        k, schedule, lanes = self._k, self._schedule, self._schedule.lanes
        corner = self._frame.pointer(DESTINATION, schedule.result) + self._tile.offset(DESTINATION)
        rows: list[Level] = [
            (size, [step, dim.strides[DESTINATION]])
            for size, step, dim in zip(self.sizes[:-1], self.steps, self._args.grid.dims, strict=False)
        ]
        with k.nest([k.value(0), corner], *rows) as (_, (start, row)):
            sources = [buffer.at(start) for buffer in buffers]
            if schedule.skips_pixels:
                self._close_up(sources)

            def write_vector(first: Value, count: Value | None) -> None:
                access.store(k, row.at(first), result_of(*[k.load(each.at(first), lanes) for each in sources]), count)

            access.each_vector(k, self.sizes[-1] * self.channels, lanes, write_vector)

    def _close_up(self, rows: Sequence[Pointer]) -> None:
        """Moves the outputs of a row together."""
        k, pixels, channels = self._k, (self.sizes[-1], [self.steps[-1], self.channels]), (self.channels, [1, 1])
        with k.nest([k.value(0), k.value(0)], pixels, channels) as (_, (source, destination)):
            for row in rows:
                row[destination] = row[source]


@contextmanager
def each_staged_tile(
    k: Builder, frame: Frame, schedule: TileSchedule, args: TileArguments[Value, Pointer]
) -> Iterator[StagedTile]:
    stager = Stager(k, frame, schedule.staging, args.staging, args.grid)
    in_source = [dim._replace(size=dim.size * stride) for dim, stride in zip(args.grid.dims, args.strides, strict=True)]
    with each_tile(k, frame, args.grid) as tile:
        stager.load(Place(k, in_source, tile.indices))
        yield StagedTile(frame, schedule, args, tile)
