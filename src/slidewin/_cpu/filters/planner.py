"""One launch of the filter kernel: its grid of tiles, and its steps as tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np

from slidewin._core import (
    FLOATS,
    ITEMSIZE,
    DType,
    Loop,
    Window,
    borders,
    ceil_div,
    maximum,
    minimum,
    pinned,
    round_up,
)
from slidewin._core.dtypes import wrapped
from slidewin._core.window import integers
from slidewin._cpu.filters.arithmetic import Arithmetic, Floats, as_elements, tolerance_of_runs
from slidewin._cpu.filters.geometry import DESTINATION, SOURCE, Dimension, FilterGeometry
from slidewin._cpu.filters.kernel import filter_tiles
from slidewin._cpu.filters.schedule import (
    ROWS_AHEAD,
    Counted,
    FilterArguments,
    FilterSchedule,
    RowCopy,
    RunningSum,
    Staged,
    StagingArguments,
    StagingSchedule,
    StepRow,
)
from slidewin._cpu.filters.steps import TileStep, running_rows, shortcuts_for, steps_for
from slidewin._cpu.filters.tiles import CYCLES_PER_STAGED_VECTOR, FilterTiles
from slidewin._cpu.jit import LINE, KernelPlan, Target
from slidewin._cpu.jit.frame import Numbers, length_of, table_of_offsets
from slidewin._cpu.jit.values import BITS, is_float
from slidewin._cpu.loops.grid import Dim, Grid
from slidewin._cpu.reducers.partial import whole_of
from slidewin._cpu.reducers.sums import RoundedMean
from slidewin._ops.filter import Pass
from slidewin._runtime.machine import FEW_THREADS

_BLOCK_VECTORS = 4
_WEIGHTED_BLOCK_VECTORS = 8
"""So many sums side by side hide the latency of a multiply-add."""
_LEAST_RUNNING_TASKS = 8
_WORK_PER_START = 3
"""A running sum that passes to another thread starts afresh. A task outweighs that by so much, given enough work."""


class FilterPlan:
    def __init__(
        self, target: Target, geometry: FilterGeometry, arithmetic: Arithmetic, passes: Sequence[Pass]
    ) -> None:
        assert geometry.is_dense(DESTINATION, ITEMSIZE[arithmetic.result])
        self._target, self._geometry, self._arithmetic = target, geometry, arithmetic
        self._itemsize = BITS[arithmetic.reducer.compute] // 8
        vector = max(2, target.vector_bytes // self._itemsize)
        self._channels = geometry.channels.extent
        self._shortcuts = shortcuts_for(arithmetic, self._channels, vector)
        self._running_rows = running_rows(geometry, passes, arithmetic)
        self._steps = steps_for(geometry, passes, arithmetic, self._shortcuts, self._running_rows)
        outputs = tuple([each.axis.outputs for each in geometry.dimensions])
        *above, along_row = [pinned(each.axis.size) - 1 for each in geometry.dimensions]
        if self._running_rows:
            above = [0] * len(above)
        vectors = _BLOCK_VECTORS if arithmetic.method in ("combine", "heights") else _WEIGHTED_BLOCK_VECTORS
        if outputs[-1] * self._channels <= 2 * vector:
            vectors = 1
        rows_of_last_step = math.prod((self._steps[-1].taps.offsets[:, :-1].max(axis=0) + 1).tolist())
        self._tiles = FilterTiles(
            outputs,
            halo=(*above, max(along_row, *[step.halo[-1] for step in self._steps])),
            channels=self._channels,
            lanes=vector * vectors,
            vectors=vectors,
            itemsize=self._itemsize,
            source_itemsize=ITEMSIZE[arithmetic.source],
            result_itemsize=ITEMSIZE[arithmetic.result],
            buffers=1 + max([step.destination for step in self._steps]),
            has_running_sum=self._running_rows > 0,
            steps=tuple([(step.halo, step.cycles) for step in self._steps]),
            rows_of_last_step=rows_of_last_step if rows_of_last_step > 1 else 0,
        )
        self.cycles, self._sizes = self._tiles.best()

    def kernel_plan(self, whole: Window) -> KernelPlan:
        """The `whole` window also has the axes that earlier launches have summed."""
        arithmetic, dimensions = self._arithmetic, self._geometry.dimensions
        slots = self._tiles.slots(self._sizes)
        buffer_bytes, *pitches = self._tiles.pitches(self._sizes)
        grid = self._grid(slots)
        taps = [step.taps for step in self._steps] + [step.exact for step in self._steps if step.exact]
        ends, listed_taps = self._steps[-1].run_ends, sum([len(each.buffers) for each in taps])
        taps += [ends] if ends else []
        places = np.concatenate([np.column_stack([each.buffers, each.offsets]) for each in taps])
        values = np.concatenate([np.zeros(0), *[each.values for each in taps if each.values is not None]])
        firsts = accumulate([len(each.buffers) for each in taps], initial=0)
        rows = [self._row_of(*each, buffer_bytes, pitches) for each in zip(self._steps, firsts, strict=False)]
        row_table = round_up(self._tiles.scratch(self._sizes), LINE)
        links = self._steps[0].links
        numbers = arithmetic.completion.numbers if arithmetic.completion else ()
        term_buffers = range(1, self._tiles.buffers) if arithmetic.terms else ()
        staging: StagingArguments[int, Numbers] = StagingArguments(
            staged=tuple(map(staged_along, dimensions, grid.dims, slots, pitches)),
            channels=self._channels,
            channel_stride=self._geometry.channels.strides[SOURCE],
            row_table=row_table,
            running=RunningSum(self._running_rows, self._tiles.buffers * buffer_bytes) if self._running_rows else None,
            term_buffers=tuple([buffer * buffer_bytes for buffer in term_buffers]),
            constant=as_elements([0 if arithmetic.constant is None else arithmetic.constant], arithmetic.constant_type),
            constant_terms=0 if arithmetic.constant is None else arithmetic.constant_terms,
            numbers=np.array([arithmetic.parameter, *numbers], np.float64),
        )
        arguments: FilterArguments[int, Numbers] = FilterArguments(
            grid=grid,
            staging=staging,
            step_count=len(rows),
            steps=list(chain(*rows)),
            offsets=table_of_offsets(places, (buffer_bytes, *pitches)),
            values=self._in_arithmetic(values),
            exact_values=values,
            links=(len(links), integers(links)) if links else None,
            run_ends=(len(ends.buffers) // 2, listed_taps) if ends else None,
            lookahead=sum([(axis.size - 1 - axis.before) * strides[SOURCE] for axis, _, strides, _ in dimensions]),
            counted=tuple([_counted(each, whole) for each in dimensions]) if arithmetic.counts_inside else None,
        )
        listed = math.prod(slots[:-1]) * (2 if self._running_rows else 1) + self._running_rows
        scratch = row_table + 8 * len(RowCopy._fields) * (listed + ROWS_AHEAD)
        return KernelPlan(self._target, filter_tiles, self._schedule(), arguments, scratch, grid.tasks, self.cycles)

    def _grid(self, slots: Sequence[int]) -> Grid[int]:
        loops = [Loop(each.axis.outputs, each.strides) for each in self._geometry.dimensions]
        dims = list(map(Dim.cut, loops, self._sizes))
        if not self._running_rows:
            return Grid.of(dims, self.cycles, self._target.threads)
        grid = Grid.of(dims, self.cycles, FEW_THREADS)  # each task begins its running sums anew
        start = self._running_rows * self._tiles.blocks(slots[-1]) * self._tiles.vectors * CYCLES_PER_STAGED_VECTOR
        most_tasks = maximum(_LEAST_RUNNING_TASKS, math.trunc(self.cycles / start / _WORK_PER_START))
        return grid._replace(tasks=minimum(grid.tasks, most_tasks))

    def _row_of(self, step: TileStep, first_tap: int, buffer_bytes: int, pitches: Sequence[int]) -> list[int]:
        """The innermost loop runs along the window, so that its taps stay in the nearest cache."""
        *counts, pixels = [size + halo for size, halo in zip(self._sizes, step.halo, strict=True)]
        loops = [*zip(counts, pitches, strict=False), (self._tiles.blocks(pixels), self._tiles.block_bytes)]
        if step.scans_row:
            loops[-1:] = self._along_row(pixels)
        else:
            loops = [(1, 0), *loops[: step.along], *loops[step.along + 1 :], loops[step.along]]
        row = StepRow(
            first_tap=first_tap,
            twins=step.taps.twins,
            sums=step.taps.sums,
            differences=step.taps.differences,
            singles=step.taps.singles,
            subtracts=int(step.taps.subtracts),
            destination=step.destination * buffer_bytes,
            scan=step.scan,
            scans_row=int(step.scans_row),
            divisor=step.divisor,
            tolerance_bits=int(np.float64(self._tolerance(step)).view(np.int64)),
            first_exact_tap=first_tap + (len(step.taps.buffers) if step.exact else 0),
            exact_singles=(step.exact or step.taps).singles,
        )
        return [*row, *[number for loop in loops for number in loop]]

    def _tolerance(self, step: TileStep) -> float:
        arithmetic = self._arithmetic
        if arithmetic.method != "checked" or step.links:
            return 0.0
        if step.exact is None:
            return step.taps.tolerance(arithmetic.source)
        assert step.exact.values is not None
        return tolerance_of_runs(arithmetic, step.exact.values)

    def _along_row(self, pixels: int) -> list[tuple[int, int]]:
        """Prefix sums go through a row in order. Otherwise each vector of a stretch of pixels has a scan of its own."""
        lanes, channels = self._shortcuts.scan_lanes, self._channels
        vector_bytes = lanes * self._itemsize
        if self._shortcuts.prefix_channels:
            return [(1, 0), (ceil_div(pixels * channels, lanes), vector_bytes)]
        return [(channels, vector_bytes), (ceil_div(pixels, lanes), channels * vector_bytes)]

    def _in_arithmetic(self, values: Floats) -> Numbers:
        """Heights beside integers wrap round, as they do in SciPy."""
        if not len(values):
            return values
        compute: DType = self._arithmetic.reducer.compute  # type: ignore[assignment]
        if compute in FLOATS:
            return as_elements(values, compute)
        return as_elements([wrapped(int(value), compute) for value in np.nan_to_num(values).tolist()], compute)

    def _schedule(self) -> FilterSchedule:
        arithmetic, geometry, completion = self._arithmetic, self._geometry, self._arithmetic.completion
        reducer, divisor, lanes = arithmetic.reducer, arithmetic.divisor, self._tiles.lanes
        adds_floats = is_float(reducer.compute) and not reducer.overlap
        cleared_lanes = lanes if adds_floats or arithmetic.method not in ("combine", "heights") else 0
        return FilterSchedule(
            staging=StagingSchedule.of(geometry, arithmetic.source, reducer, arithmetic.constant_type, cleared_lanes),
            method=arithmetic.method,
            result=arithmetic.result,
            lanes=lanes,
            shortcuts=self._shortcuts,
            completion=None if completion is None else (completion.count_type, completion.formula),
            terms=arithmetic.terms,
            rounds_passes=arithmetic.rounds_passes,
            needs_no_correction=isinstance(whole_of(arithmetic.reducer), RoundedMean) and divisor % 2 == 1,
        )


def staged_along(dimension: Dimension, dim: Dim[int], slots: int, pitch: int) -> Staged[int, Numbers]:
    axis = dimension.axis
    end = (dim.tiles - 1) * dim.size * axis.stride + maximum(slots, (dim.size - 1) * axis.stride + axis.extent)
    span = -axis.before, end - axis.before, axis.length, dimension.mode
    near = borders.near_runs(*span)
    if near is None:
        table = borders.far_runs(*span, axis.before)
        return Staged(slots, pitch, length_of(table), table)
    rows = [(start + axis.before, stop + axis.before, first, step) for start, stop, first, step in near]
    return Staged(slots, pitch, len(rows), list(chain(*rows)))


def _counted(dimension: Dimension, whole: Window) -> Counted[int]:
    axis = dimension.axis if dimension.dim is None else whole.axis_along(dimension.dim)
    return Counted(axis.length, axis.before, axis.size)
